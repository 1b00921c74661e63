"""The options that are not settings: where input comes from, and where results go.

A command takes a group as one parameter. None means "not given", so that a preset can decide.
"""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal

import typer

from unembed import __version__
from unembed.errors import InputError

ESCAPES_HELP = r"\n, \t and \\ are escapes."


def option(panel: str, help: str, *names: str, env: str | None = None, **more: Any) -> Any:
    envvar = env and f"UNEMBED_{env}"
    return typer.Option(
        *names, help=help, rich_help_panel=panel, envvar=envvar, show_envvar=False, show_default=False, **more
    )


def model_names() -> list[str]:
    from unembed.checkpoint.catalog import aliases

    return [*aliases(), *(path.name for path in Path("checkpoints").glob("*/"))]


def _preset_names() -> list[str]:
    from unembed.settings.presets import preset_names

    return preset_names()


def _show_version(wanted: bool) -> None:
    if wanted:
        typer.echo(f"unembed {__version__}")
        raise typer.Exit


Version = Annotated[
    bool, option("Other", "Show the version and exit.", "--version", callback=_show_version, is_eager=True)
]
Debug = Annotated[bool, option("Other", "Show the traceback of an error.", "--debug")]
TableFormat = Annotated[
    Literal["text", "json", "jsonl", "csv", "tsv"] | None,
    option("Output", "text (default), json, jsonl, csv or tsv.", "--format", metavar="FORMAT"),
]
Save = Annotated[
    Path | None,
    option("Output", "Also write a picture (.png, .svg, .html) or the arrays (.safetensors).", metavar="FILE"),
]
Theme = Annotated[
    Literal["dark", "light"] | None, option("Output", "Of a saved picture: dark (default) or light.", metavar="NAME")
]
Config = Annotated[
    str | None,
    option(
        "Model",
        "A preset (creative, greedy, precise, raw) or a TOML file.",
        env="CONFIG",
        metavar="PRESET",
        autocompletion=_preset_names,
    ),
]
Echo = Annotated[bool, option("Output", "Put the prompt before the text.", "--echo")]
OutputFile = Annotated[
    Path | None,
    option("Output", "Write to this new file, in its extension's format.", "--output", "-o", metavar="FILE"),
]
Markup = Annotated[bool, option("Output", "Show a chat in its template's markup.", "--markup")]
InputFormat = Literal["lines", "jsonl", "json", "csv", "tsv", "plain-tsv", "quoted-tsv"]


@dataclass
class Input:
    text: Annotated[
        str | None,
        typer.Argument(
            help="The text, taken verbatim. Without it or with -, stdin.", metavar="TEXT", show_default=False
        ),
    ] = None
    file: Annotated[
        list[Path] | None,
        option("Input", "A UTF-8 file, or - for stdin, to go before TEXT. Repeatable.", "--file", "-f", metavar="FILE"),
    ] = None
    ids: Annotated[
        str | None, option("Input", "Token ids in place of text, such as 464,3797.", "--ids", metavar="IDS")
    ] = None


@dataclass
class BatchOptions:
    batch: Annotated[
        bool, option("Batches", "Run each row of lines, JSON or a table, and write a result a row.", "--batch")
    ] = False
    input_format: Annotated[
        InputFormat | None,
        option(
            "Batches",
            "lines, jsonl, json, csv, tsv, plain-tsv or quoted-tsv. Default: by the extension or the first row.",
            metavar="FORMAT",
        ),
    ] = None
    column: Annotated[
        str | None, option("Batches", "The column or key with the text. Default: prompt or text.", metavar="NAME")
    ] = None
    template: Annotated[
        str | None, option("Batches", r"Build the text from columns, as in 'Ticket: {body}\nTopic:'.", metavar="TEXT")
    ] = None
    resume: Annotated[bool, option("Batches", "Finish the file of an interrupted -o.", "--resume")] = False

    def __post_init__(self) -> None:
        if not self.batch and (self.input_format or self.column or self.template or self.resume):
            raise InputError("--input-format, --column, --template and --resume are for rows, so add --batch.")


@dataclass
class ModelChoice:
    model: Annotated[
        str | None,
        option(
            "Model",
            "A folder, name under checkpoints/, alias or Hub id. Default: smollm2 (for chat, smollm2-instruct).",
            "--model",
            "-m",
            env="MODEL",
            metavar="MODEL",
            autocompletion=model_names,
        ),
    ] = None
    config: Config = None


@dataclass
class GenerateOutput:
    format: Annotated[
        Literal["text", "json", "jsonl", "csv", "tsv"] | None,
        option("Output", "text (default), json or jsonl; for rows, also csv or tsv.", metavar="FORMAT"),
    ] = None
    output: OutputFile = None
    save: Save = None
    theme: Theme = None
    markup: Markup = False
    echo: Echo = False
    stats: Annotated[bool, option("Output", "Report counts, speed and the seed on stderr.", "--stats")] = False
    live: Annotated[
        bool | None,
        option(
            "Output",
            "The candidates' panel. Default: in a terminal. With a pipe, it goes to stderr.",
            "--live/--no-live",
        ),
    ] = None
    delay: Annotated[float, option("Output", "Wait this long after each token.", metavar="SECONDS")] = 0.0
    step: Annotated[bool, option("Output", "Wait for a key after each token.", "--step")] = False


@dataclass
class Windows:
    context: Annotated[
        str | None,
        option("Scoring", "Read this first, unscored. With --chat, it is the user's message.", metavar="TEXT"),
    ] = None
    window: Annotated[
        int | None, option("Scoring", "Tokens read at once. Default: 4,096, within the model's context.", metavar="N")
    ] = None
    stride: Annotated[
        int | None,
        option("Scoring", "How far the window moves. Default: half of it.", metavar="N"),
    ] = None


@dataclass
class ScoreFlags:
    by: Annotated[
        Literal["token", "word"] | None,
        option("Scoring", "A line for each token, or for each word with its surprisal.", metavar="UNIT"),
    ] = None
    normalize: Annotated[
        Literal["tokens", "bytes"] | None,
        option("Scoring", "Rank choices by log-probability over their length in tokens or bytes.", metavar="UNIT"),
    ] = None


@dataclass
class ResultOutput:
    format: TableFormat = None
    output: OutputFile = None
    save: Save = None
    theme: Theme = None

    @property
    def saves_arrays(self) -> bool:
        return self.save is not None and self.save.suffix.lower() == ".safetensors"


@dataclass
class InspectFlags:
    token: Annotated[
        list[str] | None,
        option("View", f"Also find this text, however unlikely. {ESCAPES_HELP} Repeatable.", metavar="TEXT"),
    ] = None
    versus: Annotated[str | None, option("View", "Follow the logit of --token less this one's.", metavar="TEXT")] = None
    positions: Annotated[
        Literal["last", "all"], option("View", "last (default), or all with what really came next.", metavar="WHICH")
    ] = "last"
    layers: Annotated[bool, option("View", "The logit lens: the prediction after each block.", "--layers")] = False
    explain: Annotated[bool, option("View", "The arithmetic from hidden state to probability.", "--explain")] = False
    heads: Annotated[bool, option("View", "Each attention head's share of the logit.", "--heads")] = False
    attention: Annotated[
        list[str] | None,
        option("View", "Where a head (9.6), a block's heads (9) or all look. Repeatable.", metavar="SITE"),
    ] = None
    site: Annotated[
        list[str] | None,
        option("Output", "Add this site's values to the arrays of --save. Repeatable.", metavar="SITE"),
    ] = None
    sweep: Annotated[
        Literal["heads", "blocks"] | None,
        option("What if", "heads or blocks: zero each in turn, and show the effect on the logit.", metavar="WHAT"),
    ] = None
    patch_from: Annotated[
        str | None, option("What if", "In the sweep, give each its values for this prompt instead.", metavar="TEXT")
    ] = None


@dataclass
class ChatOptions:
    session: Annotated[
        Path | None, option("Input", "Go on from this JSON file, and save each turn to it.", metavar="FILE")
    ] = None
    format: Annotated[
        Literal["text", "json"] | None,
        option("Output", "text (default), or json for a result a turn.", metavar="FORMAT"),
    ] = None
    output: OutputFile = None
    markup: Markup = False
    live: Annotated[
        bool | None,
        option("Output", "Tinted text and the candidates' panel. Default: in a terminal.", "--live/--no-live"),
    ] = None

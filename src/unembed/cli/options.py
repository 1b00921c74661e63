"""The options that are not settings: where input comes from, and where results go.

A command takes a group as one parameter. None means "not given", so that a preset can decide.
"""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal

import typer

from unembed import __version__
from unembed.cli.help import help_page
from unembed.errors import InputError

ESCAPES_HELP = r"Type \n for a newline, \t for a tab and \\ for a backslash."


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


def _show_all_help(context: typer.Context, wanted: bool) -> None:
    if wanted and not context.resilient_parsing:
        typer.echo(help_page(context, all_options=True))
        raise typer.Exit


HelpAll = Annotated[
    bool, option("Other", "Show every option and exit.", "--help-all", callback=_show_all_help, is_eager=True)
]
Version = Annotated[
    bool, option("Other", "Show the version and exit.", "--version", callback=_show_version, is_eager=True)
]
Debug = Annotated[bool, option("Other", "Show the traceback of an error.", "--debug")]
TableFormat = Annotated[
    Literal["text", "json", "jsonl", "csv", "tsv"] | None,
    option("Output", "The output format: text (default), json, jsonl, csv or tsv.", "--format", metavar="FORMAT"),
]
Save = Annotated[
    Path | None,
    option(
        "Output", "Also save the result as an image (.png, .svg, .html) or as arrays (.safetensors).", metavar="FILE"
    ),
]
Theme = Annotated[
    Literal["dark", "light"] | None,
    option("Output", "The colours of a saved image: dark (default) or light.", metavar="NAME"),
]
Config = Annotated[
    str | None,
    option(
        "Model",
        "Take settings from a preset (creative, greedy, precise, raw) or a TOML file.",
        env="CONFIG",
        metavar="PRESET",
        autocompletion=_preset_names,
    ),
]
Echo = Annotated[bool, option("Output", "Print the prompt before the generated text.", "--echo")]
OutputFile = Annotated[
    Path | None,
    option("Output", "Write to a new file, whose extension sets the format.", "--output", "-o", metavar="FILE"),
]
Markup = Annotated[
    bool, option("Output", "Show a chat as the model reads it, with its template's special tokens.", "--markup")
]
InputFormat = Literal["lines", "jsonl", "json", "csv", "tsv", "plain-tsv", "quoted-tsv"]


@dataclass
class Input:
    text: Annotated[
        str | None,
        typer.Argument(
            help="The input text. If it is left out or is -, stdin is read.", metavar="TEXT", show_default=False
        ),
    ] = None
    file: Annotated[
        list[Path] | None,
        option(
            "Input",
            "Read text from this file (- is stdin), and put it before TEXT. Repeatable.",
            "--file",
            "-f",
            metavar="FILE",
        ),
    ] = None
    ids: Annotated[
        str | None, option("Input", "Give token ids instead of text, such as 464,3797.", "--ids", metavar="IDS")
    ] = None


@dataclass
class BatchOptions:
    batch: Annotated[
        bool,
        option("Batches", "Run each row of a text, JSON or CSV file separately. TEXT then names the file.", "--batch"),
    ] = False
    input_format: Annotated[
        InputFormat | None,
        option(
            "Batches",
            "The format of the rows: lines, jsonl, json, csv, tsv, plain-tsv or quoted-tsv. "
            "By default, the file's extension or first line decides.",
            metavar="FORMAT",
        ),
    ] = None
    column: Annotated[
        str | None,
        option(
            "Batches", "The column or JSON key that holds each row's text. Default: prompt or text.", metavar="NAME"
        ),
    ] = None
    template: Annotated[
        str | None,
        option("Batches", r"Build each row's text from its columns, as in 'Ticket: {body}\nTopic:'.", metavar="TEXT"),
    ] = None
    resume: Annotated[
        bool, option("Batches", "Continue an interrupted batch, adding to the file that -o names.", "--resume")
    ] = False

    def __post_init__(self) -> None:
        if not self.batch and (self.input_format or self.column or self.template or self.resume):
            raise InputError("--input-format, --column, --template and --resume are for rows, so add --batch.")


@dataclass
class ModelChoice:
    model: Annotated[
        str | None,
        option(
            "Model",
            "The model: an alias such as gpt2, a Hugging Face id, a folder, or a name under checkpoints/. "
            "Default: smollm2, or smollm2-instruct for a chat.",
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
        option(
            "Output",
            "The output format: text (default), json or jsonl; with --batch, also csv or tsv.",
            metavar="FORMAT",
        ),
    ] = None
    output: OutputFile = None
    save: Save = None
    theme: Theme = None
    markup: Markup = False
    echo: Echo = False
    stats: Annotated[bool, option("Output", "Print token counts, speed and the seed on stderr.", "--stats")] = False
    live: Annotated[
        bool | None,
        option(
            "Output",
            "Show the likeliest tokens at each step, on stderr if stdout is a pipe. Default: on in a terminal.",
            "--live/--no-live",
        ),
    ] = None
    delay: Annotated[float, option("Output", "Wait this long after each token.", metavar="SECONDS")] = 0.0
    step: Annotated[bool, option("Output", "Wait for a key press after each token.", "--step")] = False


@dataclass
class Windows:
    context: Annotated[
        str | None,
        option(
            "Scoring", "Text that comes first and is not scored. With --chat, it is the user's message.", metavar="TEXT"
        ),
    ] = None
    window: Annotated[
        int | None,
        option(
            "Scoring",
            "Score a long text in sliding windows of N tokens. Default: 4,096, or the model's context length if less.",
            metavar="N",
        ),
    ] = None
    stride: Annotated[
        int | None,
        option("Scoring", "How many tokens the window moves each time. Default: half the window.", metavar="N"),
    ] = None


@dataclass
class ScoreFlags:
    by: Annotated[
        Literal["token", "word"] | None,
        option("Scoring", "Report each token (token), or each word with its surprisal (word).", metavar="UNIT"),
    ] = None
    normalize: Annotated[
        Literal["tokens", "bytes"] | None,
        option(
            "Scoring", "Divide each choice's log-probability by its length. UNIT is tokens or bytes.", metavar="UNIT"
        ),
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
        option(
            "What to show",
            f"Also show this token's probability and rank, however low. {ESCAPES_HELP} Repeatable.",
            metavar="TEXT",
        ),
    ] = None
    versus: Annotated[
        str | None,
        option("What to show", "Explain the logit difference between --token and this token.", metavar="TEXT"),
    ] = None
    positions: Annotated[
        Literal["last", "all"],
        option(
            "What to show",
            "Show predictions at the last position (last, the default) or at every one (all).",
            metavar="WHICH",
        ),
    ] = "last"
    layers: Annotated[bool, option("What to show", "Logit lens: show the prediction after each layer.", "--layers")] = (
        False
    )
    explain: Annotated[
        bool,
        option(
            "What to show",
            "Show the arithmetic from hidden state to probability, and each layer's part in it.",
            "--explain",
        ),
    ] = False
    heads: Annotated[
        bool,
        option("What to show", "Direct logit attribution: show what each attention head adds to the logit.", "--heads"),
    ] = False
    attention: Annotated[
        list[str] | None,
        option(
            "What to show",
            "Show the attention pattern of a head (9.6 is layer 9, head 6), a layer (9) or all. Repeatable.",
            metavar="SITE",
        ),
    ] = None
    site: Annotated[
        list[str] | None,
        option(
            "Output",
            "Add the activations at this site, such as 9.6 or 9.mlp, to the arrays of --save. Repeatable.",
            metavar="SITE",
        ),
    ] = None
    sweep: Annotated[
        Literal["heads", "blocks"] | None,
        option(
            "Interventions",
            "Ablate each head (heads), or each attention and MLP layer (blocks), in turn, "
            "and show how the logit changes.",
            metavar="WHAT",
        ),
    ] = None
    patch_from: Annotated[
        str | None,
        option(
            "Interventions",
            "Activation patching: make --sweep copy in activations from this prompt instead of zeros.",
            metavar="TEXT",
        ),
    ] = None


@dataclass
class ChatOptions:
    session: Annotated[
        Path | None,
        option("Input", "Save the conversation to this JSON file, and continue it if the file exists.", metavar="FILE"),
    ] = None
    format: Annotated[
        Literal["text", "json"] | None,
        option("Output", "The output format: text (default), or json for one object per answer.", metavar="FORMAT"),
    ] = None
    output: OutputFile = None
    markup: Markup = False
    live: Annotated[
        bool | None,
        option(
            "Output",
            "Colour tokens by probability, and show the likeliest ones. Default: on in a terminal.",
            "--live/--no-live",
        ),
    ] = None

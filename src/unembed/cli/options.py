"""The options that several commands share. A command's options are a dataclass that inherits the groups it needs."""

# ruff: noqa: RUF009 (`option` returns a dataclass field)

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

import typer

from unembed import __version__
from unembed.batch.files import InputFormat
from unembed.checkpoint.catalog import aliases
from unembed.cli.help import help_page
from unembed.errors import InputError
from unembed.settings.presets import preset_names

TableFormat = Literal["text", "json", "jsonl", "csv", "tsv"]
ESCAPES_HELP = r"Type \n for a newline, \t for a tab and \\ for a backslash."
ECHO_HELP = "Print the prompt before the generated text."
MARKUP_HELP = "Show a chat as the model reads it, with its template's special tokens."


def option(section: str, metavar: str | None, help: str, *flags: str, default: Any = None, **more: Any) -> Any:
    """Declare a dataclass field as an option, in this section of --help-all. Its flag defaults to the field's name."""
    about = {"help": help, "metavar": metavar, "rich_help_panel": section, **more}
    return field(default=default, metadata={"flags": flags, "option": about})


def switch(section: str, help: str, **more: Any) -> Any:
    return option(section, None, help, default=False, **more)


def argument(metavar: str, help: str, default: Any = None, **more: Any) -> Any:
    return field(default=default, metadata={"argument": {"help": help, "metavar": metavar, **more}})


def downloaded_names() -> list[str]:
    from unembed.checkpoint.on_disk import in_hub_cache

    downloaded = [model.name for model in in_hub_cache()]
    return [*(alias for alias, repo in aliases().items() if repo in downloaded), *downloaded]


def model_names() -> list[str]:
    from unembed.checkpoint.on_disk import in_other_programs

    own = [path.name for pattern in ("*/", "*.gguf") for path in Path("checkpoints").glob(pattern)]
    return list(dict.fromkeys([*aliases(), *downloaded_names(), *own, *(each.name for each in in_other_programs())]))


def _show_version(wanted: bool) -> None:
    if wanted:
        typer.echo(f"unembed {__version__}")
        raise typer.Exit


def _show_all_help(context: typer.Context, wanted: bool) -> None:
    if wanted and not context.resilient_parsing:
        typer.echo(help_page(context, all_options=True))
        raise typer.Exit


@dataclass
class Options:
    """Every command has these options. `settings` holds the settings that were given as options."""

    settings: dict[str, Any] = field(default_factory=dict)
    debug: bool = switch("Other", "Show the traceback of an error.")
    version: bool = switch("Other", "Show the version and exit.", callback=_show_version, is_eager=True)
    help_all: bool = switch("Other", "Show every option and exit.", callback=_show_all_help, is_eager=True)


@dataclass
class PresetOptions(Options):
    config: str | None = option(
        "Model",
        "PRESET",
        "Take settings from a preset (creative, greedy, precise, raw) or a TOML file.",
        envvar="UNEMBED_CONFIG",
        autocompletion=preset_names,
    )


@dataclass
class ModelOptions(PresetOptions):
    model: str | None = option(
        "Model",
        "MODEL",
        "The model: an alias such as gpt2, a Hugging Face id, a folder, a GGUF file or ollama:NAME. "
        "Default: smollm2, or smollm2-instruct with --chat and in `unembed chat`.",
        "--model",
        "-m",
        envvar="UNEMBED_MODEL",
        autocompletion=model_names,
    )


@dataclass
class InputOptions(Options):
    text: str | None = argument("TEXT", "The input text. If it is left out or is -, stdin is read.")
    file: Sequence[Path] = option(
        "Input", "FILE", "Read text from this file (- is stdin), and put it before TEXT.", "--file", "-f", default=()
    )
    ids: str | None = option("Input", "IDS", "Give token ids instead of text, such as 464,3797.")


@dataclass
class OutputOptions(Options):
    output: Path | None = option(
        "Output",
        "FILE",
        "Write to a new file. The extension .json, .jsonl, .csv or .tsv sets the format.",
        "--output",
        "-o",
    )


@dataclass
class ResultOptions(OutputOptions):
    format: TableFormat | None = option(
        "Output", "FORMAT", "The output format: text (default), json, jsonl, csv or tsv."
    )
    save: Path | None = option(
        "Output", "FILE", "Also save a figure (.png, .svg, .pdf), an interactive page (.html) or arrays (.safetensors)."
    )
    theme: Literal["dark", "light"] | None = option(
        "Output",
        "NAME",
        "The colours of what is saved: light or dark. Default: light for a figure, and the reader's own for a page.",
    )


@dataclass
class BatchOptions(ResultOptions, InputOptions):
    batch: bool = switch("Batches", "Run each row of a text, JSON or CSV file separately. TEXT then names the file.")
    input_format: InputFormat | None = option(
        "Batches",
        "FORMAT",
        "The format of the rows: lines, jsonl, json, csv, tsv, plain-tsv or quoted-tsv. "
        "By default, the file's extension or first line decides.",
    )
    column: str | None = option(
        "Batches", "NAME", "The column or JSON key that holds each row's text. Default: prompt or text."
    )
    template: str | None = option(
        "Batches", "TEXT", r"Build each row's text from its columns, as in 'Ticket: {body}\nTopic:'."
    )
    resume: bool = switch("Batches", "Continue an interrupted batch, adding to the file that -o names.")

    def __post_init__(self) -> None:
        if not self.batch and (self.input_format or self.column or self.template or self.resume):
            raise InputError("--input-format, --column, --template and --resume need --batch.")
        if self.batch and (self.save or self.theme) and not getattr(self, "summary", False):
            means = ", or --summary to draw their means" if hasattr(self, "summary") else ""
            raise InputError(f"--save and --theme can't be combined with --batch. Use -o to save its results{means}.")


@dataclass
class ScoringOptions(BatchOptions):
    context: str | None = option(
        "Scoring", "TEXT", "Text that comes first and is not scored. With --chat, it is the user's message."
    )
    window: int | None = option(
        "Scoring", "N", "Score a long text in sliding windows of N tokens. Default: 4,096, or what the model can hold."
    )
    stride: int | None = option("Scoring", "N", "How many tokens the window moves each time. Default: half the window.")

    @property
    def scoring_keywords(self) -> dict[str, Any]:
        return {"context": self.context, "window": self.window, "stride": self.stride}

"""The `models` command and its subcommands."""

import sys
from dataclasses import dataclass
from inspect import Parameter
from typing import Literal

import typer

from unembed.cli.command import command
from unembed.cli.options import Options, argument, downloaded_names, model_names, option, switch
from unembed.errors import InputError, UnembedError
from unembed.systems import system
from unembed.views.escape import one_line
from unembed.views.formats import write_csv, write_json
from unembed.views.progress import write_message


@dataclass
class FormatOptions(Options):
    format: Literal["text", "json", "csv"] = option(
        "Output", "FORMAT", "The output format: text (default), json or csv.", default="text"
    )


@dataclass
class NameOptions(Options):
    model: str = argument(
        "MODEL",
        "An alias such as gpt2, a Hugging Face id, a folder, a GGUF file or ollama:NAME.",
        default=Parameter.empty,
        autocompletion=model_names,
    )


@dataclass
class ShowOptions(FormatOptions, NameOptions):
    pass


@dataclass
class PullOptions(NameOptions):
    checkpoints: bool = switch("Output", "Save it under checkpoints/ instead of in the Hugging Face cache.")


@dataclass
class RemoveOptions(Options):
    model: str = argument(
        "MODEL",
        "An alias such as gpt2, or a Hugging Face id, with :TAG for one GGUF file.",
        default=Parameter.empty,
        autocompletion=downloaded_names,
    )
    yes: bool = option("Other", None, "Delete it without asking.", "--yes", "-y", default=False)


@dataclass
class ClearOptions(Options):
    model: str | None = argument("MODEL", "The model whose copies to delete. Default: all models.")


@command(
    """
    # List the models on disk
    unembed models
    # Download one
    unembed models pull gpt2
    """,
    common="--format",
)
def models(options: FormatOptions) -> None:
    """List, describe, download and delete models, and clear their cached copies."""
    _show_list(options.format)


@command("unembed models list --format json", common="--format")
def list_models(options: FormatOptions) -> None:
    """List the models on disk, with their sizes and whether they can be run."""
    _show_list(options.format)


def _show_list(format: str) -> None:
    from unembed.api import inventory
    from unembed.views.models import list_lines, total_lines
    from unembed.views.screen import Screen

    listed = inventory.list_models()
    if format == "json":
        write_json(sys.stdout, listed)
    elif format == "csv":
        write_csv(sys.stdout, (each.to_dict() for each in listed))
    elif listed:
        screen = Screen(sys.stdout)
        width = screen.size[0]
        screen.show(list_lines(listed, width) + total_lines(listed, *inventory.cache_use(), width))
    else:
        write_message("No models yet. Fetch one with `unembed models pull smollm2`.")


@command("unembed models show gpt2", common="--format")
def show(options: ShowOptions) -> None:
    """Show a model's architecture and parameter counts, and what weight tying saves."""
    from unembed.api import inventory
    from unembed.views.models import description_lines
    from unembed.views.screen import Screen

    description = inventory.describe(options.model)
    if options.format == "json":
        write_json(sys.stdout, description)
    elif options.format == "csv":
        write_csv(sys.stdout, [description.to_dict()])
    else:
        Screen(sys.stdout).show(description_lines(description))


@command("unembed models pull HuggingFaceTB/SmolLM2-360M", common="--checkpoints")
def pull(options: PullOptions) -> None:
    """Download a model from the Hugging Face Hub, and print its folder or its GGUF file."""
    from unembed.api import inventory

    typer.echo(inventory.pull(options.model, options.checkpoints))


@command("unembed models clear gpt2")
def clear(options: ClearOptions) -> None:
    """Free disk space by deleting cached copies of models.

    These copies are repacked for speed, and are made again when needed. Downloaded weights are never deleted.
    """
    from unembed.api import inventory
    from unembed.systems.resources import format_bytes

    freed = inventory.clear(options.model)
    write_message(f"Freed {format_bytes(freed)}." if freed else "There is nothing to clear.")


@command("unembed models rm gpt2", common="--yes")
def remove(options: RemoveOptions) -> None:
    """Delete a model that was downloaded from the Hub, with its cached copies.

    Other programs that use the Hugging Face cache would have to download it again. Your own files are never deleted,
    and nor are Ollama's or LM Studio's.
    """
    from unembed.api import inventory
    from unembed.systems.resources import format_bytes

    download = inventory.find_download(options.model)
    name = one_line(download.name)
    if not options.yes:
        if not system.is_terminal(sys.stdin):
            raise InputError(f"There is no terminal to ask on. Give --yes to delete {name}.")
        question = f"Delete {name} ({format_bytes(inventory.download_bytes(download))}) from the Hugging Face cache?"
        sys.stderr.write(f"{question} [y/N] ")
        sys.stderr.flush()
        if sys.stdin.readline().strip().lower() not in ("y", "yes"):
            raise UnembedError("Nothing was deleted.")
    write_message(f"Deleted {name}, which freed {format_bytes(inventory.remove(download.name))}.")


SUBCOMMANDS = {"list": list_models, "show": show, "pull": pull, "rm": remove, "clear": clear}

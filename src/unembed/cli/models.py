"""The `models` commands."""

import sys
from typing import Annotated, Literal

import typer

from unembed.cli.command import command, with_help
from unembed.cli.options import HelpAll, model_names, option
from unembed.cli.parser import Command, Group
from unembed.cli.stderr import tell

Name = Annotated[
    str,
    typer.Argument(
        help="A folder, a name under checkpoints/, an alias or a Hugging Face id.",
        metavar="MODEL",
        autocompletion=model_names,
    ),
]
Format = Annotated[
    Literal["text", "json", "csv"],
    option("Options", "The output format: text (default), json or csv.", metavar="FORMAT"),
]


@command
@with_help("unembed models list --format json", common="--format")
def list_models(format: Format = "text") -> None:
    """List the models on disk that can be run, with their sizes."""
    from unembed.api import inventory
    from unembed.views import csv_output, json_output, models
    from unembed.views.screen import Screen

    listed = inventory.list_models()
    if format == "json":
        json_output.write_json(sys.stdout, listed)
    elif format == "csv":
        csv_output.write_csv(sys.stdout, (each.to_dict() for each in listed))
    elif listed:
        screen = Screen(sys.stdout)
        width = screen.size[0]
        screen.show(models.list_lines(listed, width) + models.cache_lines(*inventory.cache_use(), width))
    else:
        tell("No models yet. Fetch one with `unembed models pull smollm2`.")


@command
@with_help("unembed models show gpt2", common="--format")
def show(model: Name, format: Format = "text") -> None:
    """Show a model's architecture and parameter counts, and what weight tying saves."""
    from unembed.api import inventory
    from unembed.views import csv_output, json_output, models
    from unembed.views.screen import Screen

    description = inventory.describe(model)
    if format == "json":
        json_output.write_json(sys.stdout, description)
    elif format == "csv":
        csv_output.write_csv(sys.stdout, [description.to_dict()])
    else:
        Screen(sys.stdout).show(models.description_lines(description))


@command
@with_help("unembed models pull HuggingFaceTB/SmolLM2-360M", common="--checkpoints")
def pull(
    model: Name,
    checkpoints: Annotated[
        bool, option("Options", "Save it under checkpoints/ instead of in the Hugging Face cache.", "--checkpoints")
    ] = False,
) -> None:
    """Download a model from the Hugging Face Hub, and print its folder."""
    from unembed.api import inventory

    typer.echo(inventory.pull(model, checkpoints))


@command
@with_help("unembed models clear gpt2")
def clear(
    model: Annotated[
        str | None, typer.Argument(help="The model whose copies to delete. Default: all models.", metavar="MODEL")
    ] = None,
) -> None:
    """Free disk space by deleting cached copies of models.

    These copies are repacked for speed, and are made again when needed. Downloaded weights are never deleted.
    """
    from unembed.api import inventory
    from unembed.systems.resources import format_bytes

    freed = inventory.clear(model)
    tell(f"Freed {format_bytes(freed)}." if freed else "There is nothing to clear.")


@with_help(
    """
    # List the models on disk
    unembed models
    # Download one
    unembed models pull gpt2
    """,
    common="--format",
)
def _list_by_default(context: typer.Context, format: Format = "text", help_all: HelpAll = False) -> None:
    if context.invoked_subcommand is None:
        list_models(format=format, debug=False, version=False, help_all=False)


def group() -> typer.Typer:
    app = typer.Typer(
        cls=Group,
        help="List, describe and download models, and clear their cached copies.",
        callback=_list_by_default,
        invoke_without_command=True,
    )
    for name, function in {"list": list_models, "show": show, "pull": pull, "clear": clear}.items():
        app.command(name, cls=Command)(function)
    return app

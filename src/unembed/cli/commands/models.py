"""The `models` commands."""

import sys
from typing import Annotated, Literal

import typer

from unembed.cli.command import command
from unembed.cli.options import model_names, option
from unembed.cli.parser import Command, Group
from unembed.cli.stderr import tell

Name = Annotated[str, typer.Argument(help="As for --model.", metavar="MODEL", autocompletion=model_names)]
Format = Annotated[Literal["text", "json", "csv"], option("Options", "text (default), json or csv.", metavar="FORMAT")]


@command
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
def show(model: Name, format: Format = "text") -> None:
    """Show a model's family, shapes and parameters, and what tying its head saves."""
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
def pull(
    model: Name,
    checkpoints: Annotated[
        bool, option("Options", "Put it under checkpoints/ instead of in the Hub's cache.", "--checkpoints")
    ] = False,
) -> None:
    """Fetch a model from the Hub, and print its folder."""
    from unembed.api import inventory

    typer.echo(inventory.pull(model, checkpoints))


@command
def clear(model: Annotated[str | None, typer.Argument(help="Default: all.", metavar="MODEL")] = None) -> None:
    """Delete prepared copies, which are made again when needed. Weights are never deleted."""
    from unembed.api import inventory
    from unembed.systems.resources import format_bytes

    freed = inventory.clear(model)
    tell(f"Freed {format_bytes(freed)}." if freed else "There is nothing to clear.")


def _list_by_default(context: typer.Context, format: Format = "text") -> None:
    if context.invoked_subcommand is None:
        list_models(format=format, debug=False, version=False)


def group() -> typer.Typer:
    app = typer.Typer(
        cls=Group, help="List, show, fetch and tidy models.", callback=_list_by_default, invoke_without_command=True
    )
    for name, function in {"list": list_models, "show": show, "pull": pull, "clear": clear}.items():
        app.command(name, cls=Command)(function)
    return app

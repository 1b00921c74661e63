"""The three programs that the package installs."""

import gc
import io
import os
import signal
import sys
from contextlib import suppress
from importlib import import_module
from typing import NoReturn

import typer

from unembed.cli.command import INTERRUPTED, complain
from unembed.cli.options import Version

_MODEL_COMMANDS = ("generate", "inspect-logits", "score", "explore")


def _add(app: typer.Typer, name: str) -> None:
    module = import_module(f"unembed.cli.{name.replace('-', '_')}")
    examples = "\n".join(["[bold]Examples[/bold]", *(f"  {line}" for line in module.EXAMPLES)])
    app.command(name, epilog=examples)(getattr(module, name.replace("-", "_")))


def _top_level(version: Version = False) -> None:
    """Run a small language model from the terminal, and see what it predicts."""


def application(program: str) -> typer.Typer:
    app = typer.Typer(context_settings={"help_option_names": ["--help", "-h"]}, pretty_exceptions_enable=False)
    if program != "unembed":
        _add(app, program)
        return app
    from unembed.cli import models

    app.callback()(_top_level)
    for name in _MODEL_COMMANDS:
        _add(app, name)
    app.add_typer(models.group(), name="models")
    return app


def run(program: str, arguments: list[str]) -> int:
    """Run a command line, and return its exit status."""
    arguments = arguments or ["--help"] * (program == "unembed")
    try:
        command = typer.main.get_command(application(program))
        return int(command.main(arguments, program, standalone_mode=False) or 0)
    except typer.TyperException as error:
        complain(f"Error: {error.format_message()} (see --help)")
        return error.exit_code
    except KeyboardInterrupt:
        complain("Interrupted.")
        return INTERRUPTED


def _main(program: str) -> NoReturn:
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # NumPy's own threads would only compete with the kernels'
    gc.set_threshold(50_000)  # importing makes many objects and no garbage
    signal.signal(signal.SIGTERM, lambda number, frame: sys.exit(128 + number))  # so the terminal is restored
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8", errors="backslashreplace", newline="\n")
    status = run(program, sys.argv[1:])
    for stream in (sys.stdout, sys.stderr):
        with suppress(OSError):
            stream.flush()
    os._exit(status)  # taking the interpreter apart would add a tenth to a short run


def unembed() -> NoReturn:
    _main("unembed")


def generate() -> NoReturn:
    _main("generate")


def inspect_logits() -> NoReturn:
    _main("inspect-logits")

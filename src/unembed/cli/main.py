"""The three programs that the package installs."""

import gc
import io
import os
import signal
import sys
from contextlib import suppress
from importlib import import_module
from pathlib import Path
from typing import NoReturn

import typer

from unembed.cli.command import with_help
from unembed.cli.options import HelpAll, Version
from unembed.cli.parser import Command, Group
from unembed.cli.stderr import explain, tell

_MODEL_COMMANDS = ("generate", "chat", "inspect-logits", "score", "compare", "explore", "tokenize", "similar", "serve")
_WITHOUT_TEXT = ("chat", "serve")


def _add(app: typer.Typer, name: str) -> None:
    module = import_module(f"unembed.cli.{name.replace('-', '_')}")
    app.command(name, cls=Command)(getattr(module, name.replace("-", "_")))


@with_help(
    """
    # Continue a text, and watch the model choose each token
    unembed generate "The cat sat on the"
    # See the probabilities of the next token
    unembed inspect-logits "The capital of France is"
    # Learn more about one command
    unembed score --help
    """,
    common="--version --install-completion",
)
def _top_level(version: Version = False, help_all: HelpAll = False) -> None:
    """Run a small language model from the terminal, and see what it predicts."""


def application(program: str) -> typer.Typer:
    app = typer.Typer(cls=Group, context_settings={"help_option_names": ["--help", "-h"]}, rich_markup_mode=None)
    if program != "unembed":
        _add(app, program)
        return app
    from unembed.cli import models

    app.callback()(_top_level)
    for name in _MODEL_COMMANDS:
        _add(app, name)
    app.add_typer(models.group(), name="models")
    return app


def _remedy(message: str, command: str) -> str:
    """For a command line that can't be parsed."""
    if "No such command" in message and command in ("list", "ls", "show", "pull", "download", "clear", "rm"):
        own = {"ls": "list", "download": "pull", "rm": "clear"}.get(command, command)
        return f"Try `unembed models {own}`."
    if "No such command" in message and command == "run":
        return "Try `unembed chat -m MODEL`, or `generate -m MODEL TEXT`."
    if "No such command" in message and " " in command:
        return "To continue a text, give it to `generate`."
    if "extra argument" in message and command in _WITHOUT_TEXT:
        return "Name the model with -m." + (" Messages are typed or piped in." if command == "chat" else "")
    if "extra argument" in message and command != "models":
        return "Put the text in quotes, and name a model with -m."
    return "Put -- before a text that starts with a dash." if "option: - " in message else "See --help."


def run(program: str, arguments: list[str]) -> int:
    """Run a command line, and return its exit status."""
    if program == "unembed" and not arguments:
        arguments = ["--help"]
    try:
        command = typer.main.get_command(application(program))
        return int(command.main(arguments, program, standalone_mode=False) or 0)
    except typer.TyperException as error:
        message = error.format_message()
        tell(f"Error: {message.rstrip('. ')}. {_remedy(message, arguments[0] if program == 'unembed' else program)}")
        return error.exit_code
    except (KeyboardInterrupt, OSError) as error:  # outside any command, as while writing --help
        message, status = explain(error)
        with suppress(OSError):
            tell(message)
        return status


def _main(program: str) -> NoReturn:
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # NumPy's own threads would only compete with the kernels'
    os.environ.setdefault("HF_HUB_DISABLE_SYMLINKS_WARNING", "1")  # on Windows, a paragraph before the first token
    gc.set_threshold(200_000)  # importing makes many objects and no garbage
    signal.signal(signal.SIGTERM, lambda number, frame: sys.exit(128 + number))  # so the terminal is restored
    for name, mode in (("stdin", "r"), ("stdout", "w"), ("stderr", "w")):
        if getattr(sys, name) is None:  # closed by the shell
            setattr(sys, name, Path(os.devnull).open(mode))  # noqa: SIM115
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(encoding="utf-8", errors="backslashreplace", newline="\n")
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

"""The entry points of the three programs: `unembed`, `generate` and `inspect-logits`."""

import gc
import io
import os
import signal
import sys
from contextlib import nullcontext, suppress
from importlib import import_module
from pathlib import Path
from typing import NoReturn

import typer

from unembed.cli.command import command, describe_error
from unembed.cli.completion import joining_colons
from unembed.cli.options import Options
from unembed.cli.parser import Command, Group
from unembed.views.progress import write_message

_COMMANDS = "generate chat inspect-logits score compare explore ui tokenize similar serve models"


@command(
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
def _top_level(options: Options) -> None:
    """Run a small language model from the terminal, and see what it predicts."""


def _add(app: typer.Typer, name: str) -> None:
    module = import_module(f"unembed.cli.{name.replace('-', '_')}")
    function = getattr(module, name.replace("-", "_"))
    if subcommands := getattr(module, "SUBCOMMANDS", None):
        group = typer.Typer(cls=Group, callback=function, invoke_without_command=True)
        for each, subcommand in subcommands.items():
            group.command(each, cls=Command)(subcommand)
        app.add_typer(group, name=name)
    else:
        app.command(name, cls=Command)(function)


def application(program: str, first_argument: str | None = None) -> typer.Typer:
    """Build a program's parser. If its first argument names a command, only that command is imported."""
    app = typer.Typer(cls=Group, context_settings={"help_option_names": ["--help", "-h"]}, rich_markup_mode=None)
    if program != "unembed":
        _add(app, program)
        return app
    app.callback()(_top_level)
    names = _COMMANDS.split()
    for name in [first_argument] if first_argument in names else names:
        _add(app, name)
    return app


def _usage_hint(message: str, name: str) -> str:
    """Suggest a fix for a command line that can't be parsed, such as one meant for Ollama."""
    if "No such command" in message and name in ("list", "ls", "show", "pull", "download", "clear", "rm"):
        own = {"ls": "list", "download": "pull"}.get(name, name)
        return f"Try `unembed models {own}`."
    if "No such command" in message and name == "run":
        return "Try `unembed chat -m MODEL`, or `generate -m MODEL TEXT`."
    if "No such command" in message and " " in name:
        return "To continue a text, give it to `generate`."
    if "extra argument" in message and name in ("chat", "serve", "ui"):
        return "Name the model with -m." + (" Messages are typed or piped in." if name == "chat" else "")
    if "extra argument" in message and name != "models":
        return "Put the text in quotes, and name a model with -m."
    return "Put -- before a text that starts with a dash." if "option: - " in message else "See --help."


def run(program: str, arguments: list[str]) -> int:
    """Run a command line, and return its exit status."""
    if program == "unembed" and not arguments:
        arguments = ["--help"]
    try:
        parser = typer.main.get_command(application(program, *arguments[:1]))
        return int(parser.main(arguments, program, standalone_mode=False) or 0)
    except typer.TyperException as error:
        message = error.format_message()
        hint = _usage_hint(message, arguments[0] if program == "unembed" else program)
        write_message(f"Error: {message.rstrip('. ')}. {hint}")
        return error.exit_code
    except (KeyboardInterrupt, OSError) as error:  # These can happen outside a command, as in --help.
        message, status = describe_error(error)
        with suppress(OSError):
            write_message(message)
        return status


def _main(program: str) -> NoReturn:
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # NumPy's threads would compete with the kernels' threads.
    os.environ.setdefault("HF_HUB_DISABLE_SYMLINKS_WARNING", "1")  # This long warning is common on Windows.
    gc.set_threshold(200_000)  # Importing makes many objects and no garbage.
    signal.signal(signal.SIGTERM, lambda number, frame: sys.exit(128 + number))  # Exiting restores the terminal.
    for name, mode in (("stdin", "r"), ("stdout", "w"), ("stderr", "w")):
        if getattr(sys, name) is None:  # The shell closed it.
            setattr(sys, name, Path(os.devnull).open(mode))  # noqa: SIM115
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(encoding="utf-8", errors="backslashreplace", newline="\n")
    is_after_colon = "\n:" in os.environ.get("COMP_WORDS", "") and "COMP_CWORD" in os.environ  # in bash's completion
    with joining_colons() if is_after_colon else nullcontext():
        status = run(program, sys.argv[1:])
    for stream in (sys.stdout, sys.stderr):
        with suppress(OSError):
            stream.flush()
    os._exit(status)  # Finalising the interpreter would add a tenth to a short run.


def unembed() -> NoReturn:
    _main("unembed")


def generate() -> NoReturn:
    _main("generate")


def inspect_logits() -> NoReturn:
    _main("inspect-logits")

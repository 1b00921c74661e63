"""The @command decorator, which turns a dataclass into a command's options, and an error into a message."""

import inspect
import logging
import re
import sys
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import Field, fields
from typing import Annotated, Any, get_args, get_origin

import typer

from unembed.cli.setting_options import parse_settings
from unembed.errors import SettingError, UnembedError
from unembed.systems import system
from unembed.views.progress import LogHandler, write_message

_INTERRUPTED_STATUS = 130


def describe_error(error: BaseException) -> tuple[str, int]:
    """Return a one-line message for an error, and the exit status."""
    if isinstance(error, KeyboardInterrupt):
        return "Interrupted.", _INTERRUPTED_STATUS
    if isinstance(error, SettingError):
        with_flags = re.sub(r"`(\w+)`", lambda name: "--" + name[1].replace("_", "-"), str(error))
        return f"Error: {with_flags}", error.status
    if isinstance(error, UnembedError):
        return f"Error: {error}", error.status
    if isinstance(error, MemoryError):
        return "Error: Out of memory. Use a smaller model or input.", 1
    if isinstance(error, OSError):
        place = f": {error.filename}" if error.filename else ""
        return f"Error: {error.strerror or error}{place}.", 1
    return f"Error: {type(error).__name__}: {error}. This is a bug; --debug shows where.", 1


@contextmanager
def _reporting(debug: bool) -> Iterator[None]:
    """Show the package's log on stderr, and exit with a message if there is an error."""
    log = logging.getLogger("unembed")
    log.setLevel(logging.INFO)
    log.addHandler(notices := LogHandler())
    try:
        with notices.bar:
            yield
            sys.stdout.flush()
    except typer.Exit:
        raise
    except (Exception, KeyboardInterrupt) as error:
        if system.is_broken_pipe(error):
            return  # The reader, such as `head`, has all that it wants.
        message, status = describe_error(error)
        if debug:
            write_message(traceback.format_exc())
        write_message(message)
        raise typer.Exit(status) from error
    finally:
        log.removeHandler(notices)


def _parameter(name: str, kind: Any, declared: Field[Any]) -> inspect.Parameter:
    """Translate a field made by `option` or `argument` into the annotated parameter that typer reads."""
    default = declared.default
    if "argument" in declared.metadata:
        about = typer.Argument(**declared.metadata["argument"])
    else:
        keywords = dict(declared.metadata["option"])
        if get_origin(kind) in (Sequence, list):
            kind, default = list[get_args(kind)] | None, None  # type: ignore[misc]
            keywords["help"] += " Repeatable."
        about = typer.Option(*declared.metadata["flags"] or ["--" + name.replace("_", "-")], **keywords)
    return inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, annotation=Annotated[kind, about], default=default)


def command(
    examples: str, common: str = "", settings: Mapping[str, tuple[Any, Field[Any]]] = {}
) -> Callable[[Callable[[Any], None]], Callable[..., None]]:
    """Make a typer callback from a function whose one parameter, `options`, is a dataclass of options.

    --help shows the `examples`, and the options whose flags are in `common`. `settings` comes from `setting_options`.
    """

    def decorate(function: Callable[[Any], None]) -> Callable[..., None]:
        options_class = function.__annotations__["options"]
        own = {each.name: (each.type, each) for each in fields(options_class) if each.metadata}

        def run(typer_context: typer.Context, **values: Any) -> None:
            shared = typer_context.meta  # A group's --debug applies to its subcommand too.
            shared["debug"] = values["debug"] or shared.get("debug")
            if typer_context.invoked_subcommand is None:
                with _reporting(shared["debug"]):
                    given = parse_settings({name: values[name] for name in settings})
                    function(options_class(given, **{name: values[name] for name in own if values[name] is not None}))

        parameters = [inspect.signature(run).parameters["typer_context"]]
        parameters += [_parameter(name, *declared) for name, declared in {**own, **settings}.items()]
        run.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
        run.__doc__ = function.__doc__
        vars(run).update(__signature__=inspect.Signature(parameters), examples=examples, common=common)
        return run

    return decorate

"""Makes a function a command: spreads its groups of options, and turns its errors into a line and a status."""

import inspect
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import fields, is_dataclass
from functools import wraps
from typing import Any

import typer

from unembed.cli.options import Debug, HelpAll, Version
from unembed.cli.setting_options import SettingOptions
from unembed.cli.stderr import explain, tell
from unembed.systems import system


@contextmanager
def _reported(debug: bool) -> Iterator[None]:
    import logging

    from unembed.views.progress import Notices

    log = logging.getLogger("unembed")
    log.setLevel(logging.INFO)
    log.addHandler(notices := Notices())
    try:
        with notices.bar:
            yield
            sys.stdout.flush()
    except typer.Exit:
        raise
    except (Exception, KeyboardInterrupt) as error:
        if system.is_broken_pipe(error):
            return  # the reader has all it wants
        message, status = explain(error)
        if debug:
            import traceback

            tell(traceback.format_exc())
        tell(message)
        raise typer.Exit(status) from error
    finally:
        log.removeHandler(notices)


def _keyword(name: str, annotation: Any, default: Any) -> inspect.Parameter:
    return inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, annotation=annotation, default=default)


def with_help[F: Callable[..., None]](examples: str, common: str = "") -> Callable[[F], F]:
    """Give a command the examples that its --help starts with, and the flags of the options that --help shows."""

    def decorate(function: F) -> F:
        vars(function).update(examples=examples, common=common)
        return function

    return decorate


def command(function: Callable[..., None]) -> Callable[..., None]:
    """A parameter is one option, a dataclass of options, or a dict of settings annotated with SettingOptions."""
    parameters = []
    groups: dict[str, tuple[Callable[..., Any], list[str]]] = {}  # what makes each from its options, and their names
    for name, parameter in inspect.signature(function).parameters.items():
        kind = parameter.annotation
        if is_dataclass(kind) and isinstance(kind, type):
            spread = [_keyword(field.name, field.type, field.default) for field in fields(kind)]
            groups[name] = kind, [each.name for each in spread]
        elif isinstance(settings := getattr(kind, "__metadata__", [None])[0], SettingOptions):
            spread = [_keyword(setting, annotation, None) for setting, annotation in settings.annotations().items()]
            groups[name] = settings.parse, [each.name for each in spread]
        else:
            spread = [_keyword(name, kind, parameter.default)]
        parameters += spread
    parameters += [
        _keyword("debug", Debug, False),
        _keyword("version", Version, False),
        _keyword("help_all", HelpAll, False),
    ]

    @wraps(function)
    def run(debug: bool, version: bool, help_all: bool, **values: Any) -> None:
        with _reported(debug):
            grouped = {
                name: make(**{option: values.pop(option) for option in options})
                for name, (make, options) in groups.items()
            }
            function(**values, **grouped)

    run.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    run.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return run

"""Lays out --help, which has examples and the common options, and --help-all, which has every option."""

import inspect
import shutil
import sys
import textwrap
from collections.abc import Iterable, Iterator
from typing import Any

import typer

from unembed.systems import system

_PIPE_COLUMNS = 80
_MIN_COLUMNS = 50
_MAX_COLUMNS = 100
_NAME_COLUMNS = 26  # A longer option name gets a line to itself.
_SECTIONS = ["Input", "What to show", "Scoring", "Server", "Length", "Constrained output", "Sampling", "Penalties"]
_SECTIONS += ["Interventions", "Sweeps", "Output", "Batches", "Model", "Other"]


def _wrap(text: str, first: str = "", indent: int = 0) -> str:
    columns = shutil.get_terminal_size().columns if system.is_terminal(sys.stdout) else _PIPE_COLUMNS
    width = max(_MIN_COLUMNS, min(columns, _MAX_COLUMNS)) - 1
    return textwrap.fill(text, width, initial_indent=first, subsequent_indent=" " * indent, break_on_hyphens=False)


def _section(title: str, lines: Iterable[str]) -> str:
    return "\n".join([typer.style(f"{title}:", bold=True), *lines])


def _definitions(entries: Iterable[tuple[str, str]], indent: int = _NAME_COLUMNS) -> Iterator[str]:
    for name, text in entries:
        if len(name) + 4 > indent:
            yield f"  {name}"
            name = ""
        yield _wrap(text, f"  {name}".ljust(indent), indent)


def _entry(parameter: Any) -> tuple[str, str]:
    if parameter.param_type_name == "argument":
        return parameter.metavar, parameter.help
    names = ", ".join([*sorted(parameter.opts, key=len), *parameter.secondary_opts])
    return names if parameter.is_flag else f"{names} {parameter.metavar}", parameter.help


def _section_of(option: Any) -> str:
    return option.rich_help_panel or "Other"


def _option_sections(options: list[Any]) -> Iterator[str]:
    for title in sorted(set(map(_section_of, options)), key=_SECTIONS.index):
        yield _section(title, _definitions(_entry(each) for each in options if _section_of(each) == title))
    if variables := [option.envvar for option in options if option.envvar]:
        text = f"These variables set the options of the same names: {', '.join(variables)}."
        yield _section("Environment", [_wrap(text, "  ", 2)])


def help_page(context: Any, all_options: bool) -> str:
    """Return the help of the context's command, whose function must be decorated with @command."""
    command = context.command
    parameters = command.get_params(context)
    options = {each.opts[0]: each for each in parameters if each.param_type_name == "option"}
    arguments = [each for each in parameters if each.param_type_name == "argument"]
    subcommands = getattr(command, "commands", {})

    usage = [each.metavar if each.required else f"[{each.metavar}]" for each in arguments]
    usage += ["COMMAND"] if subcommands else []
    parts = [" ".join(["Usage:", context.command_path, "[OPTIONS]", *usage])]
    parts += map(_wrap, command.help.split("\n\n"))
    examples = inspect.cleandoc(command.callback.examples).splitlines()
    parts.append(_section("Examples", (f"  {typer.style(line, dim=line.startswith('#'))}" for line in examples)))
    if subcommands:
        summaries = [(name, each.help.partition("\n\n")[0]) for name, each in subcommands.items()]
        parts.append(_section("Commands", _definitions(summaries, indent=18)))
    if arguments:
        parts.append(_section("Arguments", _definitions(map(_entry, arguments))))
    if all_options:
        return "\n\n".join([*parts, *_option_sections(list(options.values()))])
    if common := [_entry(options[flag]) for flag in command.callback.common.split()]:
        parts.append(_section("Common options", _definitions(common)))
    return "\n\n".join([*parts, _wrap(f"Run `{context.command_path} --help-all` to see every option.")])

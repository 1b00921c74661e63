"""--help is short, and --help-all is complete."""

import re

import pytest
import typer

from unembed.cli.main import application, run


def commands(words, command):
    yield words, command
    for name, subcommand in getattr(command, "commands", {}).items():
        yield from commands(f"{words} {name}", subcommand)


COMMANDS = {
    words: command
    for program in ("unembed", "generate", "inspect-logits")
    for words, command in commands(program, typer.main.get_command(application(program)))
}


def printed(words, flag, capsys):
    program, *arguments = words.split()
    assert run(program, [*arguments, flag]) == 0
    return capsys.readouterr().out


@pytest.mark.parametrize("words", COMMANDS)
def test_help_fits_70_lines_of_80_columns_and_leads_with_examples(words, capsys):
    text = printed(words, "--help", capsys)
    lines = text.splitlines()
    assert len(lines) <= 70
    assert max(map(len, lines)) <= 80
    assert next(line for line in lines if line.endswith(":")) == "Examples:"
    assert f"{words} --help-all" in text


@pytest.mark.parametrize("words", COMMANDS)
def test_help_all_lists_every_option(words, capsys):
    names = re.findall(r"^  (-[\w-]+(?:, -[\w-]+)*)", printed(words, "--help-all", capsys), re.MULTILINE)
    flags = {flag for each in COMMANDS[words].params for flag in each.opts + each.secondary_opts if flag[0] == "-"}
    assert set(", ".join(names).split(", ")) == flags | {"-h", "--help"}

"""The explorer on the terminal, whatever stdin and stdout are."""

import sys

import typer

from unembed.decoding.tree import Tree
from unembed.prompts import shown_prompt
from unembed.systems import system
from unembed.views.explorer import Explorer


def run_explorer(walk: Tree, top: int, markup: bool) -> bool:
    """Whether the user left with the text."""
    if not system.is_terminal(sys.stdin):
        system.take_keys_as_stdin()
    # Textual measures the window on the process's own stdout, which may be a pipe. On Windows, it draws there too.
    stdout = sys.__stdout__
    vars(sys)["__stdout__"] = sys.__stderr__
    try:
        before = shown_prompt(walk.prompt, markup)
        before = before.removesuffix(" ") if walk.prompt.hides_space else before
        app = Explorer(walk, top or walk.distribution.logits.size, before)
        wanted = app.run(mouse=False)
    finally:
        vars(sys)["__stdout__"] = stdout
    if app.return_code:
        raise typer.Exit(app.return_code)
    return bool(wanted)

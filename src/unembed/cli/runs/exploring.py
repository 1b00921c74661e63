"""The explorer on the terminal, whatever stdin and stdout are."""

import os
import sys

import typer

from unembed.analysis.tree import Tree
from unembed.text.transcript import shown_prompt
from unembed.views.explorer import Explorer


def run_explorer(walk: Tree, top: int, markup: bool) -> bool:
    """Whether the user left with the text."""
    if not sys.stdin.isatty():
        os.dup2(os.open(os.ttyname(2), os.O_RDONLY), 0)  # the text came down a pipe, but keys come from the terminal
    stdout = os.dup(1)
    os.dup2(2, 1)  # Textual measures the window on stdout, which may be a pipe
    try:
        before = shown_prompt(walk.prompt, markup)
        before = before.removesuffix(" ") if walk.prompt.hides_space else before
        app = Explorer(walk, top or walk.distribution.logits.size, before)
        wanted = app.run(mouse=False)
    finally:
        os.dup2(stdout, 1)
        os.close(stdout)
    if app.return_code:
        raise typer.Exit(app.return_code)
    return bool(wanted)

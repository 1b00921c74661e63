"""The `explore` command."""

import os
import sys
from typing import Annotated

import typer

from unembed.cli.command import command
from unembed.cli.options import Echo, Input, ModelOptions, Sampling, Seed, option
from unembed.errors import InputError

EXAMPLES = ('unembed explore "Once upon a time"', 'unembed explore "Dear Sam," --echo > letter.txt')


@command
def explore(
    source: Input,
    sampling: Sampling,
    model: ModelOptions,
    seed: Seed = None,
    top: Annotated[int | None, option("Output", "Candidates to choose from. Default: 10.", metavar="N")] = None,
    echo: Echo = False,
) -> None:
    """Walk the tree of a text's continuations with the arrow keys, and print the one you choose."""
    from unembed.cli.reading import read_text
    from unembed.cli.session import Session
    from unembed.views.escape import write_text
    from unembed.views.explorer import Explorer

    session = Session(source, model, sampling, seed=seed, top=top)
    if not sys.stderr.isatty():
        raise InputError("explore draws on stderr, which must be a terminal. In a script, use generate.")
    walk = session.open_model().explore(session.prompt(read_text(source)), **session.settings)
    if not sys.stdin.isatty():
        os.dup2(os.open(os.ttyname(2), os.O_RDONLY), 0)  # the text came down a pipe, but keys come from the terminal
    stdout = os.dup(1)
    os.dup2(2, 1)  # Textual measures the window on stdout, which may be a pipe
    try:
        app = Explorer(walk, session.settings.get("top", 10) or walk.distribution.logits.size)
        wanted = app.run(mouse=False)
    finally:
        os.dup2(stdout, 1)
    if app.return_code:
        raise typer.Exit(app.return_code)
    if not wanted:
        raise KeyboardInterrupt
    write_text(sys.stdout, f"{walk.prompt.text * echo}{walk.text}\n")

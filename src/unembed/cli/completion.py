"""Lets bash complete a name that has a colon, such as ollama:qwen3:8b.

Bash makes each colon a word of its own, and replaces only what follows the last one. Typer allows for neither.
"""

import io
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout


@contextmanager
def joining_colons() -> Iterator[None]:
    """Join the words that typer is about to complete at their colons, and print only the ends of its suggestions."""
    typed = os.environ["COMP_WORDS"].split("\n")[: int(os.environ["COMP_CWORD"]) + 1]
    words = "\n".join(typed).replace("\n:\n", ":").replace("\n:", ":").split("\n")
    os.environ.update(COMP_WORDS="\n".join(words), COMP_CWORD=str(len(words) - 1))
    start = words[-1][: words[-1].rfind(":") + 1]
    suggestions = io.StringIO()
    try:
        with redirect_stdout(suggestions):
            yield
    finally:
        sys.stdout.writelines(line.removeprefix(start) for line in suggestions.getvalue().splitlines(keepends=True))

"""The `score` command."""

from dataclasses import dataclass
from typing import Annotated

from unembed.cli.command import command
from unembed.cli.options import Batch, Input, ModelOptions, Save, TableFormat, option

EXAMPLES = (
    'unembed score "Colourless green ideas sleep furiously."',
    'unembed score --context "The capital of France is" " Paris"',
    'unembed score "The film was dull. I felt" --choice " happy" --choice " bored"',
    "unembed score -f book.txt --window 1024 --save book.html",
)


@dataclass
class Scoring:
    context: Annotated[
        str | None,
        option("Scoring", "Read this first, unscored. With --chat, it is the user's message.", metavar="TEXT"),
    ] = None
    choice: Annotated[
        list[str] | None, option("Scoring", "Rank these as continuations of the text. Repeatable.", metavar="TEXT")
    ] = None
    window: Annotated[
        int | None, option("Scoring", "Tokens read at once. Default: the model's context.", metavar="N")
    ] = None
    stride: Annotated[int | None, option("Scoring", "How far the window moves. Default: half of it.", metavar="N")] = (
        None
    )
    top: Annotated[int | None, option("Output", "Candidates recorded a token in JSON. Default: 0.", metavar="N")] = None
    format: TableFormat = None
    save: Save = None


@command
def score(source: Input, scoring: Scoring, model: ModelOptions, batch: Batch = False) -> None:
    """Measure how likely a text is, or which of several continuations is most likely."""
    from unembed.cli.scoring import run_batch, run_one
    from unembed.cli.session import Session

    session = Session(source, model, top=scoring.top, choice=scoring.choice)
    scoring.top, scoring.choice = session.settings.get("top", 0), session.settings.get("choice")
    (run_batch if batch else run_one)(session, source, scoring)

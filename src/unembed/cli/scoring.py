"""The two ways `score` runs: on one text, or on a batch."""

import sys
from typing import TYPE_CHECKING, Any

import numpy as np

from unembed.analysis.scoring import Ranking, Score
from unembed.cli.options import Input
from unembed.cli.reading import read_text
from unembed.cli.session import Session
from unembed.errors import InputError
from unembed.text.prompts import BatchRow
from unembed.views import records, saving
from unembed.views.lines import Line
from unembed.views.progress import ProgressBar
from unembed.views.scores import ranking_fields, ranking_lines, score_lines, tinted_text
from unembed.views.screen import Screen

if TYPE_CHECKING:
    from unembed.cli.score import Scoring


def _arrays(result: Score | Ranking) -> dict[str, Any]:
    if isinstance(result, Ranking):
        return {"logprobs": np.array([choice.logprob for choice in result.choices])}
    return {
        f"{name}s": np.array([getattr(token, name) for token in result.tokens]) for name in ("id", "logprob", "rank")
    }


def run_one(session: Session, source: Input, options: "Scoring") -> None:
    if options.save:
        saving.check_destination(options.save)
    text, context, model = read_text(source), options.context or "", session.open_model()
    shared: dict[str, Any] = {"top": options.top, "window": options.window, "stride": options.stride}
    result: Score | Ranking
    with ProgressBar() as bar:

        def progress(done: int, total: int) -> None:
            bar.update(f"{done:,} of {total:,} tokens", done / total)

        if options.choice:
            result = model.rank(session.prompt(context + text), options.choice, **shared)
        else:
            result = model.score(text, context=session.prompt(context), progress=progress, **shared)

    def picture(width: int, with_text: bool = True) -> list[Line]:
        if isinstance(result, Ranking):
            return ranking_lines(result, width)
        return (tinted_text(result, context + "\n" * session.chat, width) if with_text else []) + score_lines(
            result, width
        )

    if options.save:
        saving.save(options.save, result.model, picture, lambda: _arrays(result))
    screen = Screen(sys.stdout)
    if options.format == "json":
        records.write_json(sys.stdout, result)
    elif options.format == "jsonl":
        records.write_json_lines(sys.stdout, result, "choices" if options.choice else "tokens")
    elif options.format == "csv":
        records.write_csv(sys.stdout, records.score_rows(result))
    elif isinstance(result, Ranking) and not screen.is_terminal:
        sys.stdout.writelines(f"{line}\n" for line in ranking_fields(result))
    else:
        screen.show(picture(screen.size[0], screen.has_colour))


def run_batch(session: Session, source: Input, options: "Scoring") -> None:
    from unembed.cli.batch import Rows

    if options.save or options.format == "csv":
        raise InputError("--batch writes a line a row, so it doesn't go with --save or --format csv.")

    def adapt(line: str | dict[str, Any]) -> BatchRow:
        row = {"text": line} if isinstance(line, str) else {k: v for k, v in line.items() if v is not None}
        key, context = "prompt" if "prompt" in row else "text", row.get("context", options.context or "")
        if not (session.chat and isinstance(context, str) and isinstance(row.get(key), str)):
            return session.chat_row(row, key)
        if row.get("choice", options.choice):
            return row | {key: session.prompt(context + row[key]), "context": ""}
        return row | {"context": session.prompt(context)}

    def as_text(result: Score | Ranking) -> str:
        return result.best if isinstance(result, Ranking) else f"{result.perplexity:.6f}"

    rows = Rows(source, adapt)
    results = session.open_model().score_batch(
        rows,
        ready=rows.ready,
        context=options.context,
        choice=options.choice or (),
        top=options.top or 0,
        window=options.window,
        stride=options.stride,
    )
    rows.write(results, as_text if options.format == "text" else None)

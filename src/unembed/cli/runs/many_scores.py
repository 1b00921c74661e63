"""`score` for the rows of a batch."""

from collections.abc import Iterable, Iterator
from dataclasses import asdict
from functools import partial
from typing import Any

from unembed.analysis.score_requests import ROW_SETTINGS
from unembed.analysis.scores import Ranking, Score
from unembed.cli.batch.layouts import ResultView
from unembed.cli.batch.running import BatchRun
from unembed.cli.options import BatchOptions, Input, ResultOutput, ScoreFlags, Windows
from unembed.cli.setup import Setup
from unembed.cli.stderr import tell
from unembed.errors import UnembedError
from unembed.settings.call import INTERVENTIONS
from unembed.views.csv_output import csv_rows
from unembed.views.escape import label

type Outcome = Score | Ranking | UnembedError


def _text(result: Score | Ranking) -> str:
    return result.best if isinstance(result, Ranking) else f"{result.perplexity:.6f}"


def _lines(result: Score | Ranking, by: str | None) -> Iterable[dict[str, Any]]:
    if isinstance(result, Ranking):
        best = max(result.choices, key=lambda choice: choice.merit)
        cells = {"best": label(best.text), "prob": best.prob, "logprob": best.logprob}
        return [cells | {"correct": result.correct, "best_before": result.best_before and label(result.best_before)}]
    if by:
        return csv_rows(result)
    totals = ("logprob", "perplexity", "bits_per_byte", "logprob_before", "perplexity_before")
    return [{name: getattr(result, name) for name in totals} | {"tokens": len(result.tokens)}]


def _columns(given: set[str], by: str | None) -> list[str]:
    if by == "word":
        columns = ["index", "word", "start", "end", "logprob", "surprisal", "token_surprisal"]
        before = ["surprisal_before"]
    elif by == "token" and "choice" not in given:
        columns, before = ["index", "id", "token", "logprob", "rank"], ["logprob_before"]
    elif "choice" in given:
        columns, before = ["best", "prob", "logprob"], ["best_before"]
        if "answer" in given:
            columns.append("correct")
    else:  # a later row may still bring choices of its own
        columns = ["logprob", "perplexity", "bits_per_byte", "tokens", "best", "prob"]
        before = ["logprob_before", "perplexity_before"]
    return columns if given.isdisjoint(INTERVENTIONS) else columns + before


def _with_accuracy(results: Iterator[Outcome], first_row: int) -> Iterator[Outcome]:
    """After the last, it reports on the rows that had an answer."""
    rows = answered = right = right_before = 0
    is_edited = False
    for result in results:
        rows += 1
        if isinstance(result, Ranking) and result.answer is not None:
            answered += 1
            right += result.best == result.answer
            right_before += (result.best_before or result.best) == result.answer
            is_edited |= result.best_before is not None
        yield result
    if not answered:
        return
    notes = [f"accuracy {right / answered:.4f} ({right:,} of {answered:,})"]
    if is_edited:
        notes.append(f"{right_before / answered:.4f} before the interventions")
    if rows > answered:
        notes.append(f"{rows - answered:,} more failed or had no answer")
    if first_row:
        notes.append(f"without the {first_row:,} rows done earlier, whose `correct` is in the file")
    tell("; ".join(notes))


def score_rows(
    setup: Setup, source: Input, rows: BatchOptions, windows: Windows, flags: ScoreFlags, output: ResultOutput
) -> None:
    more: dict[str, Any] = asdict(windows) | {"normalize": flags.normalize}
    if flags.by:
        more["by"] = flags.by
    run = BatchRun(setup, source, rows, output.output, output.format, more | {"command": "score"})
    results = run.model.score_batch(run.rows(), **more, **run.keywords)
    run.write(
        _with_accuracy(results, run.keywords.get("first_row", 0)),
        ResultView(_text, partial(_columns, by=flags.by), partial(_lines, by=flags.by), row_settings=ROW_SETTINGS),
    )

"""`score` for the rows of a batch."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import asdict
from functools import partial
from typing import Any

from unembed.cli.batch_output import Marks, ResultView
from unembed.cli.batch_run import BatchRun
from unembed.cli.options import BatchOptions, Input, ResultOutput, ScoreFlags, Windows
from unembed.cli.setup import Setup
from unembed.results.scores import Ranking, Score
from unembed.scoring.requests import ROW_SETTINGS
from unembed.settings.call import INTERVENTIONS
from unembed.views.csv_output import csv_rows
from unembed.views.escape import label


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


def _marks(result: Score | Ranking) -> Marks:
    if not isinstance(result, Ranking) or result.answer is None:
        return Marks(0)
    applies = {
        Marks.ANSWERED: True,
        Marks.CORRECT: result.correct,
        Marks.INTERVENED: result.best_before is not None,
        Marks.CORRECT_BEFORE: (result.best_before or result.best) == result.answer,
    }
    return Marks(sum(mark for mark, is_so in applies.items() if is_so))


def _accuracy(counts: Counter[Marks], rows: int) -> str | None:
    """Over the rows that had an answer."""
    answered, right = counts[Marks.ANSWERED], counts[Marks.CORRECT]
    if not answered:
        return None
    notes = [f"accuracy {right / answered:.4f} ({right:,} of {answered:,})"]
    if counts[Marks.INTERVENED]:
        notes.append(f"{counts[Marks.CORRECT_BEFORE] / answered:.4f} before the interventions")
    if rows > answered:
        notes.append(f"{rows - answered:,} more failed or had no answer")
    return "; ".join(notes)


def score_rows(
    setup: Setup, source: Input, rows: BatchOptions, windows: Windows, flags: ScoreFlags, output: ResultOutput
) -> None:
    more: dict[str, Any] = asdict(windows) | {"normalize": flags.normalize}
    if flags.by:
        more["by"] = flags.by
    run = BatchRun(setup, source, rows, output.output, output.format, more | {"command": "score"})
    results = run.model.score_batch(run.rows(), **more, **run.keywords)
    columns, lines = partial(_columns, by=flags.by), partial(_lines, by=flags.by)
    run.write(results, ResultView(_text, columns, lines, row_settings=ROW_SETTINGS, marks=_marks, summary=_accuracy))

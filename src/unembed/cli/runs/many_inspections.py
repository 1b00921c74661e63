"""`inspect-logits` for the rows of a batch."""

from typing import Any

from unembed.cli.batch_output import ResultView
from unembed.cli.batch_run import BatchRun
from unembed.cli.options import BatchOptions, Input, ResultOutput
from unembed.cli.setup import Setup
from unembed.errors import InputError
from unembed.interpret.questions import row_settings
from unembed.results.inspection import Inspection
from unembed.settings.call import INTERVENTIONS, RESHAPING
from unembed.views.csv_output import csv_rows

# In the order in which a result chooses its table.
_COLUMNS = {
    "sweep": ["site", "change", "logprob_change", "layer", "head"],
    "heads": ["layer", "head", "logit"],
    "attention": ["layer", "head", "query", "key", "weight"],
    "explain": ["id", "token", "part", "layer", "logit", "block"],
}


def _text(result: Inspection) -> str:
    if result.logit_difference is not None:
        return f"{result.logit_difference:.6f}"
    return result.positions[-1].top_logprobs[0].token


def _columns(given: set[str]) -> list[str]:
    for asked, columns in _COLUMNS.items():
        if asked in given:
            return columns
    is_edited = not given.isdisjoint(INTERVENTIONS)
    columns = ["position", "layer"] if "layers" in given else ["position"]
    columns += ["rank", "id", "token", "logit", "logprob", "prob"]
    if not given.isdisjoint(RESHAPING):
        columns += ["sample_prob", "cut_by"]
    if is_edited:
        columns += ["prob_before", "rank_before"]
    columns += ["cumulative", "kind"]
    if "versus" in given:
        columns += ["logit_difference", "logit_difference_before"] if is_edited else ["logit_difference"]
    return columns


def inspect_rows(
    setup: Setup, source: Input, rows: BatchOptions, question: dict[str, Any], output: ResultOutput
) -> None:
    if output.format == "text" and (asked := [name for name in (*_COLUMNS, "layers") if name in question]):
        raise InputError(f"--format text has one value a row, so it can't show --{asked[0]}. Use csv or jsonl.")
    run = BatchRun(setup, source, rows, output.output, output.format, question | {"command": "inspect-logits"})
    results = run.model.inspect_batch(run.rows(), **question, **run.keywords)
    run.write(results, ResultView(_text, _columns, csv_rows, row_settings=row_settings("sweep" in question)))

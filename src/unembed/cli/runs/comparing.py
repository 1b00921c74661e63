"""`compare`, for one text or the rows of a batch."""

from dataclasses import asdict
from typing import Any

from unembed.cli.options import BatchOptions, Input, ResultOutput, Windows
from unembed.cli.prompt_input import read_prompt
from unembed.cli.runs.showing import show
from unembed.cli.setup import Setup
from unembed.results.comparison import Comparison
from unembed.views.comparison import comparison_lines
from unembed.views.csv_output import csv_rows
from unembed.views.progress import ProgressBar

_TOKEN_COLUMNS = ["index", "id", "token", "logprob_a", "logprob_b", "kl", "agree", "top_a", "top_b"]
_TOTAL_COLUMNS = ["mean_kl", "agreement", "logprob_a", "logprob_b", "tokens"]


def compare_one(first: Setup, second: Setup, source: Input, windows: Windows, output: ResultOutput) -> None:
    text = read_prompt(source, first.is_chat)
    with ProgressBar() as bar:
        keywords = asdict(windows) | first.settings
        result = first.open_model().compare(second.open_model(), text, progress=bar.counting("tokens"), **keywords)
    show(
        result,
        output,
        "tokens",
        lambda screen: screen.show(comparison_lines(result, screen.size[0], screen.has_colour)),
    )


def _totals(result: Comparison) -> list[dict[str, Any]]:
    first, second = result.logprobs
    cells = {"mean_kl": result.mean_kl, "agreement": result.agreement, "logprob_a": first, "logprob_b": second}
    return [cells | {"tokens": len(result.tokens)}]


def compare_rows(
    first: Setup,
    second: Setup,
    source: Input,
    rows: BatchOptions,
    windows: Windows,
    output: ResultOutput,
    by: str | None,
) -> None:
    from unembed.cli.batch_output import ResultView
    from unembed.cli.batch_run import BatchRun

    other = second.open_model()
    more = asdict(windows) | {"command": "compare", "by": by}
    run = BatchRun(first, source, rows, output.output, output.format, more, other)
    results = run.model.compare_batch(other, run.rows(), **asdict(windows), **run.keywords)
    columns = _TOTAL_COLUMNS if by == "text" else _TOKEN_COLUMNS
    lines = _totals if by == "text" else csv_rows
    run.write(results, ResultView(lambda result: f"{result.mean_kl:.6g}", lambda given: columns, lines))

"""One result, in the format that was asked for."""

import sys
from collections.abc import Callable

from unembed.cli.options import ResultOutput
from unembed.results.base import Result
from unembed.views.csv_output import csv_rows, write_csv
from unembed.views.json_output import write_json, write_json_lines
from unembed.views.screen import Screen


def _write(result: Result, format: str | None, items: str, as_text: Callable[[Screen], None]) -> None:
    if format == "json":
        write_json(sys.stdout, result)
    elif format == "jsonl":
        write_json_lines(sys.stdout, result, items)
    elif format in ("csv", "tsv"):
        write_csv(sys.stdout, csv_rows(result), format)
    else:
        as_text(Screen(sys.stdout))


def show(result: Result, output: ResultOutput, items: str, as_text: Callable[[Screen], None]) -> None:
    """`items` is the field whose parts get a line each in JSONL. Neither of the two outputs can cost the other."""
    try:
        _write(result, output.format, items, as_text)
        sys.stdout.flush()
    finally:
        if output.save:
            result.save(output.save, output.theme or "dark")

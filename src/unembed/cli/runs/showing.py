"""One result, in the format that was asked for."""

import sys
from collections.abc import Callable

from unembed.cli.options import ResultOutput
from unembed.results import Result
from unembed.views.csv_output import csv_rows, write_csv
from unembed.views.json_output import write_json, write_json_lines
from unembed.views.screen import Screen


def show(result: Result, output: ResultOutput, items: str, as_text: Callable[[Screen], None]) -> None:
    """`items` is the field whose parts get a line each in JSONL."""
    if output.save:
        result.save(output.save, output.theme or "dark")
    if output.format == "json":
        write_json(sys.stdout, result)
    elif output.format == "jsonl":
        write_json_lines(sys.stdout, result, items)
    elif output.format in ("csv", "tsv"):
        write_csv(sys.stdout, csv_rows(result), output.format)
    else:
        as_text(Screen(sys.stdout))

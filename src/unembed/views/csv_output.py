"""Results as CSV."""

import csv
from collections.abc import Iterable
from typing import TextIO

from unembed.results.base import Cells, Result
from unembed.views.escape import inert, reversible, spreadsheet_cell


def write_csv(stream: TextIO, rows: Iterable[Cells], format: str = "csv") -> None:
    writer = csv.writer(stream, delimiter="\t" if format == "tsv" else ",", lineterminator="\n")
    for i, row in enumerate(rows):
        if not i:
            writer.writerow(row)
        writer.writerow(spreadsheet_cell(inert(value)) if isinstance(value, str) else value for value in row.values())


def exact_spelling(name: str, data: bytes) -> str:
    """A token on one line, from which its bytes can be had back."""
    return reversible(data.decode(errors="surrogateescape")) if data else name


def csv_rows(result: Result) -> Iterable[Cells]:
    return result.table(format_token=exact_spelling)

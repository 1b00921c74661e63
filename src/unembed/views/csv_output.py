"""Writes results as CSV or TSV."""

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


def _exact_token(name: str, data: bytes) -> str:
    """Write a token on one line, in a form from which its bytes can be recovered."""
    return reversible(data.decode(errors="surrogateescape")) if data else name


def csv_rows(result: Result) -> Iterable[Cells]:
    return result.table(format_token=_exact_token)

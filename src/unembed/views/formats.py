"""Formats results as JSON, CSV or TSV, and counts for messages. The JSON equals `to_dict()`, which is never built."""

import csv
import json
from collections.abc import Iterable
from typing import Any, TextIO

from unembed.results.base import Cells, Record, Result, to_json_shallow
from unembed.views.escape import escape_controls, reversible, spreadsheet_cell

_ENCODER = json.JSONEncoder(allow_nan=False, default=to_json_shallow)


def without(result: Record, name: str) -> dict[str, Any]:
    return {key: value for key, value in to_json_shallow(result).items() if key != name}


def json_line(value: object) -> str:
    """Encode a value as one line of ASCII, so that no character in it can control a terminal."""
    return _ENCODER.encode(value) + "\n"


def write_json(stream: TextIO, value: object) -> None:
    stream.write(json_line(value))
    stream.flush()


def write_csv(stream: TextIO, rows: Iterable[Cells], format: str = "csv") -> None:
    writer = csv.writer(stream, delimiter="\t" if format == "tsv" else ",", lineterminator="\n")
    for i, row in enumerate(rows):
        if not i:
            writer.writerow(row)
        writer.writerow(
            spreadsheet_cell(escape_controls(value)) if isinstance(value, str) else value for value in row.values()
        )


def _exact_token(name: str, data: bytes) -> str:
    """Write a token on one line, in a form from which its bytes can be recovered."""
    return reversible(data.decode(errors="surrogateescape")) if data else name


def csv_rows(result: Result) -> Iterable[Cells]:
    return result.table(format_token=_exact_token)


def counted(count: int, noun: str) -> str:
    return f"1 {noun}" if count == 1 else f"{count:,} {noun}s"

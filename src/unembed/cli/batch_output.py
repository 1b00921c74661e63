"""Formats the result of a batch's row as a line of JSON, or as table rows that start with the user's own columns."""

import csv
import io
import json
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any, NamedTuple

from unembed.batch.inputs import LocatedRow
from unembed.batch.resume import RowFlags
from unembed.batch.tables import Dialect, normalize_name
from unembed.errors import UnembedError
from unembed.results.base import to_json_shallow
from unembed.views.escape import escape_controls, spreadsheet_cell
from unembed.views.formats import json_line

# A formatter takes an input row, its result or exception, and its error message if it failed.
type RowFormatter = Callable[[LocatedRow, Any, str | None], str]


class ResultView(NamedTuple):
    """Describes how a command shows the results of a batch.

    `text` gives a result's line in the text format. `columns` gives a table's columns from the names of the options
    and of the first row's settings, and `table_rows` gives a result's cells. `error` says why a result counts as a
    failure, if it does. `row_settings` are the settings that a row may have. `summary` gives a last line for stderr
    from the counts of each result's `flags`, and the number of rows.
    """

    text: Callable[[Any], str]
    columns: Callable[[set[str]], list[str]]
    table_rows: Callable[[Any], Iterable[dict[str, Any]]]
    error: Callable[[Any], str | None] = lambda result: None
    row_settings: Collection[str] = ()
    flags: Callable[[Any], RowFlags] = lambda result: RowFlags(0)
    summary: Callable[[Counter[RowFlags], int], str | None] = lambda counts, rows: None


def format_json(located: LocatedRow, result: Any, error: str | None) -> str:
    record: dict[str, Any] = {"row": result.row}
    if result.fields and "id" in result.fields:
        record["id"] = result.fields["id"]
    if error:
        record |= {"line": located.line, "error": error}
        if located.file:
            record["file"] = located.file
    if not isinstance(result, UnembedError):
        record |= to_json_shallow(result)
    elif result.fields:
        record["fields"] = result.fields
    return json_line(record)


def _input_cells(row: object) -> Mapping[str, Any]:
    if isinstance(row, Mapping):
        return row
    return {"prompt": "" if isinstance(row, UnembedError) else row}


class TableFormatter:
    """Writes CSV or TSV. The first row decides the columns, and keys that only later rows have go into `other_keys`."""

    def __init__(
        self, view: ResultView, first: LocatedRow, given: set[str], dialect: Dialect, bom: bool, to_terminal: bool
    ) -> None:
        self._view = view
        self._dialect = dialect
        self._bom = "\ufeff" if bom else ""
        self._to_terminal = to_terminal
        self._input_columns = list(_input_cells(first.row))
        given |= {"answer"} & {normalize_name(str(key)) for key in self._input_columns}
        self._result_columns = ["row", *view.columns(given), "error", *(["other_keys"] if first.keys_vary else [])]

    def _cell(self, value: Any, is_input: bool) -> Any:
        """Format a value. The user's own text is changed only where a terminal or a spreadsheet would act on it."""
        if isinstance(value, float):
            return repr(value).replace(".", self._dialect.decimal_mark)
        text = json.dumps(value, ensure_ascii=False) if isinstance(value, dict | list | bool) else value
        if not isinstance(text, str):
            return text
        return spreadsheet_cell(text if is_input and not self._to_terminal else escape_controls(text))

    def _line(self, cells: list[Any]) -> str:
        line = io.StringIO()
        writer = csv.writer(line, delimiter=self._dialect.delimiter, lineterminator="\n")
        writer.writerow(self._cell(cell, is_input=i < len(self._input_columns)) for i, cell in enumerate(cells))
        return line.getvalue()

    def _header(self) -> str:
        names = list(self._input_columns)
        for name in self._result_columns:
            while name in names:
                name = f"result_{name}"
            names.append(name)
        return self._bom + self._line(names)

    def __call__(self, located: LocatedRow, result: Any, error: str | None) -> str:
        own = _input_cells(located.row)
        lines = [] if result.row else [self._header()]
        for cells in ([] if isinstance(result, UnembedError) else list(self._view.table_rows(result))) or [{}]:
            others = {key: value for key, value in own.items() if key not in self._input_columns}
            others |= {k: value for k, value in cells.items() if k not in self._result_columns and value is not None}
            cells |= {"row": result.row, "error": error, "other_keys": others or None}
            lines.append(self._line([*map(own.get, self._input_columns), *map(cells.get, self._result_columns)]))
        return "".join(lines)

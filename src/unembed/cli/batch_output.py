"""How a row's result is written: as JSON, as text, or as a row of a table after the user's own columns."""

import csv
import io
import json
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Mapping
from enum import IntFlag
from typing import Any, NamedTuple

from unembed.batch.inputs import LocatedRow
from unembed.batch.tables import Dialect, normalize_name
from unembed.errors import UnembedError
from unembed.results.base import one_level
from unembed.views.escape import inert, reversible, spreadsheet_cell
from unembed.views.json_output import json_line


class Marks(IntFlag):
    """What is counted over a batch's rows. A journal keeps them, so that the counts of a resumed run are whole."""

    FAILED = 1
    ANSWERED = 2
    CORRECT = 4
    INTERVENED = 8
    CORRECT_BEFORE = 16  # without the interventions


class Outcome(NamedTuple):
    placed: LocatedRow
    result: Any  # or an error
    problem: str | None


class ResultView(NamedTuple):
    """What a command shows of each of its results."""

    text: Callable[[Any], str]
    columns: Callable[[set[str]], list[str]]  # given the names of the options, and of the first row's settings
    lines: Callable[[Any], Iterable[dict[str, Any]]]  # of a table
    shortfall: Callable[[Any], str | None] = lambda result: None  # what makes a result a failure
    row_settings: Collection[str] = ()  # that a row may have
    marks: Callable[[Any], Marks] = lambda result: Marks(0)
    summary: Callable[[Counter[Marks], int], str | None] = lambda marks, rows: None  # for stderr, after the last row


type Layout = Callable[[Outcome], str]


def _json(outcome: Outcome) -> str:
    placed, result, problem = outcome
    record: dict[str, Any] = {"row": result.row}
    if result.fields and "id" in result.fields:
        record["id"] = result.fields["id"]
    if problem:
        record |= {"line": placed.line, "error": problem}
        if placed.file:
            record["file"] = placed.file
    if not isinstance(result, UnembedError):
        record |= one_level(result)
    elif result.fields:
        record["fields"] = result.fields
    return json_line(record)


class Destination(NamedTuple):
    """Where a table goes, which decides how it is written."""

    dialect: Dialect
    start: str  # a BOM, or nothing
    is_terminal: bool


class _Table:
    """The first row decides the columns. Keys that only later rows have go into one more, as JSON."""

    def __init__(self, view: ResultView, first: LocatedRow, options: set[str], destination: Destination) -> None:
        self._view = view
        self._destination = destination
        self._own = list(self._own_cells(first))
        options |= {"answer"} & {normalize_name(str(key)) for key in self._own}
        self._added = ["row", *view.columns(options), "error", *(["other_keys"] if first.may_differ else [])]

    @staticmethod
    def _own_cells(placed: LocatedRow) -> Mapping[str, Any]:
        if isinstance(placed.row, Mapping):
            return placed.row
        return {"prompt": "" if isinstance(placed.row, UnembedError) else placed.row}

    def _cell(self, value: Any, is_own: bool) -> Any:
        """The user's own text is changed only where it would act on a terminal or a spreadsheet."""
        if isinstance(value, float):
            return repr(value).replace(".", self._destination.dialect.decimal_mark)
        text = json.dumps(value, ensure_ascii=False) if isinstance(value, dict | list | bool) else value
        if not isinstance(text, str):
            return text
        return spreadsheet_cell(text if is_own and not self._destination.is_terminal else inert(text))

    def _line(self, cells: list[Any]) -> str:
        line = io.StringIO()
        writer = csv.writer(line, delimiter=self._destination.dialect.delimiter, lineterminator="\n")
        writer.writerow(self._cell(cell, is_own=i < len(self._own)) for i, cell in enumerate(cells))
        return line.getvalue()

    def _header(self) -> str:
        names = list(self._own)
        for name in self._added:
            while name in names:
                name = f"result_{name}"
            names.append(name)
        return self._destination.start + self._line(names)

    def __call__(self, outcome: Outcome) -> str:
        placed, result, problem = outcome
        own = self._own_cells(placed)
        lines = []
        for added in ([] if isinstance(result, UnembedError) else list(self._view.lines(result))) or [{}]:
            others = {key: value for key, value in own.items() if key not in self._own}
            others |= {key: value for key, value in added.items() if key not in self._added and value is not None}
            added |= {"row": result.row, "error": problem, "other_keys": others or None}
            lines.append(self._line([*map(own.get, self._own), *map(added.get, self._added)]))
        return "".join(lines if result.row else [self._header(), *lines])


def layout_for(
    format: str | None, view: ResultView, first: LocatedRow, options: set[str], table: Destination
) -> Layout:
    if format == "text":
        return lambda outcome: "\n" if outcome.problem else f"{reversible(view.text(outcome.result))}\n"
    return _Table(view, first, options, table) if format in ("csv", "tsv") else _json

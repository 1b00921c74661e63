"""Reads CSV and TSV as spreadsheets save them, with titles, local separators and stray quotes."""

import csv
import logging
import os
import re
import tempfile
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, islice
from typing import IO, Any, Literal, NamedTuple

from unembed.errors import InputError, SettingError
from unembed.settings.call import MAX_TEXT_CHARACTERS

log = logging.getLogger(__name__)
TEXT_COLUMNS = ("prompt", "text")
_HEADER_SEARCH_LINES = 60  # The header must be within this many lines of the start.
IS_QUOTED = {"plain-tsv": False, "quoted-tsv": True}
_DELIMITERS = ",;\t|"
_FENCES = ("```", "~~~")
_DECIMAL = re.compile(r"[-+]?(?![1-9]\d{0,2}[.,]\d{3}$)\d+([.,])\d+")  # It skips 1,234, which could be thousands.


class Dialect(NamedTuple):
    """Records how a spreadsheet wrote a table, which is also how it will read one back."""

    delimiter: str = ","
    decimal_mark: str = "."


class TableRow(dict[str, Any]):
    """Maps column names to a row's cells. In a file every cell is a string, but a DataFrame's keep their types."""

    line = 0
    dialect = Dialect()
    fault: str | None = None  # If it is set, it says why the row can't be run.


class TableHeader(NamedTuple):
    delimiter: str
    position: int  # This many records, such as a title, come before the header.
    names: list[str]


def normalize_name(name: str) -> str:
    return " ".join(name.split()).casefold()


def _names(cells: list[str], least: int = 0) -> list[str]:
    """Return the cells as distinct column names, without trailing blank ones beyond the first `least`."""
    last = max((i for i, cell in enumerate(cells) if cell.strip()), default=-1)
    names: list[str] = []
    for i, cell in enumerate(cells[: max(least, last + 1)], 1):
        names.append(f"{cell.strip()} ({i})" if cell.strip() in names else cell.strip())
    return names


def _records(lines: Sequence[str], delimiter: str) -> list[list[str]]:
    try:
        return list(csv.reader(lines, delimiter=delimiter))
    except csv.Error:
        return []


def _is_a_title(records: list[list[str]], position: int, next_position: int) -> bool:
    """Return whether a lone cell, such as Feedback, is the title of a wider table with a column of that name."""
    widths = [len(_names(record)) for record in records[next_position:] if _names(record)]
    is_wider = len(widths) > 1 and widths[0] > 1 and 2 * sum(width > 1 for width in widths) > len(widths)
    return is_wider and sum(bool(cell.strip()) for cell in records[position]) == 1


def _header_at(records: list[list[str]], position: int, delimiter: str) -> TableHeader:
    """Make a header from a record, keeping any unnamed last columns that a row uses."""
    cells = records[position]
    used = max(len(_names(record[: len(cells)])) for record in records[position:])
    return TableHeader(delimiter, position, _names(cells, least=used))


def find_header(lines: Sequence[str], wanted: Sequence[str], prefer_tabs: bool = False) -> TableHeader | None:
    """Find the first record with all the wanted columns, or with `prompt` or `text` if none are named.

    If several delimiters give a header, take the one with the most columns, then the one that most later records fit.
    """

    def has_columns(record: list[str]) -> bool:
        present = set(map(normalize_name, record))
        return present.issuperset(map(normalize_name, wanted)) if wanted else not present.isdisjoint(TEXT_COLUMNS)

    candidates = []
    for delimiter in ("\t" if prefer_tabs else "") + _DELIMITERS:
        records = _records(lines, delimiter)
        if positions := [position for position, record in enumerate(records) if has_columns(record)]:
            has_title = len(positions) > 1 and _is_a_title(records, positions[0], positions[1])
            header = _header_at(records, positions[1] if has_title else positions[0], delimiter)
            table = records[header.position :]
            fitting = sum(len(_names(record)) <= len(header.names) for record in table) / len(table)
            candidates.append(((len(header.names), fitting), header))
    return max(candidates, key=lambda pair: pair[0])[1] if candidates else None


def _no_header(lines: Sequence[str], wanted: Sequence[str], name: str) -> InputError:
    widest = max((_names(record) for each in _DELIMITERS for record in _records(lines[:8], each)), key=len, default=[])
    if not widest:
        return InputError(f"{name} is empty.")
    columns = ", ".join(repr(column[:30]) for column in widest[:20])
    lacking = [repr(each) for each in wanted if normalize_name(each) not in map(normalize_name, widest)]
    if lacking:
        return InputError(f"{name} has no column {' or '.join(lacking)}. Its columns are {columns}.")
    return InputError(f"{name} has no column called prompt or text, so name one or give a template. It has {columns}.")


def _dialect(records: list[list[str]], delimiter: str) -> Dialect:
    """Detect the decimal mark. Semicolons between cells imply a decimal comma, unless the numbers have points."""
    marks = {match[1] for record in records for cell in record if (match := _DECIMAL.fullmatch(cell))}
    has_comma = delimiter != "," and ("," in marks or (delimiter == ";" and not marks))  # 1.1 may be an item's number.
    return Dialect(delimiter, "," if has_comma else ".")


def _check_title(title: list[list[str]], header: TableHeader, name: str) -> None:
    """Warn that the lines above the header are skipped, or raise an error if they look like a table's rows."""
    widths = [sum(bool(cell.strip()) for cell in record) for record in title]
    if widths and min(widths) >= max(2, len(header.names)):
        raise InputError(
            f"{name} has a table's rows above line {len(title) + 1}, which is the first that could be its header. "
            "Name a column of its real header, or put an empty line below the title."
        )
    if words := [
        cell for record in title for cell in record if cell.strip() and not cell.startswith(("sep=", *_FENCES))
    ]:
        log.warning("Skipped the lines above the header of %s, starting with %r.", name, words[0][:40])


def table_rows(
    file: Iterable[str], wanted: Sequence[str], name: str, prefer_tabs: bool = False, is_quoted: bool | None = None
) -> Iterator[TableRow]:
    """Find a header with the `wanted` columns, or raise at once, and return an iterator of the rows below it.

    `name` is for errors. `is_quoted` says whether quotes enclose a TSV's cells; by default, that is detected.
    """
    csv.field_size_limit(max(csv.field_size_limit(), MAX_TEXT_CHARACTERS))
    lines = iter(file)
    head = list(islice(lines, _HEADER_SEARCH_LINES))
    header = find_header(head, wanted, prefer_tabs)
    if header is None:
        raise _no_header(head, wanted, name)
    records = _records(head, header.delimiter)
    for column in wanted or TEXT_COLUMNS:
        if [normalize_name(cell) for cell in records[header.position]].count(normalize_name(column)) > 1:
            raise InputError(f"{name} has two columns called {column!r}. Rename one.")
    _check_title(records[: header.position], header, name)
    title = csv.reader(head, delimiter=header.delimiter)
    for _ in range(header.position + 1):
        next(title)
    first_line = title.line_num + 1
    body: Iterator[str] = chain(head[title.line_num :], lines)
    if head[0].startswith(_FENCES):  # The table was copied from a chat or from Markdown.
        body = (line if line.strip() not in _FENCES else "\n" for line in body)
    has_quoted_header = head[title.line_num - 1].startswith('"')
    if header.delimiter == "\t" and is_quoted is None:
        body = copy = _spooled(body)
        is_quoted = _is_quoted_tsv(_read_records(copy, "\t", first_line), len(header.names), has_quoted_header, name)
        copy.seek(0)
    quoting = csv.QUOTE_NONE if is_quoted is False else csv.QUOTE_MINIMAL
    dialect = _dialect(records[header.position :], header.delimiter)
    return _rows(_read_records(body, header.delimiter, first_line, quoting), header, dialect)


def _spooled(lines: Iterable[str]) -> IO[str]:
    """Copy lines to a temporary file, so that even a pipe's can be read twice."""
    copy = tempfile.SpooledTemporaryFile(1 << 24, "w+", encoding="utf-8", errors="surrogateescape", newline="")  # noqa: SIM115
    copy.writelines(lines)
    copy.seek(0)
    return copy


class _Record(NamedTuple):
    line: int
    cells: list[str]
    fault: str | None
    raw_lines: list[str]


def _read_records(
    file: Iterable[str], delimiter: str, number: int, quoting: Any = csv.QUOTE_MINIMAL
) -> Iterator[_Record]:
    """Parse CSV records, numbering lines from `number`. A stray quote spoils only the line that it is on."""
    lines = iter(file)
    taken: list[str] = []  # The current record has consumed these lines.
    again: deque[str] = deque()

    def source() -> Iterator[str]:
        while (line := again.popleft() if again else next(lines, None)) is not None:
            taken.append(line)
            yield line

    while True:
        try:
            for cells in csv.reader(source(), delimiter=delimiter, quoting=quoting, strict=True):
                yield _Record(number, cells, None, taken.copy())
                number += len(taken)
                taken.clear()
            return
        except csv.Error as error:
            fault = f"The row isn't valid ({error}). Put a cell that holds quotes in quotes, and double its own."
            yield _Record(number, taken[0].rstrip("\r\n").split(delimiter), fault, taken[:1])
            number += 1
            again.extendleft(reversed(taken[1:]))
            taken.clear()


def _is_quoted_tsv(records: Iterable[_Record], width: int, has_quoted_header: bool, name: str) -> bool:
    """Detect whether quotes enclose cells, as spreadsheets write them, or are plain text, as in most other TSV.

    A wrong choice would merge rows or drop quotes, so a file that fits both readings is an error.
    """
    first_doubt = first_merge = 0
    readings = {"quoted"} if has_quoted_header else set()
    for line, cells, fault, raw_lines in records:
        plain = [each.rstrip("\n").split("\t") for each in raw_lines]
        if not fault and (not cells or plain == [cells]):
            continue
        first_doubt = first_doubt or line
        if fault:
            readings.add("plain")
        elif len(plain) > 1 and min(len(plain[0]), len(plain[-1])) >= width:
            first_merge = first_merge or line  # Each of these lines could be a whole row.
        elif len(plain) == 1 and '""' in raw_lines[0]:
            readings.add("quoted")
        elif any(len(each) != width for each in plain) != (len(cells) != width):
            readings.add("quoted" if len(cells) == width else "plain")
    if first_doubt and readings != {"plain"} and (first_merge or readings != {"quoted"}):
        raise SettingError(
            f"In line {first_merge or first_doubt} of {name}, "
            "a cell starts with a quote that may enclose it or be part of its text. "
            "Give `input_format` quoted-tsv if a spreadsheet saved it, or plain-tsv to keep every quote."
        )
    return readings == {"quoted"}


def _rows(records: Iterable[_Record], header: TableHeader, dialect: Dialect) -> Iterator[TableRow]:
    """Yield a row for each record that isn't blank. A malformed one keeps all its text, and has a `fault`."""
    width = len(header.names)
    for line, cells, fault, _ in records:
        if any(cell.strip() for cell in cells[width:]):
            advice = "Name every column, and quote any cell that holds a separator."
            fault = fault or f"The row has {len(cells)} cells for {width} columns. {advice}"
            cells[width - 1 :] = [header.delimiter.join(cells[width - 1 :])]
        if fault or "".join(cells).strip():
            row = TableRow(zip(header.names, cells + [""] * width, strict=False))
            row.line = line
            row.fault = fault
            row.dialect = dialect
            yield row


def read_table(
    path: str | os.PathLike[str],
    columns: Sequence[str] = (),
    input_format: Literal["plain-tsv", "quoted-tsv"] | None = None,
) -> Iterator[TableRow]:
    """Yield the rows of a CSV or TSV file, for a batch.

    The header is the first line that has all the `columns`, or by default one called prompt or text. `input_format`
    says whether quotes enclose a TSV's cells, for a file where that can't be detected.
    """
    name = os.fspath(path)
    if input_format not in (None, *IS_QUOTED):
        raise SettingError(f"`input_format` must be {' or '.join(IS_QUOTED)}, not {input_format!r}.")
    wanted = [columns] if isinstance(columns, str) else columns
    is_tsv = name.lower().endswith(".tsv") or input_format is not None
    try:
        with open(path, encoding="utf-8-sig") as file:  # noqa: PTH123
            yield from table_rows(file, wanted, name, is_tsv, IS_QUOTED.get(input_format or ""))
    except (OSError, UnicodeError) as error:
        raise InputError(f"Can't read {name} as UTF-8 text ({error}).") from error

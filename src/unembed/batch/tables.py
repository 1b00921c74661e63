"""CSV and TSV as spreadsheets save them."""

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
from unembed.settings.call import MAX_TEXT

log = logging.getLogger(__name__)
TEXT_COLUMNS = ("prompt", "text")
HEAD_LINES = 60  # in which the header has to be
IS_QUOTED = {"plain-tsv": False, "quoted-tsv": True}  # the formats that say how to read a TSV
_DELIMITERS = ",;\t|"
_FENCES = ("```", "~~~")
_DECIMAL = re.compile(r"[-+]?(?![1-9]\d{0,2}[.,]\d{3}$)\d+([.,])\d+")  # but not what could be thousands


class Dialect(NamedTuple):
    """How a spreadsheet wrote a table, and so how it will read one back."""

    delimiter: str = ","
    decimal_mark: str = "."


class TableRow(dict[str, str]):
    """A row's cells by column. It differs from a JSON object in that every value is text."""

    line = 0
    dialect = Dialect()
    fault: str | None = None  # why the row can't be run


class Header(NamedTuple):
    delimiter: str
    place: int  # among the records, after any title
    names: list[str]


def normalize_name(name: str) -> str:
    return " ".join(name.split()).casefold()


def _names(cells: list[str], least: int = 0) -> list[str]:
    """Each different, and without the blank ones that a spreadsheet leaves at the end."""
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


def _is_a_title(records: list[list[str]], place: int, next_place: int) -> bool:
    """Whether one cell, such as Feedback, only heads a wider table that has a column of that name."""
    widths = [len(_names(record)) for record in records[next_place:] if _names(record)]
    is_wider = len(widths) > 1 and widths[0] > 1 and 2 * sum(width > 1 for width in widths) > len(widths)
    return is_wider and sum(bool(cell.strip()) for cell in records[place]) == 1


def _header_at(records: list[list[str]], place: int, delimiter: str) -> Header:
    """It keeps a last column that has no name, if a row uses it."""
    cells = records[place]
    used = max(len(_names(record[: len(cells)])) for record in records[place:])
    return Header(delimiter, place, _names(cells, least=used))


def find_header(lines: Sequence[str], wanted: Sequence[str], prefer_tabs: bool = False) -> Header | None:
    """The first record with all the wanted columns, or with `prompt` or `text` if none are named.

    Where several delimiters would give one, it is the delimiter under which most later records fit it.
    """

    def has_columns(record: list[str]) -> bool:
        present = set(map(normalize_name, record))
        return present.issuperset(map(normalize_name, wanted)) if wanted else not present.isdisjoint(TEXT_COLUMNS)

    candidates = []
    for delimiter in ("\t" if prefer_tabs else "") + _DELIMITERS:
        records = _records(lines, delimiter)
        if places := [place for place, record in enumerate(records) if has_columns(record)]:
            has_title = len(places) > 1 and _is_a_title(records, places[0], places[1])
            header = _header_at(records, places[1] if has_title else places[0], delimiter)
            table = records[header.place :]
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
    """Spreadsheets turn to semicolons where the comma is the decimal mark, unless the cells show otherwise."""
    marks = {match[1] for record in records for cell in record if (match := _DECIMAL.fullmatch(cell))}
    has_comma = delimiter != "," and ("," in marks or (delimiter == ";" and not marks))  # 1.1 may only number an item
    return Dialect(delimiter, "," if has_comma else ".")


def _check_title(title: list[list[str]], header: Header, name: str) -> None:
    """What stands above the header is skipped, so it mustn't be the start of the table."""
    widths = [sum(bool(cell.strip()) for cell in record) for record in title]
    if widths and min(widths) >= max(2, len(header.names)):
        raise InputError(
            f"{name} has a table's rows above line {len(title) + 1}, which is the first that could be its header. "
            "Name a column of its real header, or put an empty line below the title."
        )
    if words := [
        cell for record in title for cell in record if cell.strip() and not cell.startswith(("sep=", *_FENCES))
    ]:
        log.warning("Skipped what stands above the header of %s, from %r on.", name, words[0][:40])


def table_rows(
    file: Iterable[str], wanted: Sequence[str], name: str, prefer_tabs: bool = False, is_quoted: bool | None = None
) -> Iterator[TableRow]:
    """It finds the header at once, or refuses. `is_quoted` says how to read a TSV, where the file doesn't show that."""
    csv.field_size_limit(max(csv.field_size_limit(), MAX_TEXT))
    lines = iter(file)
    head = list(islice(lines, HEAD_LINES))
    header = find_header(head, wanted, prefer_tabs)
    if header is None:
        raise _no_header(head, wanted, name)
    records = _records(head, header.delimiter)
    for column in wanted or TEXT_COLUMNS:
        if [normalize_name(cell) for cell in records[header.place]].count(normalize_name(column)) > 1:
            raise InputError(f"{name} has two columns called {column!r}. Rename one.")
    _check_title(records[: header.place], header, name)
    title = csv.reader(head, delimiter=header.delimiter)
    for _ in range(header.place + 1):
        next(title)
    first_line = title.line_num + 1
    body: Iterator[str] = chain(head[title.line_num :], lines)
    if head[0].startswith(_FENCES):  # a table copied from a chat
        body = (line if line.strip() not in _FENCES else "\n" for line in body)
    has_quoted_header = head[title.line_num - 1].startswith('"')
    if header.delimiter == "\t" and is_quoted is None:
        body = copy = _copied(body)
        is_quoted = _is_quoted_tsv(_read_records(copy, "\t", first_line), len(header.names), has_quoted_header, name)
        copy.seek(0)
    quoting = csv.QUOTE_NONE if is_quoted is False else csv.QUOTE_MINIMAL
    dialect = _dialect(records[header.place :], header.delimiter)
    return _rows(_read_records(body, header.delimiter, first_line, quoting), header, dialect)


def _copied(lines: Iterable[str]) -> IO[str]:
    """So that they can be read twice, even from a pipe."""
    copy = tempfile.SpooledTemporaryFile(1 << 24, "w+", encoding="utf-8", errors="surrogateescape", newline="")  # noqa: SIM115
    for line in lines:
        copy.write(line)
    copy.seek(0)
    return copy


class _Record(NamedTuple):
    line: int  # where it starts
    cells: list[str]
    fault: str | None
    raw_lines: list[str]


def _read_records(
    file: Iterable[str], delimiter: str, number: int, quoting: Any = csv.QUOTE_MINIMAL
) -> Iterator[_Record]:
    """A stray quote spoils only the line that it is on."""
    lines = iter(file)
    taken: list[str] = []  # by the record that is being read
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
    """Spreadsheets quote a TSV's cells as in CSV, while most other programs write quotes as plain text."""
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
            first_merge = first_merge or line  # the quotes are on lines that could each be a whole row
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


def _rows(records: Iterable[_Record], header: Header, dialect: Dialect) -> Iterator[TableRow]:
    """Only rows with nothing in them are skipped."""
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
    """The rows of a CSV or TSV file, for a batch. Its header has these columns, or else prompt or text."""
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

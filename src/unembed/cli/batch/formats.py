"""Decides, once for a whole input, what format its rows are in."""

import csv
import json
import re
from itertools import islice
from typing import Any

from unembed.cli.fences import is_aside
from unembed.cli.options import InputFormat
from unembed.errors import InputError
from unembed.tables import HEAD_LINES, find_header

Format = InputFormat
_TABLE_EXTENSIONS = (".csv", ".tsv")
_JSON_EXTENSIONS = (".json", ".jsonl", ".ndjson")
_OPENS_JSON = re.compile(r"""\s*(\{\s*($|["'}]|\w+\s*:)|\[\s*($|["'{\[]|\]\s*$))""")
_PART_OF_JSON = re.compile(r"""\s*([\[{]\s*$|\[\s*\{\s*"|\[\s*".*"\s*[,\]]|".*",\s*$|(```|~~~)json)""")
_COLUMN_NAME = re.compile(r"[^\W\d]([\w #/().-]{0,38}[\w)#?])?|")
_NOT_JSON = object()


def is_one_prompt(value: list[Any]) -> bool:
    """Whether an array is a conversation or token ids, rather than rows."""
    return bool(value) and (type(value[0]) is int or (isinstance(value[0], dict) and "role" in value[0]))


def _parsed(line: str) -> object:
    try:
        return json.loads(line)
    except ValueError, RecursionError:
        return _NOT_JSON


def is_json_row(line: str) -> bool:
    """Whether a line is a whole object or conversation, which no one would mean as a prompt's text."""
    value = _parsed(line) if _OPENS_JSON.match(line) else None
    return isinstance(value, dict) or (isinstance(value, list) and is_one_prompt(value))


def _looks_like_a_table(lines: list[str]) -> bool:
    """A table starts with short names, and goes on with as many cells a row."""
    for delimiter in ",\t;":
        try:
            header, *rows = islice(csv.reader((f"{line}\n" for line in lines), delimiter=delimiter), 20)
        except csv.Error:
            continue
        is_header = len(header) > 1 and header[-1] and all(_COLUMN_NAME.fullmatch(name) for name in header)
        whole_rows = [row for row in rows[:-1] or rows if row]  # the last may have been cut off
        if is_header and whole_rows and all(len(row) == len(header) for row in whole_rows):
            return True
    return False


def is_undecided(head: list[str]) -> bool:
    """Whether lines so far are only comments, or could be a table's header."""
    lines = [line for line in head if not is_aside(line)]
    return not lines or (len(lines) == 1 and _looks_like_a_table(lines * 2))


def _json_format(lines: list[str]) -> Format:
    """JSONL if rows stand whole on unindented lines, even if a broken one comes first."""
    first = _parsed(lines[0])
    if first is not _NOT_JSON:
        return "json" if isinstance(first, list) and not is_one_prompt(first) else "jsonl"
    spans_lines = lines[0].lstrip().startswith("[") or lines[0].strip() == "{"
    return "jsonl" if not spans_lines and any(is_json_row(line) for line in lines if line[0] != " ") else "json"


def _ambiguous(name: str, why: str) -> InputError:
    return InputError(f"{name} {why}. Make it all JSON, or give --input-format lines to run each line as it is.")


def sniff(head: list[str], extension: str, columns: list[str], name: str) -> Format:
    """From an input's extension and first lines. It refuses one that could be read in two ways."""
    if extension in _TABLE_EXTENSIONS:
        return "csv"
    lines = [line for line in head if not is_aside(line)]
    if not lines:
        return "lines"
    if extension in _JSON_EXTENSIONS or _OPENS_JSON.match(lines[0]):
        return _json_format(lines)
    header = find_header(head[:HEAD_LINES], columns)
    if header and (header.place == 0 or len(header.names) > 1) and len(lines) > 1:
        return "csv"

    values = list(map(_parsed, lines))
    has_rows = any(map(is_json_row, lines))
    if _NOT_JSON not in values and any(isinstance(value, str | list) for value in values):
        if not has_rows and any(line.lstrip().startswith(("#", "//")) for line in head):
            raise _ambiguous(name, "has quoted lines, and lines that may be prompts or comments")
        return "jsonl"
    if has_rows and (lines[0].lstrip().startswith("{") or values[0] is not _NOT_JSON):
        return "jsonl"  # with a broken row
    if _looks_like_a_table([line for line in head if line.strip()]):
        return "csv"
    if has_rows or any(map(_PART_OF_JSON.match, head)):
        raise _ambiguous(name, "starts with plain text but holds JSON too")
    return "lines"

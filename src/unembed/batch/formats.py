"""Detects a batch's format, and parses plain lines and JSON. A row that can't be parsed becomes an error value."""

import json
import logging
import math
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TextIO

from unembed.batch.files import InputFormat, check_utf8, name_of
from unembed.batch.tables import TEXT_COLUMNS, find_header, normalize_name
from unembed.errors import InputError, SettingError
from unembed.settings.call import MAX_TEXT_CHARACTERS

type NumberedRow = tuple[int, Any]  # The number is that of the row's first line, from 1.
log = logging.getLogger(__name__)
_MAX_JSON_CHARACTERS = 256 << 20
# This matches the start of an object or of an array of rows, but not prompts such as "[INST] hi" or "{name} is".
_OPENS_JSON = re.compile(r"""\s*(\{\s*($|["'}]|\w+\s*:)|\[\s*($|["'{\[]|\]\s*$))""")
_BLANKS_AND_COMMENTS = re.compile(r"(?:\s|(?:#|//|```|~~~)[^\n]*)*+")  # Markdown fences count as comments.
_NOT_JSON = object()


def detect_format(path: Path, head: list[str], column: str | None, template_names: list[str]) -> InputFormat:
    """Choose a format by the extension, or else by whether the first line is JSON, a table's header or a prompt.

    `head` holds the first lines. The later ones only settle doubts, since a wrong choice would silently run the wrong
    prompts or skip some as comments.
    """
    extension, name = path.suffix.lower(), name_of(path)
    if extension in (".csv", ".tsv"):
        return "csv" if extension == ".csv" else "tsv"
    lines = [line for line in head if not _BLANKS_AND_COMMENTS.fullmatch(line)]
    first = lines[0] if lines else ""
    if extension in (".json", ".jsonl", ".ndjson") or _OPENS_JSON.match(first):
        return _json_or_jsonl(lines) if lines else "jsonl"
    if isinstance(_try_json(first), str | list) and _NOT_JSON not in map(_try_json, lines):  # `jq .text` prints these.
        if any(line.lstrip().startswith(("#", "//")) for line in head) and not any(map(_is_json_row, lines)):
            raise SettingError(f"{name} has lines that may be prompts or comments. Give `input_format` lines or jsonl.")
        return "jsonl"
    needs_columns = column is not None or any(normalize_name(each) not in TEXT_COLUMNS for each in template_names)
    if lines and (needs_columns or find_header([first], template_names) or re.fullmatch("sep=.", first)):
        return "csv"
    if any(map(_is_json_row, lines)):
        raise SettingError(f"{name} starts with plain text but holds JSON too. Give `input_format` lines or jsonl.")
    if len(lines) > 1 and re.fullmatch(r"\w+([,;\t]\w+)+", first):
        log.warning("Each line of %s is run as a prompt. If it is a table, name the column that has the text.", name)
    return "lines"


def _json_or_jsonl(lines: list[str]) -> InputFormat:
    """Choose JSONL if whole rows stand on unindented lines, even if the first row is broken."""
    first = _try_json(lines[0])
    if first is not _NOT_JSON:
        return "json" if isinstance(first, list) and not _is_one_prompt(first) else "jsonl"
    spans_lines = lines[0].lstrip().startswith("[") or lines[0].strip() == "{"
    return "jsonl" if not spans_lines and any(_is_json_row(line) for line in lines if line[0] != " ") else "json"


def _try_json(line: str) -> object:
    try:
        return json.loads(line)
    except ValueError, RecursionError:
        return _NOT_JSON


def _is_one_prompt(value: list[Any]) -> bool:
    """Return whether an array holds chat messages or token ids, rather than rows."""
    return bool(value) and (type(value[0]) is int or (isinstance(value[0], dict) and "role" in value[0]))


def _is_json_row(line: str) -> bool:
    """Return whether a line is a whole JSON object or conversation, which no one would mean as a prompt's text."""
    value = _try_json(line) if _OPENS_JSON.match(line) else None
    return isinstance(value, dict) or (isinstance(value, list) and _is_one_prompt(value))


def _unique_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    values = dict(pairs)
    if len(values) < len(pairs):
        raise ValueError("an object has a key twice")
    return values


def _finite_float(digits: str) -> float:
    if not math.isfinite(number := float(digits)):
        raise ValueError(f"{digits[:20]} is not a finite number")
    return number


# A row's other keys are copied to the output, where NaN and infinity can't be written.
_DECODER = json.JSONDecoder(parse_constant=_finite_float, parse_float=_finite_float, object_pairs_hook=_unique_keys)


def plain_lines(file: TextIO, reject_json: bool = False) -> Iterator[NumberedRow]:
    """Yield each line that isn't blank."""
    for number, line in enumerate(iter(lambda: file.readline(MAX_TEXT_CHARACTERS + 1), ""), 1):
        try:
            if len(line.removesuffix("\n")) > MAX_TEXT_CHARACTERS:
                while line and not line.endswith("\n"):
                    line = file.readline(MAX_TEXT_CHARACTERS)
                raise InputError(f"The line is over the limit of {MAX_TEXT_CHARACTERS:,} characters.")
            text = check_utf8(line.removesuffix("\n"), "The line")
            if reject_json and _is_json_row(text):
                raise InputError("The line is JSON, but those before it are plain text. Name the input format.")
            if text.strip():
                yield number, text
        except InputError as error:
            yield number, error


def json_lines(file: TextIO) -> Iterator[NumberedRow]:
    for number, row in plain_lines(file):
        if isinstance(row, str):
            if _BLANKS_AND_COMMENTS.fullmatch(row):
                continue
            try:
                row = _DECODER.decode(row.lstrip("\ufeff"))  # Files joined with `cat` may each have had a BOM.
            except (ValueError, RecursionError) as error:
                cause = getattr(error, "msg", error)
                row = InputError(f"The line is not valid JSON ({cause}), but the input format is jsonl.")
        yield number, row


def _values_with_offsets(text: str) -> Iterator[tuple[int, Any]]:
    """Yield each JSON value of the text with its offset, or each item of a value that is an array of rows."""

    def skip(offset: int) -> int:
        between = _BLANKS_AND_COMMENTS.match(text, offset)
        return between.end() if between else offset

    offset = skip(0)
    while offset < len(text):
        value, end = _DECODER.raw_decode(text, offset)
        if isinstance(value, list) and not _is_one_prompt(value):
            for _ in value:  # Decode the items again one by one, to learn where each starts.
                start = skip(offset + 1)
                item, offset = _DECODER.raw_decode(text, start)
                offset = skip(offset)
                yield start, item
        else:
            yield offset, value
        offset = skip(end)


def json_values(file: TextIO, name: str) -> list[NumberedRow]:
    """Parse an array of rows, or rows that span lines. One syntax error rejects the whole input."""
    text = check_utf8(file.read(_MAX_JSON_CHARACTERS + 1), name)
    if len(text) > _MAX_JSON_CHARACTERS:
        raise InputError(f"{name} is over JSON's limit of {_MAX_JSON_CHARACTERS:,} characters. JSONL has no limit.")
    rows = []
    line, counted = 1, 0
    try:
        for offset, value in _values_with_offsets(text):
            line += text.count("\n", counted, offset)
            counted = offset
            rows.append((line, value))
    except (ValueError, RecursionError) as error:
        advice = "If its lines are plain prompts, give `input_format` lines."
        raise SettingError(f"{name} is not valid JSON ({error}). {advice}") from error
    return rows

"""Decides what format an input's rows are in, where --input-format doesn't say."""

import json
import logging
import re
from typing import Any

from unembed.batch.tables import TEXT_COLUMNS, find_header, normalize_name
from unembed.cli.fences import is_aside
from unembed.cli.options import InputFormat
from unembed.errors import InputError

log = logging.getLogger(__name__)
_JSON_EXTENSIONS = (".json", ".jsonl", ".ndjson")
_OPENS_JSON = re.compile(r"""\s*(\{\s*($|["'}]|\w+\s*:)|\[\s*($|["'{\[]|\]\s*$))""")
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


def _json_format(lines: list[str]) -> InputFormat:
    """JSONL if rows stand whole on unindented lines, even if a broken one comes first."""
    first = _parsed(lines[0])
    if first is not _NOT_JSON:
        return "json" if isinstance(first, list) and not is_one_prompt(first) else "jsonl"
    spans_lines = lines[0].lstrip().startswith("[") or lines[0].strip() == "{"
    return "jsonl" if not spans_lines and any(is_json_row(line) for line in lines if line[0] != " ") else "json"


def format_of(extension: str, head: list[str], column: str | None, template_names: list[str], name: str) -> InputFormat:
    """By the extension, or else by how the input starts: as JSON, with a table's header, or with a plain prompt."""
    if extension in (".csv", ".tsv"):
        return "csv" if extension == ".csv" else "tsv"
    lines = [line for line in head if not is_aside(line)]
    if not lines:
        return "jsonl" if extension in _JSON_EXTENSIONS else "lines"
    if extension in _JSON_EXTENSIONS or _OPENS_JSON.match(lines[0]):
        return _json_format(lines)
    if isinstance(_parsed(lines[0]), str | list) and _NOT_JSON not in map(_parsed, lines):
        if any(line.lstrip().startswith(("#", "//")) for line in head) and not any(map(is_json_row, lines)):
            raise InputError(f"{name} has lines that may be prompts or comments. Give --input-format lines or jsonl.")
        return "jsonl"
    needs_columns = column is not None or any(normalize_name(each) not in TEXT_COLUMNS for each in template_names)
    has_header = find_header(lines[:1], template_names) or re.fullmatch("sep=.", lines[0])
    if needs_columns or has_header:
        return "csv"
    if any(map(is_json_row, lines)):
        raise InputError(f"{name} starts with plain text but holds JSON too. Give --input-format lines or jsonl.")
    if len(lines) > 1 and re.fullmatch(r"\w+([,;\t]\w+)+", lines[0]):
        log.warning("Each line of %s is run as a prompt. If it is a table, name its text's --column.", name)
    return "lines"

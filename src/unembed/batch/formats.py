"""From an input's text to its rows, in each format. A row that can't be read is an error in its place."""

import json
import re
from collections.abc import Iterator
from typing import Any, NamedTuple, TextIO

from unembed.cli.batch.formats import is_json_row, is_one_prompt
from unembed.cli.fences import is_aside
from unembed.cli.prompt_input import check_utf8
from unembed.errors import InputError
from unembed.settings.call import MAX_TEXT

MAX_JSON = 256 << 20  # characters in an input that has to be read whole
_BETWEEN_VALUES = re.compile(r"(?:\s|(?:#|//|```|~~~)[^\n]*)*+")


class Parsed(NamedTuple):
    line: int  # where it starts, from 1
    value: Any  # a row for the API, which may be an error


def _refuse_constant(name: str) -> None:
    raise ValueError(f"{name} is not JSON")


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    values = dict(pairs)
    if len(values) < len(pairs):
        raise ValueError("an object has a key twice")
    return values


def _finite(digits: str) -> float:
    if abs(number := float(digits)) == float("inf"):
        raise ValueError(f"{digits[:20]} is too large")
    return number


_DECODER = json.JSONDecoder(parse_constant=_refuse_constant, parse_float=_finite, object_pairs_hook=_without_repeats)


def _lines(file: TextIO) -> Iterator[Parsed]:
    """Those that aren't blank."""
    for number, line in enumerate(iter(lambda: file.readline(MAX_TEXT + 1), ""), 1):
        if len(line.removesuffix("\n")) > MAX_TEXT:
            yield Parsed(number, InputError(f"The line is over the limit of {MAX_TEXT:,} characters."))
            while line and not line.endswith("\n"):
                line = file.readline(MAX_TEXT)
        elif line.strip():
            try:
                yield Parsed(number, check_utf8(line.removesuffix("\n"), "The line"))
            except InputError as error:
                yield Parsed(number, error)


def plain_lines(file: TextIO, was_asked_for: bool) -> Iterator[Parsed]:
    for number, line in _lines(file):
        if isinstance(line, str) and not was_asked_for and is_json_row(line):
            line = InputError("The line is JSON, but those before it are plain text. See --input-format.")
        yield Parsed(number, line)


def json_lines(file: TextIO) -> Iterator[Parsed]:
    for number, line in _lines(file):
        if not isinstance(line, str):
            yield Parsed(number, line)
        elif not is_aside(line):
            try:
                value = _DECODER.decode(line.lstrip("\ufeff"))  # files joined with `cat` may each have had a BOM
            except (ValueError, RecursionError) as error:
                cause = getattr(error, "msg", error)
                value = InputError(f"The line is not valid JSON ({cause}), as the other rows are. See --input-format.")
            yield Parsed(number, value)


def _placed_values(text: str) -> Iterator[tuple[int, Any]]:
    """Each value of the text, or each item of one that is an array of rows, with its offset."""

    def skip(offset: int) -> int:
        between = _BETWEEN_VALUES.match(text, offset)
        return between.end() if between else offset

    offset = skip(0)
    while offset < len(text):
        value, end = _DECODER.raw_decode(text, offset)
        if isinstance(value, list) and not is_one_prompt(value):
            for _ in value:  # read again one by one, to learn where each is
                start = skip(offset + 1)
                item, offset = _DECODER.raw_decode(text, start)
                offset = skip(offset)
                yield start, item
        else:
            yield offset, value
        offset = skip(end)


def json_values(file: TextIO, name: str) -> list[Parsed]:
    """An array of rows, or rows that span lines. One fault leaves the rest in doubt, so it refuses them all."""
    text = file.read(MAX_JSON + 1)
    if len(text) > MAX_JSON:
        raise InputError(f"{name} is over the limit of {MAX_JSON:,} characters for JSON. Use JSONL, which has none.")
    rows = []
    line = 1
    counted = 0
    try:
        for offset, value in _placed_values(check_utf8(text, name)):
            line += text.count("\n", counted, offset)
            counted = offset
            rows.append(Parsed(line, value))
    except InputError:
        raise
    except (ValueError, RecursionError) as error:
        raise InputError(
            f"{name} is not valid JSON ({error}). If its lines are plain prompts, give --input-format lines."
        ) from error
    return rows

"""Writes results as JSON. The output equals `to_dict()`, which is never built."""

import json
from typing import Any, TextIO

from unembed.results.base import Record, one_level

_ENCODER = json.JSONEncoder(allow_nan=False, default=one_level)


def without(result: Record, name: str) -> dict[str, Any]:
    return {key: value for key, value in one_level(result).items() if key != name}


def json_line(value: object) -> str:
    """Encode a value as one line of ASCII, so that no character in it can control a terminal."""
    return _ENCODER.encode(value) + "\n"


def write_json(stream: TextIO, value: object) -> None:
    stream.write(json_line(value))
    stream.flush()


def write_json_lines(stream: TextIO, result: Record, items: str) -> None:
    """Write a line for each element of the field named by `items`, and then one for the rest of the result."""
    stream.writelines(map(json_line, getattr(result, items)))
    write_json(stream, without(result, items))

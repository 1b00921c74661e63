"""Parse a call's arguments in the model's syntax, and translate them to JSON as they arrive.

A constraint keeps generated calls well formed, so nothing here checks them.
"""

import json
import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

from unembed.chat.answer_format import JsonArguments, KeyedArguments
from unembed.chat.scanner import Parsing, Scanner

BARE_WORD = re.compile(r"""[^\s,:\[\]{}()<"']*""")  # This is a number, a constant, or a key without quotes.
_CONSTANTS = {"True": "true", "False": "false", "None": "null"}
_ESCAPES = {"n": "\n", "r": "\r", "t": "\t", "\\": "\\", "'": "'", '"': '"'}
_TYPE_NAMES = {
    type(None): {"null"},
    bool: {"boolean"},
    int: {"integer", "number"},
    float: {"number"},
    str: {"string"},
    list: {"array"},
    dict: {"object"},
}


def to_json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)


def referenced(reference: str, root: Any) -> Any:
    """Return the part of the schema `root` that a `$ref` points to, or a schema that allows anything."""
    for step in reference.split("/")[1:]:
        root = root.get(step.replace("~1", "/").replace("~0", "~"), {}) if isinstance(root, dict) else {}
    return root


def _types(schema: Any, root: Any, followed: tuple[str, ...] = ()) -> set[str]:
    """Return the names of the JSON types that a schema allows."""
    match schema:
        case {"const": value}:
            return _TYPE_NAMES[type(value)]
        case {"enum": list(values)}:
            return {name for value in values for name in _TYPE_NAMES[type(value)]}
        case {"type": str() | list() as names}:
            nullable = ["null"] if schema.get("nullable") else []
            return {*map(str, [names] if isinstance(names, str) else names), *nullable}
        case {"$ref": str(reference)}:
            return set() if reference in followed else _types(referenced(reference, root), root, (*followed, reference))
        case {"anyOf": list(parts)} | {"oneOf": list(parts)} | {"allOf": list(parts)}:
            return {name for part in parts for name in _types(part, root, followed)}
    return {name for names in _TYPE_NAMES.values() for name in names}


def _unquoted_to_json(text: str, types: set[str]) -> str:
    """Translate a value in a syntax that has no quotes, where only the schema tells the string "1" from the number."""
    with suppress(ValueError, RecursionError):
        value = json.loads(_CONSTANTS.get(text, text))
        if not isinstance(value, str) and (_TYPE_NAMES[type(value)] & types or "string" not in types):
            return json.dumps(value, ensure_ascii=False, allow_nan=False)
    return to_json(text)


class ArgumentParser:
    """This class reads the text after a call's name, and passes each piece of its JSON to `emit`."""

    def __init__(self, scanner: Scanner, emit: Callable[[str], None]) -> None:
        self._scanner = scanner
        self._emit = emit

    def parse(self, syntax: JsonArguments | KeyedArguments, schema: Mapping[str, Any]) -> Parsing[None]:
        scanner = self._scanner
        if isinstance(syntax, JsonArguments):
            yield from scanner.skip(syntax.before)
            yield from self._value(own_quote=None)
            return
        if (yield from scanner.skip(syntax.first_key, syntax.empty)) != syntax.first_key:
            self._emit("{}")
            return
        properties = schema["properties"] if isinstance(schema.get("properties"), dict) else {}
        before = "{"
        while True:
            known = yield from scanner.skip(*(key + syntax.key_value for key in properties))
            key = known.removesuffix(syntax.key_value) if known else (yield from scanner.text_before(syntax.key_value))
            self._emit(f"{before}{to_json(key)}: ")
            if syntax.quote:
                yield from self._value(syntax.quote if syntax.has_own_quote else None)
            else:
                text = yield from scanner.text_before(syntax.value_end)
                types = _types(properties.get(key, schema.get("additionalProperties")), schema)
                self._emit(_unquoted_to_json(text, types))
            if (yield from scanner.skip(syntax.next_key, syntax.end)) != syntax.next_key:
                break
            before = ", "
        self._emit("}")

    def _value(self, own_quote: str | None) -> Parsing[None]:
        """Read one value in JSON, in Python, or in a notation that has its own quote and bare keys."""
        scanner = self._scanner
        depth = 0
        while True:
            character = yield from scanner.peek()
            if own_quote and (yield from scanner.skip(own_quote)):
                self._emit(to_json((yield from scanner.text_before(own_quote))))
            elif character == '"':
                yield from self._json_string()
            elif character == "'":
                yield from self._python_string()
            elif word := (yield from scanner.run(BARE_WORD)):
                is_key = (yield from scanner.peek()) == ":"
                self._emit(to_json(word) if is_key else _CONSTANTS.get(word, word))
            else:
                depth += (character in "[{") - (character in "]}")
                self._emit(scanner.take(1))
            if not depth:
                return

    def _json_string(self) -> Parsing[None]:
        scanner = self._scanner
        self._emit(scanner.take(1))
        while True:
            yield from scanner.until(['"', "\\"], self._emit)
            self._emit(character := scanner.take(1))
            if character == '"':
                return
            yield from scanner.peek()
            self._emit(scanner.take(1))

    def _python_string(self) -> Parsing[None]:
        """Read a string in single quotes. Templates escape no apostrophe, so only one before a delimiter ends it."""
        scanner = self._scanner
        scanner.take(1)
        parts: list[str] = []
        while True:
            yield from scanner.until(["'", "\\"], parts.append)
            character = scanner.take(1)
            following = yield from scanner.peek()
            if character == "'" and following in ",:)]}":
                self._emit(to_json("".join(parts)))
                return
            parts.append(_ESCAPES[scanner.take(1)] if character == "\\" and following in _ESCAPES else character)

"""Translate a tool's JSON schema to Lark rules for a syntax that isn't JSON, such as `f(a='x')` or tags.

Any value that the syntax writes as JSON does is left to llguidance. The rules here cover the rest: the arguments
themselves, strings with no quotes or with a marker for a quote, and the lists and objects that hold such strings.
"""

import json
import re
from typing import Any, NamedTuple

from llguidance import regex_to_lark

from unembed.chat.answer_format import KeyedArguments
from unembed.chat.call_parser import BARE_WORD, referenced, to_json
from unembed.decoding.constraints.grammar import grammar_problem, json_rule
from unembed.decoding.constraints.schema_libraries import FORMAT_PATTERNS, Schema
from unembed.errors import InputError

_TYPES = ["string", "number", "boolean", "null", "array", "object"]
_STRING_LIMITS = ("pattern", "format", "minLength", "maxLength")
_ANY_TEXT = "/(?s:.*)/"
_ANY_KEY = "/[A-Za-z_][A-Za-z0-9_-]*/"
_SINGLE_QUOTED = r"""/'([^'\\\x00-\x1f]|\\['"\\nrt])*'/"""


def literal(text: str) -> str:
    """Return the Lark expression that matches a text."""
    return to_json(text) if text else ""


def _merged(first: Schema, second: Any) -> Schema:
    """Combine two schemas of one value. Where both have a keyword other than these, the second's is enforced."""
    if not isinstance(second, dict):
        return first
    merged = first | second
    for key in first.keys() & second.keys() & {"required", "allOf"}:
        merged[key] = first[key] + second[key]
    if "properties" in first and "properties" in second:
        ours, theirs = first["properties"], second["properties"]
        merged["properties"] = (
            ours | theirs | {key: {"allOf": [ours[key], theirs[key]]} for key in ours if key in theirs}
        )
    return merged


class _Punctuation(NamedTuple):
    """These texts are written around the keys and values of an object."""

    first_key: str
    key_value: str
    next_key: str
    end: str
    empty: str


class KeyedGrammar:
    """This class writes the rules for one tool. Their names start with `name`, which is the rule of the whole call."""

    def __init__(self, name: str, syntax: KeyedArguments, schema: Schema) -> None:
        self._name = name
        self._syntax = syntax
        self._root = schema
        self._bodies: dict[str, str] = {}
        self._value_rules: dict[str, str] = {}

    def call(self, tool_name: str) -> str:
        """Return the rules, of which the one called `name` matches the tool's name and its arguments."""
        syntax = self._syntax
        first_key, empty = tool_name + syntax.first_key, tool_name + syntax.empty
        punctuation = _Punctuation(first_key, syntax.key_value, syntax.next_key, syntax.end, empty)
        objects = [self._object(schema, punctuation) for schema in self._alternatives(self._root)]
        self._bodies[self._name] = " | ".join(objects)
        return "\n".join(f"{name}: {body}" for name, body in self._bodies.items())

    def _define(self, body: str, is_terminal: bool = False) -> str:
        name = f"{self._name}_{len(self._bodies)}"
        name = name.upper() if is_terminal else name
        self._bodies[name] = body
        return name

    def _alternatives(self, schema: Any, depth: int = 0) -> list[Schema]:
        """Return schemas with no reference or combination at their top, which together allow what this one does."""
        if depth > 20:
            raise InputError("The JSON schema can't be used: its references or combinations are nested too deep.")
        if not isinstance(schema, dict):
            return [{}] if schema else []
        rest = dict(schema)
        if "$ref" in rest:
            parts = [referenced(rest.pop("$ref"), self._root)]
        elif rest.get("allOf"):
            parts, rest["allOf"] = rest["allOf"][:1], rest["allOf"][1:]
        elif key := next((key for key in ("anyOf", "oneOf") if key in rest), None):
            parts = rest.pop(key)
        else:
            return [schema]
        options = (option for part in parts for option in self._alternatives(part, depth + 1))
        return [each for option in options for each in self._alternatives(_merged(rest, option), depth + 1)]

    def _value(self, schema: Any) -> str:
        """Return the name of the rule for a value. It is named before it is written, since a schema can hold itself."""
        key = json.dumps(schema)
        if key not in self._value_rules:
            name = self._value_rules[key] = self._define("")
            options = [option for each in self._alternatives(schema) for option in self._options(each)]
            if not options:
                raise InputError("The JSON schema can't be used: it requires a value and allows none.")
            self._bodies[name] = " | ".join(options)
        return self._value_rules[key]

    def _options(self, schema: Schema) -> list[str]:
        if "const" in schema or "enum" in schema:
            values = [schema["const"]] if "const" in schema else schema["enum"]
            return [option for value in values for option in self._constant(value)]
        types = schema.get("type", _TYPES)
        return [option for name in ([types] if isinstance(types, str) else types) for option in self._of(name, schema)]

    def _of(self, type_name: str, schema: Schema) -> list[str]:
        syntax = self._syntax
        match type_name:
            case "null":
                return self._constant(None)
            case "boolean":
                return self._constant(True) + self._constant(False)
            case "string" if syntax.has_own_quote or not syntax.quote:
                return [self._unescaped_string(schema)]
            case "string" if not any(key in schema for key in _STRING_LIMITS):
                return [_SINGLE_QUOTED, json_rule({"type": "string"})]
            case "array" if syntax.quote:
                return [self._array(schema)]
            case "object" if syntax.has_own_quote:
                return [self._object(schema, _Punctuation("{", ":", syntax.next_key, "}", "{}"))]
        part = schema | {"type": type_name}
        if '"$ref": "#' in json.dumps(part):  # References are relative to the tool's whole schema.
            rooted = json.dumps(part | {"$defs": {"root": self._root}})
            part = json.loads(rooted.replace('"$ref": "#', '"$ref": "#/$defs/root'))
        return [f"{json_rule(part)} {literal(syntax.value_end)}"]

    def _key(self, key: str) -> str:
        """Return a nested object's key as it is written, which is in quotes if it isn't one word."""
        return key if key and BARE_WORD.fullmatch(key) else self._written(key)

    def _written(self, value: Any) -> str:
        syntax = self._syntax
        if isinstance(value, str) and (syntax.has_own_quote or not syntax.quote):
            return f"{syntax.quote}{value}{syntax.quote}"
        if isinstance(value, list) and syntax.has_own_quote:
            return f"[{syntax.next_key.join(map(self._written, value))}]"
        if isinstance(value, dict) and syntax.has_own_quote:
            return (
                f"{{{syntax.next_key.join(f'{self._key(key)}:{self._written(each)}' for key, each in value.items())}}}"
            )
        return to_json(value)

    def _constant(self, value: Any) -> list[str]:
        """Return the ways to write a value. Templates mix JSON's spellings with Python's, so both are allowed."""
        texts = [self._written(value)]
        is_plain_word = isinstance(value, str) and self._syntax.quote in ("'", '"') and repr(value) == f"'{value}'"
        if value is None or isinstance(value, bool) or is_plain_word:
            texts.append(repr(value))
        return [literal(text + self._syntax.value_end) for text in texts]

    def _unescaped_string(self, schema: Schema) -> str:
        """Return the terminal for a string that runs to the first occurrence of the text that ends it."""
        limits = [f"/(?s:.{{{schema.get('minLength', 0)},{schema.get('maxLength', '')}}})/"]
        for pattern in filter(None, [schema.get("pattern"), FORMAT_PATTERNS.get(schema.get("format", ""))]):
            start, inside, end = re.findall(r"(?s)\A(\^?)(.*?)((?<!\\)\$|)\Z", pattern)[0]
            limit = f"({'' if start else _ANY_TEXT} /({regex_to_lark(inside, 'dw')})/ {'' if end else _ANY_TEXT})"
            if not grammar_problem(f"start: {limit}"):  # An anchor within the pattern can't be kept.
                limits.append(limit)
        end = literal(self._syntax.quote or self._syntax.value_end)
        body = f"(({' & '.join(limits)}) {end}) & ~({_ANY_TEXT} {end} /(?s:.+)/)"
        return self._define(f"{literal(self._syntax.quote)} ({body})", is_terminal=True)

    def _array(self, schema: Schema) -> str:
        comma = literal(self._syntax.next_key)
        if prefix := schema.get("prefixItems"):
            return f'"[" {f" {comma} ".join(map(self._value, prefix))} "]"'
        least, most = schema.get("minItems", 0), schema.get("maxItems")
        if most == 0 or schema.get("items") is False:
            return '"[" "]"'
        item = self._value(schema.get("items", True))
        more = "" if most == 1 else f"({comma} {item}){{{max(least - 1, 0)},{most - 1 if most else ''}}}"
        return f'"[" ({item} {more}){"" if least else "?"} "]"'

    def _object(self, schema: Schema, marks: _Punctuation) -> str:
        """Return the rule for an object, whose properties come in order, and may be left out unless required."""
        required = schema.get("required", [])
        others = schema.get("additionalProperties", "patternProperties" not in schema)
        properties = schema.get("properties", {})
        properties = properties | {key: others or True for key in required if key not in properties}
        # `first` matches the rest of the object if no property has been written yet, and `later` if one has.
        first, later = literal(marks.empty), literal(marks.end)
        if not properties and others is not False:
            pair = f"{_ANY_KEY} {literal(marks.key_value)} {self._value(others)}"
            pairs = f"{literal(marks.first_key)} {pair} ({literal(marks.next_key)} {pair})* {later}"
            return self._define(f"{first} | {pairs}")
        for key in reversed(sorted(properties, key=str.lower) if self._syntax.sorts_keys else list(properties)):
            if key not in required and not self._alternatives(properties[key]):
                continue
            written = (self._key(key) if marks.empty == "{}" else key) + marks.key_value
            rest = f"{self._value(properties[key])} {later}"
            first, later = (
                self._define(f"{literal(before + written)} {rest}" + ("" if key in required else f" | {skipped}"))
                for before, skipped in ((marks.first_key, first), (marks.next_key, later))
            )
        return first

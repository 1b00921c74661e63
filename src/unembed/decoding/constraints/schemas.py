"""Checking a user's JSON schema, and normalising it to the one that constrained decoding enforces."""

import difflib
import json
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any

from unembed.chat.call_parser import referenced
from unembed.decoding.constraints.schema_libraries import Schema, rewrite_for_llguidance
from unembed.errors import InputError, UnembedError

_MAX_DEPTH = 50
MAX_ALTERNATIVES = 20_000  # This bounds the ways to go on from one place, such as optional properties.
# Model APIs wrap schemas and tools in objects with these keys.
_WRAPPERS = ("json_schema", "schema", "function", "parameters", "input_schema", "inputSchema", "response_format")
_SCHEMA_KEYWORDS = ("items", "additionalProperties")  # These keywords hold one schema.
_COMBINERS = ("allOf", "anyOf", "oneOf")
_LIST_KEYWORDS = ("prefixItems", *_COMBINERS)  # These hold a list of schemas.
_MAP_KEYWORDS = ("properties", "patternProperties", "$defs", "definitions")  # These hold schemas by name.
_COUNTS = ("minLength", "maxLength", "minItems", "maxItems", "minProperties", "maxProperties")
_OPENERS = ("additionalProperties", "patternProperties")
_UNENFORCEABLE = (
    *("not", "if", "then", "else", "contains", "minContains", "maxContains", "uniqueItems", "propertyNames"),
    *("dependencies", "dependentRequired", "dependentSchemas", "unevaluatedItems", "unevaluatedProperties"),
)
_ASSERTIONS = (
    *("type", "enum", "const", "required", "pattern", "format", "$ref", "additionalItems", "multipleOf"),
    *("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum"),
    *(*_SCHEMA_KEYWORDS, *_LIST_KEYWORDS, "properties", "patternProperties", *_COUNTS, *_UNENFORCEABLE),
)
_ANNOTATIONS = (
    *("$schema", "$id", "id", "$anchor", "$comment", "$defs", "definitions", "title", "description", "default"),
    *("examples", "example", "deprecated", "readOnly", "writeOnly", "contentMediaType", "contentEncoding"),
    "discriminator",
)
_TYPE_NAMES = (
    *("string", "integer", "number", "boolean", "array", "object"),
    *("str", "int", "float", "bool", "list", "dict"),
)
# Other libraries have these names for keywords. Ignoring one, as JSON Schema does, would silently drop a limit.
_KEYWORD_MISTAKES = dict.fromkeys(("min", "ge"), "minimum") | dict.fromkeys(("max", "le"), "maximum")
_KEYWORD_MISTAKES |= dict.fromkeys(("choices", "options", "values"), "enum") | {
    "regex": "pattern",
    "fields": "properties",
}
_KEYWORD_MISTAKES |= {"gt": "exclusiveMinimum", "lt": "exclusiveMaximum"} | {key.lower(): key for key in _ASSERTIONS}


def _schema_error(place: str, problem: str) -> InputError:
    where = f"at {place}, " if place else ""
    return InputError(f"The JSON schema can't be used: {where}{problem}")


def _unwrapped(schema: Schema) -> Schema:
    """Take a schema out of any wrappers that a model API puts around it."""
    if schema == {"type": "json_object"}:
        return {"type": "object"}
    asserts = any(key in schema for key in _ASSERTIONS if key != "type")
    if not asserts and schema.get("type") in (None, "json_schema", "function"):
        for key in _WRAPPERS:
            if isinstance(schema.get(key), dict):
                return _unwrapped(schema[key])
    return schema


def _check_keywords(schema: Schema, place: str) -> None:
    """Reject keywords that are misspelt or can't be enforced, which would leave the text freer than was meant."""
    unknown = [key for key in schema if key not in (*_ASSERTIONS, *_ANNOTATIONS) and not key.startswith("x-")]
    is_whole_schema = not place and schema
    if (unknown or is_whole_schema) and not any(key in schema for key in _ASSERTIONS):
        example = json.dumps({"type": "object", "properties": {[*unknown, *schema][0]: {"type": "string"}}})
        raise _schema_error(place, f"it has no keyword, so it would allow any JSON. Write it as in {example}.")
    for key in unknown:
        close = difflib.get_close_matches(key, _ASSERTIONS, 1, cutoff=0.85)
        if meant := _KEYWORD_MISTAKES.get(key.lower().replace("_", "").replace("-", ""), close[0] if close else None):
            raise _schema_error(place, f"{key!r} is not a keyword. Did you mean {meant!r}?")
        if schema[key] in _TYPE_NAMES or (isinstance(schema[key], dict) and "type" in schema[key]):
            raise _schema_error(place, f'{key!r} is not a keyword. If it is a field, put it under "properties".')
    for key in _UNENFORCEABLE:
        if key in schema:
            remedy = "Use a list rather than a set" if key == "uniqueItems" else "Leave it out"
            raise _schema_error(
                place, f"{key!r} can't be enforced token by token. {remedy}, and check that afterwards."
            )


def _map_subschemas(schema: Schema, change: Callable[[Any, str, str], Any]) -> Schema:
    """Return a copy with each direct subschema replaced by `change(subschema, keyword, relative path)`."""
    copy = dict(schema)
    for key, value in schema.items():
        if key in _MAP_KEYWORDS and isinstance(value, dict):
            copy[key] = {name: change(inner, key, f"/{key}/{name}") for name, inner in value.items()}
        elif key in (*_LIST_KEYWORDS, "items") and isinstance(value, list):
            copy[key] = [change(inner, key, f"/{key}/{i}") for i, inner in enumerate(value)]
        elif key in _SCHEMA_KEYWORDS:
            copy[key] = change(value, key, f"/{key}")
    return copy


def _normalised(schema: object, place: str, root: Schema) -> Any:
    """Return a checked and rewritten copy of the schema at the JSON pointer `place` within `root`."""
    if isinstance(schema, bool):
        return schema
    if not isinstance(schema, dict):
        raise _schema_error(
            place, f'{json.dumps(schema)[:40]} is not a schema. Write one such as {{"type": "string"}}.'
        )
    if place.count("/") > 2 * _MAX_DEPTH:
        raise _schema_error("", f"it is nested more than {_MAX_DEPTH} deep.")
    if place and schema == {"not": {}}:  # This is how Zod says that nothing is allowed.
        return False
    schema = rewrite_for_llguidance(schema, root)
    if schema.pop("nullable", False) is True:  # This is how OpenAPI allows null.
        normalised = _normalised(schema, place, root)
        definitions = {key: normalised.pop(key) for key in ("$defs", "definitions") if key in normalised}
        return {"anyOf": [normalised, {"type": "null"}]} | definitions
    if not any(key in schema for key in ("type", "enum", "const")) and not place.rpartition("/")[0].endswith("Of"):
        # To the letter, such a schema allows a string too, but nobody means that.
        if "properties" in schema:
            schema["type"] = "object"
        elif "items" in schema:
            schema["type"] = "array"
    for key in _COUNTS:
        if isinstance(schema.get(key), float) and schema[key].is_integer():
            schema[key] = int(schema[key])
    properties, required = schema.get("properties"), schema.get("required")
    required_count = len(required) if isinstance(required, list) else 0
    if isinstance(properties, dict) and len(properties) - required_count > MAX_ALTERNATIVES:
        # llguidance would take minutes to find that out.
        raise _schema_error(place, f"it is too complex. The limit is about {MAX_ALTERNATIVES:,} optional properties.")
    _check_keywords(schema, place)
    return _map_subschemas(schema, lambda inner, keyword, path: _normalised(inner, place + path, root))


def _property_names(parts: list[Schema]) -> list[str] | None:
    """Return the properties that these schemas of one object name, or None if any of them allows other properties."""
    if any(part.get(key, False) is not False for part in parts for key in _OPENERS):
        return None
    lists = (part.get(key) for part in parts for key in ("properties", "required"))
    return list(dict.fromkeys(str(name) for names in lists if isinstance(names, dict | list) for name in names))


class _ObjectCloser:
    """Forbid other properties in each object that lists its own, unless the schema explicitly allows them.

    Several schemas can describe one object, through allOf, anyOf, oneOf and $ref. Each must then allow the
    properties of the others. `followed` are the references that led to a schema, which mustn't be followed again.
    """

    def __init__(self, root: Schema) -> None:
        self._root = root

    def _target(self, schema: Schema, followed: tuple[str, ...]) -> Schema | None:
        reference = schema.get("$ref")
        if not isinstance(reference, str) or not reference.startswith("#") or reference in followed:
            return None
        target = referenced(reference, self._root)
        return target if isinstance(target, dict) else None

    def _parts(self, schema: object, followed: tuple[str, ...], without: str = "") -> Iterator[Schema]:
        """Yield the schema and all that it applies to the same value, except through the keyword `without`."""
        if not isinstance(schema, dict):
            return
        yield schema
        for key in _COMBINERS:
            if key != without and isinstance(schema.get(key), list):
                for part in schema[key]:
                    yield from self._parts(part, followed)
        if without != "$ref" and (target := self._target(schema, followed)):
            yield from self._parts(target, (*followed, schema["$ref"]))

    def closed(self, schema: Any, around: list[Schema], followed: tuple[str, ...]) -> Any:
        """Return a closed copy of the schema. `around` are the schemas outside it that describe the same value."""
        if not isinstance(schema, dict):
            return schema
        target = self._target(schema, followed)
        if target and _property_names([*around, *self._parts(schema, followed, without="$ref")]) != []:
            # The definition is closed to its own properties, so this use of it needs a copy.
            inlined = {k: v for k, v in schema.items() if k != "$ref"} | {"allOf": [target, *schema.get("allOf", [])]}
            return self.closed(inlined, around, (*followed, schema["$ref"]))

        together = [*around, *self._parts(schema, followed)]

        def close_inner(inner: Any, keyword: str, path: str) -> Any:
            if keyword == "allOf":
                return self.closed(inner, together, followed)
            if keyword in _COMBINERS:  # The other alternatives don't apply where this one does.
                return self.closed(inner, [*around, *self._parts(schema, followed, without=keyword)], followed)
            twins = [part.get(keyword) for part in together] if keyword in ("properties", "items") else []
            if keyword == "properties":
                twins = [each.get(path.removeprefix("/properties/")) for each in twins if isinstance(each, dict)]
            others = [part for twin in twins if twin is not inner for part in self._parts(twin, followed)]
            return self.closed(inner, others, followed)

        copy, names = _map_subschemas(schema, close_inner), _property_names(together)
        if isinstance(copy.get("properties"), dict) and names is not None and "additionalProperties" not in copy:
            copy["properties"] |= {name: True for name in names if name not in copy["properties"]}
            copy["additionalProperties"] = False
        return copy


def enforceable(schema: Schema) -> Schema:
    """Return the schema to give llguidance for a user's, or raise an InputError that says what to change."""
    root = _unwrapped(schema)
    normalised: Schema = _normalised(root, "", root)
    closed: Schema = _ObjectCloser(normalised).closed(normalised, [], ())
    return closed


def loosened(schema: Any, root: Schema, can_enforce: Callable[[Schema], bool]) -> Any:
    """Return a copy of a schema within `root` that has only what can be enforced, for tools, which users seldom write.

    `can_enforce` says whether llguidance accepts a schema, which decides on each pattern and format.
    """
    if not isinstance(schema, dict):
        return schema if isinstance(schema, bool) else True
    kept = (*_ASSERTIONS, "$defs", "definitions", "nullable")
    loose = {key: value for key, value in rewrite_for_llguidance(schema, root).items() if key in kept}
    for key in (*_UNENFORCEABLE, "additionalItems"):
        loose.pop(key, None)
    for key in loose.keys() & {"pattern", "format"}:
        if not can_enforce({"type": "string", key: loose[key]}):
            del loose[key]
    if "oneOf" in loose and "anyOf" not in loose:
        loose["anyOf"] = loose.pop("oneOf")
    if isinstance(loose.get("items"), list):  # This is how older drafts write a tuple.
        loose["prefixItems"] = loose.pop("items")
    if not isinstance(loose.get("required", []), list):
        del loose["required"]
    return _map_subschemas(loose, lambda inner, keyword, path: loosened(inner, root, can_enforce))


def reject_repeated_keys(text: str) -> None:
    """Raise an error if a JSON object has a key twice. No grammar prevents that, and a parser would lose a value."""

    def check(pairs: list[tuple[str, Any]]) -> None:
        for key, count in Counter(key for key, _ in pairs).items():
            if count > 1:
                raise UnembedError(
                    f"The model generated the key {key!r} twice. List the object's properties to prevent that."
                )

    json.loads(text, object_pairs_hook=check, parse_int=str)

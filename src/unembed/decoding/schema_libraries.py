"""What schema libraries such as Pydantic and Zod write, rewritten in keywords that llguidance can enforce."""

import re
from typing import Any

type Schema = dict[str, Any]
_ENFORCED_FORMATS = ("date-time", "time", "date", "duration", "email", "hostname", "ipv4", "ipv6", "uuid", "uri")
_ANY_STRING_FORMATS = ("path", "file-path", "directory-path", "password", "binary")
_UUID = "^[0-9a-f]{8}-[0-9a-f]{4}-%s[0-9a-f]{3}-[89ab][0-9a-f]{3}-[0-9a-f]{12}$"
_FORMAT_MEANINGS: dict[str, Schema] = {f"uuid{version}": {"pattern": _UUID % version} for version in range(1, 9)} | {
    "base64": {"pattern": "^([0-9a-zA-Z+/]{4})*([0-9a-zA-Z+/]{2}==|[0-9a-zA-Z+/]{3}=)?$"},
    "base64url": {"pattern": "^([0-9a-zA-Z_-]{4})*([0-9a-zA-Z_-]{2}==|[0-9a-zA-Z_-]{3}=)?$"},
    "ipvanyaddress": {"anyOf": [{"format": "ipv4"}, {"format": "ipv6"}]},
}
# A look-ahead with no group inside it.
_LOOK_AHEAD = re.compile(r"\(\?([=!])((?:\\.|\[(?:\\.|[^\]\\])*\]|[^()\\\[])*)\)")
_ONLY_THESE = re.compile(r"\^?\[((?:\\.|[^\]\\^])(?:\\.|[^\]\\])*)\]\*\$")


def _without_look_aheads(pattern: str, has_format: bool) -> list[str]:
    """Patterns that all have to match. Look-aheads that can't be rewritten stay, to be refused."""
    if has_format:  # the look-aheads of a pattern for e-mail addresses and the like only repeat the format's own rules
        return [_LOOK_AHEAD.sub("", pattern)]
    others = []
    while pattern.startswith("^") and (ahead := _LOOK_AHEAD.match(pattern, 1)):
        if ahead[1] == "=" and "|" not in ahead[2]:
            others.append(f"^{ahead[2].removeprefix('^')}")
        elif ahead[1] == "!" and (only := _ONLY_THESE.fullmatch(ahead[2])):
            others.append(f"[^{only[1]}]")
        else:
            break
        pattern = f"^{pattern[ahead.end() :]}"
    return [pattern, *others]


def _of_string(schema: Schema) -> Schema:
    format, pattern = schema.get("format"), schema.get("pattern")
    if format in _ANY_STRING_FORMATS or (isinstance(pattern, str) and format not in _ENFORCED_FORMATS):
        schema.pop("format", None)  # Zod gives a format of its own together with a pattern that says the same
    elif isinstance(format, str) and format in _FORMAT_MEANINGS:
        del schema["format"]
        schema["allOf"] = [*schema.get("allOf", []), _FORMAT_MEANINGS[format]]
    if isinstance(pattern, str):
        schema["pattern"], *others = _without_look_aheads(pattern, has_format="format" in schema)
        if others:
            schema["allOf"] = [*schema.get("allOf", []), *({"pattern": other} for other in others)]
    return schema


def _of_dictionary(schema: Schema, root: Schema) -> Schema:
    """`propertyNames` becomes the properties that it allows."""
    names = schema.get("propertyNames")
    if isinstance(names, dict) and str(names.get("$ref")).startswith("#/$defs/"):
        names = root.get("$defs", {}).get(names["$ref"].removeprefix("#/$defs/"))
    if not isinstance(names, dict):
        return schema
    rules = {key: value for key, value in names.items() if key not in ("type", "title", "description")}
    others = {key: value for key, value in schema.items() if key != "propertyNames"}
    values = schema.get("additionalProperties", True)
    if not rules:
        return others
    if "properties" in schema or "patternProperties" in schema:
        return schema
    match rules:
        case {"enum": list(keys), **rest} if not rest and all(isinstance(key, str) for key in keys):
            return others | {"properties": dict.fromkeys(keys, values), "additionalProperties": False}
        case {"pattern": str(pattern), **rest} if not rest:
            return others | {"patternProperties": {pattern: values}, "additionalProperties": False}
        case _ if rules.keys() <= {"minLength", "maxLength"}:
            pattern = f"^.{{{rules.get('minLength', 0)},{rules.get('maxLength', '')}}}$"
            return others | {"patternProperties": {pattern: values}, "additionalProperties": False}
    return schema


def in_enforceable_terms(schema: Schema, root: Schema) -> Schema:
    """A copy of one schema, with those inside it left as they are."""
    schema = {key: value for key, value in schema.items() if (key, value) != ("uniqueItems", False)}
    return _of_string(_of_dictionary(schema, root))

"""Rewriting the JSON schemas of Pydantic and Zod in keywords that llguidance can enforce.

llguidance rejects `propertyNames`, look-aheads and formats that it doesn't know. These libraries emit them for
ordinary fields, such as a dictionary, a decimal or an e-mail address, and users don't write those schemas by hand.
"""

import re
from typing import Any

type Schema = dict[str, Any]
# Zod writes each of these together with a pattern that says the same.
_ZOD_FORMATS = "emoji nanoid cuid cuid2 ulid xid ksuid guid cidrv4 cidrv6 e164 mac hex lowercase uppercase regex"
_ZOD_FORMATS += " starts_with ends_with includes base64url"
_ZOD_TIME = r"^(?:[01]\d|2[0-3]):"  # Unlike the format "time", Zod's pattern has no time zone.
_ANY_STRING_FORMATS = ("path", "file-path", "directory-path", "password", "binary")
_UUID = "^[0-9a-f]{8}-[0-9a-f]{4}-%s[0-9a-f]{3}-[89ab][0-9a-f]{3}-[0-9a-f]{12}$"
_FORMAT_MEANINGS: dict[str, Schema] = {f"uuid{version}": {"pattern": _UUID % version} for version in range(1, 9)} | {
    "base64": {"pattern": "^([0-9a-zA-Z+/]{4})*([0-9a-zA-Z+/]{2}==|[0-9a-zA-Z+/]{3}=)?$"},
    "base64url": {"pattern": "^([0-9a-zA-Z_-]{4})*([0-9a-zA-Z_-]{2}==|[0-9a-zA-Z_-]{3}=)?$"},
    "ipvanyaddress": {"anyOf": [{"format": "ipv4"}, {"format": "ipv6"}]},
}
# This matches a look-ahead that has no group inside it.
_LOOK_AHEAD = re.compile(r"\(\?([=!])((?:\\.|\[(?:\\.|[^\]\\])*\]|[^()\\\[])*)\)")
_ONLY_THESE = re.compile(r"\^?\[((?:\\.|[^\]\\^])(?:\\.|[^\]\\])*)\]\*\$")
# Each negative look-ahead at the start of a pattern maps to a plain pattern that says the same.
_NEGATIONS = {r"\.": r"^([^.]|$)", r".*\.\.": r"^([^.]|\.[^.])*\.?$"}
_IMPLIED_BY_DURATION = r"(?!.*W)", r"(?=\d|T\d)", r"(?=\d)"  # Zod's pattern has these; the format implies them.
_DATE = "[1-9][0-9]{3}-((0[1-9]|1[0-2])-(0[1-9]|1[0-9]|2[0-8])|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31)"
_TIME = r"([01][0-9]|2[0-3]):[0-5][0-9]:[0-5][0-9](\.[0-9]+)?(Z|[+-]([01][0-9]|2[0-3]):[0-5][0-9])"
# llguidance knows formats only for JSON's values, so these patterns stand in for them elsewhere.
FORMAT_PATTERNS = {
    "uuid": "^[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}$",
    "date": f"^{_DATE}$",
    "time": f"^{_TIME}$",
    "date-time": f"^{_DATE}T{_TIME}$",
}


def _without_look_aheads(pattern: str) -> list[str]:
    """Split a pattern into several that must all match. A look-ahead that can't be rewritten stays, to be rejected."""
    others = []
    while pattern.startswith("^") and (ahead := _LOOK_AHEAD.match(pattern, 1)):
        sign, inside = ahead.groups()
        if sign == "=" and "|" not in inside:
            others.append(f"^{inside.removeprefix('^')}")
        elif sign == "!" and inside in _NEGATIONS:
            others.append(_NEGATIONS[inside])
        elif sign == "!" and (only := _ONLY_THESE.fullmatch(inside)):
            others.append(f"[^{only[1]}]")
        else:
            break
        pattern = f"^{pattern[ahead.end() :]}"
    return [pattern, *others]


def _rewrite_string(schema: Schema) -> Schema:
    format, pattern, parts = schema.get("format"), schema.get("pattern"), schema.get("allOf", [])
    if not isinstance(format, str | None) or not isinstance(pattern, str | None) or not isinstance(parts, list):
        return schema
    is_zods = pattern and (format in _ZOD_FORMATS.split() or (format == "time" and pattern.startswith(_ZOD_TIME)))
    if is_zods or format in _ANY_STRING_FORMATS:
        del schema["format"]
    elif format in _FORMAT_MEANINGS:
        parts = [*parts, _FORMAT_MEANINGS[schema.pop("format")]]
    if pattern:
        if format == "duration" and all(each in pattern for each in _IMPLIED_BY_DURATION):
            pattern = _LOOK_AHEAD.sub(lambda ahead: "" if ahead[0] in _IMPLIED_BY_DURATION else ahead[0], pattern)
        schema["pattern"], *others = _without_look_aheads(pattern)
        parts = [*parts, *({"pattern": other} for other in others)]
    return schema | {"allOf": parts} if parts else schema


def _rewrite_dictionary(schema: Schema, root: Schema) -> Schema:
    """Replace `propertyNames` with the properties that it allows, where that is possible."""
    names = schema.get("propertyNames")
    match names, root:
        case {"$ref": str(reference)}, {"$defs": dict(definitions)} if reference.startswith("#/$defs/"):
            names = definitions.get(reference.removeprefix("#/$defs/"))
    if not isinstance(names, dict):
        return schema
    limits = {key: value for key, value in names.items() if key not in ("type", "title", "description")}
    others = {key: value for key, value in schema.items() if key != "propertyNames"}
    values = schema.get("additionalProperties", True)
    if not limits:
        return others
    if "properties" in schema or "patternProperties" in schema:
        return schema
    if limits.keys() == {"const"}:
        limits = {"enum": [limits["const"]]}
    if limits.keys() == {"format"} and str(limits["format"]) in FORMAT_PATTERNS:
        limits = {"pattern": FORMAT_PATTERNS[limits["format"]]}
    if limits.keys() <= {"minLength", "maxLength"}:
        limits = {"pattern": f"^.{{{limits.get('minLength', 0)},{limits.get('maxLength', '')}}}$"}
    match limits:
        case {"enum": list(keys), **rest} if not rest and all(isinstance(key, str) for key in keys):
            return others | {"properties": dict.fromkeys(keys, values), "additionalProperties": False}
        case {"pattern": str(pattern), **rest} if not rest:
            return others | {"patternProperties": {pattern: values}, "additionalProperties": False}
    return schema


def rewrite_for_llguidance(schema: Schema, root: Schema) -> Schema:
    """Return a rewritten copy of one schema within `root`, leaving its subschemas as they are."""
    schema = {key: value for key, value in schema.items() if (key, value) != ("uniqueItems", False)}
    return _rewrite_string(_rewrite_dictionary(schema, root))

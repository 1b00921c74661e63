"""Checks tool definitions and `tool_choice`, in the forms of OpenAI's APIs, and converts each to one form."""

import json
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from unembed.errors import SettingError
from unembed.settings.declaring import ValueType

type Tool = dict[str, Any]  # This is {"type": "function", "function": {"name", "description", "parameters"}}.
NAME_CHARACTER = "[A-Za-z0-9_.:/-]"
_SCHEMA_KEYS = ("parameters", "input_schema", "inputSchema")  # These are OpenAI's, Anthropic's and MCP's.
_MODES = ("auto", "none", "required")
_MAX_TOOLS = 512


def _function(given: object) -> Mapping[str, Any]:
    """Return the part of a tool or a choice that has its name. Chat Completions nests it, and Responses doesn't."""
    if not isinstance(given, Mapping):
        raise ValueError
    if given.get("type") not in (None, "function"):
        raise SettingError(f"Only tools of the type 'function' can be used, not {str(given['type'])[:40]!r}.")
    function = given.get("function", given)
    if not isinstance(function, Mapping) or not isinstance(function.get("name"), str):
        raise ValueError
    return function


def _tool(given: object) -> Tool:
    function = _function(given)
    name = function["name"]
    if not re.fullmatch(NAME_CHARACTER + "{1,128}", name):
        raise SettingError(f"A tool's name must be 1 to 128 letters, digits or any of _-.:/, not {name[:60]!r}.")
    description = function.get("description") or ""
    parameters = next(filter(None, map(function.get, _SCHEMA_KEYS)), {"type": "object", "properties": {}})
    if not isinstance(description, str):
        raise SettingError(f"The description of the tool {name!r} must be a string.")
    if not isinstance(parameters, Mapping) or parameters.get("type", "object") != "object":
        raise SettingError(f"The parameters of the tool {name!r} must be a JSON schema of the type 'object'.")
    try:
        parameters = json.loads(json.dumps(parameters, allow_nan=False, ensure_ascii=False).encode())
    except (TypeError, ValueError, RecursionError) as error:
        raise SettingError(f"The parameters of the tool {name!r} must be plain JSON ({error}).") from error
    strict = {"strict": True} if function.get("strict") is True else {}
    return {
        "type": "function",
        "function": {"name": name, "description": description, "parameters": parameters} | strict,
    }


def _tools(value: object) -> tuple[Tool, ...]:
    if not isinstance(value, list | tuple):
        raise ValueError
    if len(value) > _MAX_TOOLS:
        raise SettingError(f"There are {len(value):,} tools, and the limit is {_MAX_TOOLS}.")
    tools = tuple(map(_tool, value))
    for name, count in Counter(tool["function"]["name"] for tool in tools).items():
        if count > 1:
            raise SettingError(f"Two tools have the name {name!r}.")
    return tools


def _tool_choice(value: object) -> str | dict[str, Any]:
    if isinstance(value, str):
        return value if value in _MODES else {"type": "function", "name": value}
    if isinstance(value, Mapping) and value.get("type") == "allowed_tools":
        match value.get("allowed_tools", value):
            case {"tools": [_, *_] as tools, **rest} if (mode := rest.get("mode", "auto")) in ("auto", "required"):
                names = [{"type": "function", "name": _function(tool)["name"]} for tool in tools]
                return {"type": "allowed_tools", "mode": mode, "tools": names}
        raise ValueError
    return {"type": "function", "name": _function(value)["name"]}


TOOLS = ValueType("a list of tool definitions, each an object with a name", _tools, str, "FILE")
TOOL_CHOICE = ValueType(
    "auto, none, required, a tool's name, or an object as in OpenAI's API", _tool_choice, str, "NAME"
)


class CallRules(NamedTuple):
    """These are the calls that an answer may make."""

    functions: list[dict[str, Any]]  # These may be called. Each has a `name` and `parameters`.
    is_required: bool
    allows_several: bool


def call_rules(tools: Sequence[Tool], choice: str | Mapping[str, Any], parallel: bool) -> CallRules:
    """Apply a checked `tool_choice` to checked tools."""
    functions = {tool["function"]["name"]: tool["function"] for tool in tools}
    if isinstance(choice, str):
        if choice == "required" and not functions:
            raise SettingError("`tool_choice` requires a call, but there are no `tools`.")
        return CallRules([] if choice == "none" else list(functions.values()), choice == "required", parallel)
    names = dict.fromkeys(each["name"] for each in choice.get("tools", [choice]))
    if unknown := [name for name in names if name not in functions]:
        raise SettingError(f"`tool_choice` names {unknown[0][:60]!r}, which isn't one of the `tools`.")
    return CallRules([functions[name] for name in names], choice.get("mode") != "auto", parallel and "tools" in choice)

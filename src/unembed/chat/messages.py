"""Validate chat messages, and reduce them to JSON data."""

import json
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from numbers import Integral, Real
from typing import Any

from unembed.errors import InputError

type Message = dict[str, Any]
_MAX_DEPTH = 50


def to_json_data(value: Any, change_text: Callable[[str], str] = str.__str__, depth: int = 0) -> Any:
    """Copy a value using only JSON's types, and pass each string through `change_text`.

    Any other object becomes its type's name, so that a template can't call its methods.
    """
    if depth > _MAX_DEPTH:
        raise InputError(f"A message or template variable is nested more than {_MAX_DEPTH} deep.")
    if value is None or isinstance(value, bool):
        return value
    if isinstance(value, str):
        return change_text(value)
    if isinstance(value, Real):
        return int(value) if isinstance(value, Integral) else float(value)
    if isinstance(value, Mapping):
        return {change_text(str(key)): to_json_data(part, change_text, depth + 1) for key, part in value.items()}
    if isinstance(value, list | tuple):
        return [to_json_data(part, change_text, depth + 1) for part in value]
    return f"<{type(value).__name__}>"


def _parse_call(call: object, index: int) -> dict[str, Any]:
    """Return an earlier tool call with its arguments as an object, which is how templates want them."""
    function = call.get("function", call) if isinstance(call, dict) else None
    if not (isinstance(call, dict) and isinstance(function, dict) and isinstance(function.get("name"), str)):
        raise InputError("Each tool call must have a `function` with a `name`.")
    arguments = function.get("arguments") or {}
    with suppress(ValueError, RecursionError):
        arguments = json.loads(arguments) if isinstance(arguments, str) else arguments
    if not isinstance(arguments, dict):
        raise InputError(f"The arguments of an earlier call of {function['name'][:60]!r} must be a JSON object.")
    function = {"name": function["name"], "arguments": to_json_data(arguments)}
    return {"id": str(call.get("id") or f"{index:09}"), "type": "function", "function": function}


def _parse_answer(message: Message) -> Message:
    """Give an assistant's message its reasoning and its calls in one form each, if it has any."""
    reasoning, other_spelling = message.pop("reasoning_content", ""), message.pop("reasoning", "")
    calls = message.pop("tool_calls", [])
    if not isinstance(reasoning or other_spelling, str) or not isinstance(calls, list):
        raise InputError("A message's `reasoning_content` must be a string, and its `tool_calls` a list.")
    parts = {
        "reasoning_content": reasoning or other_spelling,
        "tool_calls": [_parse_call(call, index) for index, call in enumerate(calls)],
    }
    return message | {key: value for key, value in parts.items() if value}


def _parse_message(message: object) -> Message:
    if isinstance(message, Mapping) and str(message.get("role")) == "assistant" and message.get("content") is None:
        message = {**message, "content": ""}  # OpenAI's clients store an empty answer as null.
    if not isinstance(message, Mapping) or not all(isinstance(message.get(key), str) for key in ("role", "content")):
        raise InputError("Each message must have a `role` and a `content`, both strings.")
    parsed = {key: value for key, value in to_json_data(message).items() if value is not None}
    if parsed["role"] == "assistant":
        return _parse_answer(parsed)
    parsed.pop("tool_calls", None)
    return parsed


def conversation(prompt: str | Sequence[object], system: str | None) -> list[Message]:
    """Return validated messages. A string is one user message, and `system` goes first unless there is one."""
    messages = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else list(map(_parse_message, prompt))
    if system is not None and messages[0]["role"] != "system":
        messages.insert(0, {"role": "system", "content": system})
    return messages


def is_continued(messages: list[Message]) -> bool:
    """Return whether the last message is an assistant's unfinished answer, which generation continues."""
    return messages[-1]["role"] == "assistant" and bool(messages[-1]["content"])


def character_count(messages: Sequence[Message]) -> int:
    """Return about how much text messages hold, including their reasoning and their calls."""
    return sum(
        len(str(each.get(key) or "")) for each in messages for key in ("content", "reasoning_content", "tool_calls")
    )


def transcript(messages: Sequence[Message]) -> str:
    """Return messages as plain text, with each tool call as its name and its arguments."""

    def said(message: Message) -> str:
        calls = [_parse_call(call, 0)["function"] for call in message.get("tool_calls") or ()]
        written = [f"{call['name']}({json.dumps(call['arguments'], ensure_ascii=False)})" for call in calls]
        return "\n".join(filter(None, [message.get("content"), *written]))

    return "\n\n".join(f"{message['role']}: {said(message)}" for message in messages)

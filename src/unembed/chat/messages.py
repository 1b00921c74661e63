"""Validate chat messages, and reduce them to JSON data."""

from collections.abc import Callable, Mapping, Sequence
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


def _parse_message(message: object) -> Message:
    if isinstance(message, Mapping) and str(message.get("role")) == "assistant" and message.get("content") is None:
        message = {**message, "content": ""}  # OpenAI's clients store an empty answer as null.
    if not isinstance(message, Mapping) or not all(isinstance(message.get(key), str) for key in ("role", "content")):
        raise InputError("Each message must have a `role` and a `content`, both strings.")
    return {key: value for key, value in to_json_data(message).items() if value is not None}


def conversation(prompt: str | Sequence[object], system: str | None) -> list[Message]:
    """Return validated messages. A string is one user message, and `system` goes first unless there is one."""
    messages = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else list(map(_parse_message, prompt))
    if system is not None and messages[0]["role"] != "system":
        messages.insert(0, {"role": "system", "content": system})
    return messages


def is_continued(messages: list[Message]) -> bool:
    """Return whether the last message is an assistant's unfinished answer, which generation continues."""
    return messages[-1]["role"] == "assistant" and bool(messages[-1]["content"])


def transcript(messages: Sequence[Message]) -> str:
    return "\n\n".join(f"{message['role']}: {message['content']}" for message in messages)

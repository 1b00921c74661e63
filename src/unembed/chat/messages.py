"""Conversations as callers give them, checked and turned into plain data."""

from collections.abc import Callable, Mapping, Sequence
from numbers import Integral, Real
from typing import Any

from unembed.errors import InputError

type Message = dict[str, Any]
_MAX_DEPTH = 50


def plain(value: Any, change_text: Callable[[str], str] = str.__str__, depth: int = 0) -> Any:
    """A copy made only of JSON's types. Any other object becomes its type's name, so no template can call on it."""
    if depth > _MAX_DEPTH:
        raise InputError(f"A message or template variable is nested more than {_MAX_DEPTH} deep.")
    if value is None or isinstance(value, bool):
        return value
    if isinstance(value, str):
        return change_text(value)
    if isinstance(value, Real):
        return int(value) if isinstance(value, Integral) else float(value)
    if isinstance(value, Mapping):
        return {change_text(str(key)): plain(part, change_text, depth + 1) for key, part in value.items()}
    if isinstance(value, list | tuple):
        return [plain(part, change_text, depth + 1) for part in value]
    return f"<{type(value).__name__}>"


def _checked(message: object) -> Message:
    if isinstance(message, Mapping) and str(message.get("role")) == "assistant" and message.get("content") is None:
        message = {**message, "content": ""}  # as OpenAI's clients keep an answer that had no text
    if not isinstance(message, Mapping) or not all(isinstance(message.get(key), str) for key in ("role", "content")):
        raise InputError("Each message must have a `role` and a `content`, both strings.")
    return {key: value for key, value in plain(message).items() if value is not None}


def conversation(prompt: str | Sequence[object], system: str | None) -> list[Message]:
    """A text is a user's message. The system message goes first, unless there is one already."""
    messages = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else list(map(_checked, prompt))
    if system is not None and messages[0]["role"] != "system":
        messages.insert(0, {"role": "system", "content": system})
    return messages


def is_continued(messages: list[Message]) -> bool:
    """Whether the assistant has begun its answer."""
    return messages[-1]["role"] == "assistant" and bool(messages[-1]["content"])


def transcript(messages: Sequence[Message]) -> str:
    return "\n\n".join(f"{message['role']}: {message['content']}" for message in messages)

"""Validates a request of /v1/responses, and translates its items into chat messages."""

from functools import cache
from itertools import groupby, takewhile
from typing import Any, NamedTuple

from unembed.server.choices import Json
from unembed.server.errors import ApiError
from unembed.server.parameters import (
    MAX_LOGPROBS,
    Parameters,
    format_settings,
    joined_parts,
    parse_settings,
    pop_count,
    pop_flag,
    pop_object,
    thinking_budget,
    without_nulls,
)
from unembed.server.responses.store import ResponseStore

# A response repeats these parameters of its request, which have these values if they weren't given.
_REPEATED: Json = {
    **dict.fromkeys(("instructions", "max_output_tokens", "previous_response_id", "reasoning")),
    "metadata": {},
    "parallel_tool_calls": True,
    "store": True,
    "text": {"format": {"type": "text"}},
    "tool_choice": "auto",
    "tools": [],
}
_ROLES = {"system": "system", "developer": "system", "user": "user", "assistant": "assistant"}


class ResponseRequest(NamedTuple):
    parameters: Parameters
    input: list[Json]  # the conversation's items, including those of earlier responses
    repeated: Json


def item_id(prefix: str, response_id: str, index: int) -> str:
    """Name an output item after its response, so that a reference to it says where it is stored."""
    return f"{prefix}_{response_id.removeprefix('resp_')}_{index}"


def _pop_text(body: Json, name: str) -> str | None:
    value = body.pop(name, None)
    if not isinstance(value, str | None):
        raise ApiError(f"`{name}` must be a string.", name)
    return value


def _input_items(given: object, store: ResponseStore) -> list[Json]:
    """Return the items of `input`, with each reference to an earlier response's item replaced by that item."""
    if isinstance(given, str):
        return [{"role": "user", "content": given}]
    if not isinstance(given, list) or not all(isinstance(item, dict) for item in given):
        raise ApiError("`input` must be a string or a list of objects.", "input")

    @cache
    def unused_items(response_id: str) -> dict[str, Json]:
        output = store.get(response_id).response["output"] if response_id in store else []
        return {item["id"]: item for item in output}

    def resolved(item: Json) -> Json:
        if item.get("type") != "item_reference" and without_nulls(item).keys() != {"id"}:
            return item
        name = str(item.get("id"))
        # An item can be used only once, or a small request could stand for any amount of text.
        if found := unused_items(f"resp_{name.partition('_')[2].partition('_')[0]}").pop(name, None):
            return found
        raise ApiError(f"The item {name[:60]!r} isn't stored, or is referred to twice.", "input")

    return list(map(resolved, given))


def _text(content: object) -> str:
    if not isinstance(text := joined_parts(content, "input"), str):
        raise ApiError("A message's `content` and a function's `output` must be a string or a list of parts.", "input")
    return text


def _message(item: Json) -> Json:
    """Return an item as a chat message, which may be only a part of an assistant's turn."""
    match {"type": "message"} | without_nulls(item):
        case {"type": "message", "role": str(role), "content": content} if role in _ROLES:
            return {"role": _ROLES[role], "content": _text(content)}
        case {"type": "reasoning"}:
            parts = item.get("content") or item.get("summary") or []
            return {"role": "assistant", "reasoning_content": _text(parts)}
        case {"type": "function_call", "call_id": str(call_id), "name": str(name), "arguments": str(arguments)}:
            call = {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}
            return {"role": "assistant", "tool_call": call}
        case {"type": "function_call_output", "call_id": str(call_id), "output": output}:
            return {"role": "tool", "tool_call_id": call_id, "content": _text(output)}
        case {"type": "message"}:
            problem = f"A message needs a `content`, and a `role` that is one of {', '.join(_ROLES)}."
        case {"type": "function_call"}:
            problem = "A function_call needs `call_id`, `name` and `arguments`, each a string."
        case {"type": "function_call_output"}:
            problem = "A function_call_output needs a `call_id` and an `output`."
        case _:
            problem = f"Input items of the type {str(item['type'])[:60]!r} are not implemented."
    raise ApiError(problem, "input")


def _assistant_turn(parts: list[Json]) -> Json:
    """Merge the reasoning, text and calls that an assistant wrote in a row."""

    def given(key: str) -> list[Any]:
        return [part[key] for part in parts if part.get(key)]

    optional = {"reasoning_content": "\n".join(given("reasoning_content")), "tool_calls": given("tool_call")}
    message = {"role": "assistant", "content": "\n".join(given("content"))}
    return message | {key: value for key, value in optional.items() if value}


def _messages(instructions: str | None, items: list[Json]) -> list[Json]:
    messages = [{"role": "system", "content": instructions}] if instructions else []
    for role, group in groupby(map(_message, items), key=lambda message: message["role"]):
        in_a_row = list(group)
        messages += [_assistant_turn(in_a_row)] if role == "assistant" else in_a_row
    if not messages:
        raise ApiError("`input` is missing or empty.", "input")
    # Clients send both instructions and a developer's message, but many templates take only one system message.
    system = [message["content"] for message in takewhile(lambda message: message["role"] == "system", messages)]
    return [{"role": "system", "content": "\n\n".join(system)}, *messages[len(system) :]] if system else messages


def parse_request(request: Json, store: ResponseStore) -> ResponseRequest:
    body = without_nulls(request)
    repeated = {name: body.get(name, default) for name, default in _REPEATED.items()}
    items = _input_items(body.pop("input", []), store)
    if previous_id := _pop_text(body, "previous_response_id"):
        previous = store.get(previous_id, "previous_response_id")
        items = previous.input + previous.response["output"] + items
    messages = _messages(_pop_text(body, "instructions"), items)

    stream = pop_flag(body, "stream")
    pop_flag(body, "store")
    pop_object(body, "stream_options")
    include = body.pop("include", [])
    if not isinstance(include, list):
        raise ApiError("`include` must be a list.", "include")
    logprobs = pop_count(body, "top_logprobs", 0, MAX_LOGPROBS) or None
    if "message.output_text.logprobs" in include:
        logprobs = logprobs or 0

    if "format" in (text := pop_object(body, "text")):
        body |= format_settings(text["format"], "text.format")
    if "effort" in (reasoning := pop_object(body, "reasoning")):
        body.setdefault("think_tokens", thinking_budget(reasoning["effort"], "reasoning.effort"))
    return ResponseRequest(Parameters(True, [messages], parse_settings(body), stream, logprobs), items, repeated)

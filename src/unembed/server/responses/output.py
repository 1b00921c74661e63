"""Builds a response's output items from its tokens, with the events that a stream sends as they grow."""

import json
import os
import time
from itertools import count
from typing import Any

from unembed.loaded_model import GenerationRequest
from unembed.results.generation import Generation
from unembed.results.tool_calls import ToolCallDelta
from unembed.server.choices import ContentTokens, Json, logprob_entries
from unembed.server.engine_thread import TokenOutput
from unembed.server.errors import ApiError
from unembed.server.responses.request import ResponseRequest, item_id
from unembed.server.responses.store import ResponseStore, StoredResponse

type Event = tuple[str, Json]  # its type without the leading "response.", and its fields


class _Item:
    """An output item that is being written. `fields` are those that it has from the start."""

    def __init__(self, prefix: str, response_id: str, index: int, **fields: Any) -> None:
        self.fields = {"id": item_id(prefix, response_id, index)} | fields
        self.place: Json = {"item_id": self.fields["id"], "output_index": index}
        self.pieces: list[str] = []
        self.logprobs: list[Json] = []

    def event(self, stage: str, status: str, **contents: Any) -> Event:
        item = self.fields | contents | {"status": status}
        return f"output_item.{stage}", {"output_index": self.place["output_index"], "item": item}

    def opening(self) -> list[Event]:
        raise NotImplementedError

    def add(self, text: str, logprobs: list[Json]) -> Event:
        raise NotImplementedError

    def closing(self, status: str) -> list[Event]:
        """Return the events that end the item, of which the last holds all of it."""
        raise NotImplementedError


class _TextItem(_Item):
    """A message or the reasoning. Either has one part, which is output_text or reasoning_text."""

    def _part(self, text: str, logprobs: list[Json]) -> Json:
        if self.fields["type"] == "reasoning":
            return {"type": "reasoning_text", "text": text}
        return {"type": "output_text", "text": text, "annotations": [], "logprobs": logprobs}

    def _part_event(self, name: str, **fields: Any) -> Event:
        return name, self.place | {"content_index": 0} | fields

    def _text_event(self, stage: str, logprobs: list[Json], **fields: Any) -> Event:
        if self.fields["type"] == "reasoning":
            return self._part_event(f"reasoning_text.{stage}", **fields)
        return self._part_event(f"output_text.{stage}", logprobs=logprobs, **fields)

    def opening(self) -> list[Event]:
        empty = self._part("", [])
        return [self.event("added", "in_progress", content=[]), self._part_event("content_part.added", part=empty)]

    def add(self, text: str, logprobs: list[Json]) -> Event:
        self.pieces.append(text)
        self.logprobs += logprobs
        return self._text_event("delta", logprobs, delta=text)

    def closing(self, status: str) -> list[Event]:
        part = self._part("".join(self.pieces), self.logprobs)
        return [
            self._text_event("done", self.logprobs, text=part["text"]),
            self._part_event("content_part.done", part=part),
            self.event("done", status, content=[part]),
        ]


class _CallItem(_Item):
    def opening(self) -> list[Event]:
        return [self.event("added", "in_progress", arguments="")]

    def add(self, text: str, logprobs: list[Json]) -> Event:
        self.pieces.append(text)
        return "function_call_arguments.delta", self.place | {"delta": text}

    def closing(self, status: str) -> list[Event]:
        arguments = "".join(self.pieces)
        done = self.place | {"name": self.fields["name"], "arguments": arguments}
        return [("function_call_arguments.done", done), self.event("done", status, arguments=arguments)]


class ResponseBuilder:
    """The reply to a request of /v1/responses. A whole response is built from the same events as a stream."""

    def __init__(self, asked: ResponseRequest, store: ResponseStore, requests: list[GenerationRequest]) -> None:
        [request] = requests
        self.works = [request.generate(streaming=True)]
        self._asked = asked
        self._store = store
        self._answer_tokens = ContentTokens(request.processor.strips_space)
        self._item: _Item | None = None
        self._output: list[Json] = []
        self._sequence_numbers = count()
        settings = request.processor.settings
        self._id = f"resp_{os.urandom(16).hex()}"
        self._response: Json = {
            "id": self._id,
            "object": "response",
            "created_at": int(time.time()),
            "model": request.model.name,
            "status": "in_progress",
            "output": [],
            **dict.fromkeys(("completed_at", "error", "incomplete_details", "usage")),
            "temperature": settings.temperature,
            "top_p": settings.top_p,
            **asked.repeated,
        }
        self._unsent: list[Event] = []
        self._send([(name, {"response": self._response}) for name in ("created", "in_progress")])

    @property
    def is_finished(self) -> bool:
        return bool(self._response["status"] != "in_progress")

    def _send(self, events: list[Event]) -> None:
        if self._asked.parameters.stream:
            self._unsent += events

    def _close_item(self, status: str = "completed") -> None:
        if self._item:
            self._send(events := self._item.closing(status))
            self._output.append(events[-1][1]["item"])
            self._item = None

    def _open_item(self, item_class: type[_Item], prefix: str, **fields: Any) -> _Item:
        """Return the open item if it has these fields, or else close it and open one that has."""
        if self._item is None or any(self._item.fields.get(name) != value for name, value in fields.items()):
            self._close_item()
            self._item = item_class(prefix, self._id, len(self._output), **fields)
            self._send(self._item.opening())
        return self._item

    def _message(self) -> _Item:
        return self._open_item(_TextItem, "msg", type="message", role="assistant")

    def _add_to_call(self, delta: ToolCallDelta) -> None:
        if delta.id is not None:
            self._open_item(_CallItem, "fc", type="function_call", call_id=delta.id, name=delta.name)
        if delta.arguments:
            assert isinstance(self._item, _CallItem)
            self._send([self._item.add(delta.arguments, [])])

    def _add(self, output: TokenOutput) -> None:
        if output.reasoning:
            self._send([self._open_item(_TextItem, "rs", type="reasoning", summary=[]).add(output.reasoning, [])])
        wants_logprobs = self._asked.parameters.logprobs is not None
        tokens = self._answer_tokens.push([output.token], output.text) if wants_logprobs else []
        if output.text:
            self._send([self._message().add(output.text, logprob_entries(tokens))])
        for delta in output.tool_calls:
            self._add_to_call(delta)

    def _end(self, status: str, **fields: Any) -> None:
        self._response = self._response | {"status": status, "output": self._output} | fields
        self._send([(status, {"response": self._response})])

    def _finish(self, result: Generation) -> None:
        is_cut = result.finish_reason in ("length", "context")
        if not (is_cut or result.text or result.tool_calls):
            self._message()  # Clients expect an answer, even if it is empty.
        whole_calls = [call.id for call in result.tool_calls or ()]
        call_id = self._item.fields.get("call_id") if self._item else None
        self._close_item("incomplete" if is_cut and call_id not in whole_calls else "completed")
        if call_id and call_id not in whole_calls:
            self._output.pop()  # A client would try to run it, though its arguments stop short.
        usage = {
            "input_tokens": result.usage.prompt_tokens,
            "input_tokens_details": {"cached_tokens": 0, "cache_write_tokens": 0},  # These aren't counted.
            "output_tokens": result.usage.completion_tokens,
            "output_tokens_details": {"reasoning_tokens": result.usage.reasoning_tokens or 0},
            "total_tokens": result.usage.total_tokens,
        }
        if is_cut:
            self._end("incomplete", usage=usage, incomplete_details={"reason": "max_output_tokens"})
        else:
            self._end("completed", usage=usage, completed_at=int(time.time()))
        if self._response["store"]:
            self._store.put(StoredResponse(self._asked.input, self._response))

    def take(self, index: int, item: object) -> None:
        if isinstance(item, Exception):
            raise item
        if isinstance(item, TokenOutput):
            self._add(item)
        else:
            assert isinstance(item, Generation)
            self._finish(item)

    def whole(self) -> Json:
        return self._response

    def events(self, outputs: list[tuple[int, Any]]) -> str:
        for index, item in outputs:
            self.take(index, item)
        unsent, self._unsent = self._unsent, []
        events = (
            {"type": f"response.{name}", "sequence_number": next(self._sequence_numbers)} | fields
            for name, fields in unsent
        )
        return "".join(f"event: {event['type']}\ndata: {json.dumps(event)}\n\n" for event in events)

    def error_events(self, error: ApiError) -> str:
        code = "server_error" if error.status >= 500 else "invalid_prompt"
        self._end("failed", error={"code": code, "message": error.body["error"]["message"]})
        return self.events([])

"""Runs a request's work for as long as its client is there, and sends the reply."""

import asyncio
from collections.abc import Callable
from typing import Any, Protocol

from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from unembed.engine.requests import Work
from unembed.results.generation import Generation
from unembed.server.engine_thread import EngineThread, RequestHandle
from unembed.server.errors import ApiError, api_error_for, json_response

_KEEP_ALIVE_SECONDS = 1
_STREAM_HEADERS = [(b"content-type", b"text/event-stream; charset=utf-8"), (b"cache-control", b"no-cache")]


async def client_gone(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass


class Reply(Protocol):
    """Turns the outputs of a request's jobs into a stream or a whole body, in one route's format."""

    works: list[Work[Generation]]

    @property
    def is_finished(self) -> bool: ...

    def take(self, index: int, item: object) -> object:
        """Record an output of job `index`, or raise it if it is an error."""

    def whole(self) -> dict[str, Any]:
        """Return the body, once every output has been taken."""

    def events(self, outputs: list[tuple[int, Any]]) -> str:
        """Take these outputs, and return the server-sent events for them."""

    def error_events(self, error: ApiError) -> str:
        """Return the server-sent events that end a stream that has failed."""


class ReplySender(Response):
    def __init__(self, reply: Reply, stream: bool, engine_thread: EngineThread, on_end: Callable[[], None]) -> None:
        """`on_end` is called when the jobs have left the engine, which may be long before the client has read all."""
        self._reply = reply
        self._stream = stream
        self._engine_thread = engine_thread
        self._on_end = on_end

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        with self._engine_thread.running(self._reply.works, self._on_end) as handle:
            answering = (
                self._send_stream(handle, send) if self._stream else self._send_whole(handle, scope, receive, send)
            )
            tasks = [asyncio.create_task(answering), asyncio.create_task(client_gone(receive))]
            try:
                await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
            finally:
                for task in tasks:
                    task.cancel()

    async def _send_whole(self, handle: RequestHandle, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            while not self._reply.is_finished:
                for index, item in await handle.outputs.get():
                    self._reply.take(index, item)
            response = await asyncio.to_thread(lambda: json_response(self._reply.whole()))
        except Exception as error:
            response = api_error_for(error).response()
        await response(scope, receive, send)

    async def _next_events(self, handle: RequestHandle) -> tuple[str, bool]:
        """Return the next part of the stream, and whether more will follow."""
        try:
            async with asyncio.timeout(_KEEP_ALIVE_SECONDS):
                outputs = await handle.outputs.get()
        except TimeoutError:
            return ": keep-alive\n\n", True  # a comment, so that a proxy doesn't give up during a long prompt
        while not handle.outputs.empty():
            outputs += handle.outputs.get_nowait()
        try:
            return self._reply.events(outputs), not self._reply.is_finished
        except Exception as error:
            return self._reply.error_events(api_error_for(error)), False

    async def _send_stream(self, handle: RequestHandle, send: Send) -> None:
        await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
        more = True
        while more:
            text, more = await self._next_events(handle)
            if text:
                await send({"type": "http.response.body", "body": text.encode(), "more_body": more})

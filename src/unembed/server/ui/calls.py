"""Runs one of the page's calls on a thread, and streams what it reports until it ends or the page hangs up.

The reply has a JSON object on each line: any number of {"progress": [done, total]} and {"event": ...}, and then
either {"result": ...} or {"error": {"message": ...}}.
"""

import asyncio
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from unembed.api.model import Model
from unembed.errors import InputError
from unembed.results.page_records import page_json
from unembed.server.errors import api_error_for
from unembed.server.responding import client_gone

_THREADS = ThreadPoolExecutor(16, "unembed-ui")  # Further calls wait their turn.
_CANCEL_AGAIN_SECONDS = 0.05
_HEADERS = [(b"content-type", b"application/x-ndjson"), (b"cache-control", b"no-store")]
_KIND_NAMES = {str: "a string", int: "a whole number", bool: "true or false", list: "a list", dict: "an object"}


class ServedModel(NamedTuple):
    """A model, and the name that it was given on the command line."""

    model: Model
    name: str


class _Cancelled(Exception):
    """The page has stopped waiting for the call."""


class Call:
    """One request from the page. `models` has one model or two, and `defaults` has any preset's settings."""

    def __init__(self, body: dict[str, Any], models: Sequence[ServedModel], defaults: dict[str, Any]) -> None:
        self.body = body
        self.models = models
        self.defaults = defaults
        self.lines: asyncio.Queue[str | None] = asyncio.Queue()  # None follows the last line.
        self._loop = asyncio.get_running_loop()
        self._is_cancelled = False
        self._thread: int | None = None  # This is set only while the handler runs, since threads are reused.
        self._thread_lock = threading.Lock()

    def get[T](self, name: str, kind: type[T], default: T | None = None) -> T:
        """Return a field of the body, which must be of this JSON type. Without a `default`, it is required."""
        value = default if self.body.get(name) is None else self.body[name]
        if type(value) is not kind:
            raise InputError(f"`{name}` must be {_KIND_NAMES[kind]}.")
        return value

    @property
    def served(self) -> ServedModel:
        """The model whose index is the body's `model`, or else the first."""
        index = self.get("model", int, 0)
        if not 0 <= index < len(self.models):
            raise InputError(f"This server has no model {index}.")
        return self.models[index]

    @property
    def model(self) -> Model:
        return self.served.model

    def progress(self, done: int, total: int) -> None:
        """Report progress. Like `emit`, this raises once the call is cancelled, which ends the model's work."""
        self._send({"progress": [done, total]})

    def emit(self, event: object) -> None:
        """Send a part of the answer at once. It may hold results' records, bytes and arrays."""
        self._send({"event": event})

    def _send(self, message: dict[str, Any]) -> None:
        if self._is_cancelled:
            raise _Cancelled
        self._put(page_json(message) + "\n")

    def _put(self, line: str | None) -> None:
        self._loop.call_soon_threadsafe(self.lines.put_nowait, line)

    def answer_with(self, handler: CallHandler) -> None:
        self._thread = threading.get_ident()
        try:
            self._send({"result": handler(self)})
        except _Cancelled:
            pass
        except Exception as error:
            self._put(page_json(api_error_for(error).body) + "\n")
        with self._thread_lock:
            self._thread = None
        self._put(None)

    def cancel(self) -> None:
        """Cancel the handler's jobs, and do so again until it ends, in case it was between two of them."""
        self._is_cancelled = True
        with self._thread_lock:
            if self._thread is not None:
                for served in self.models:
                    served.model.engine.cancel_jobs_of(self._thread)
                self._loop.call_later(_CANCEL_AGAIN_SECONDS, self.cancel)


type CallHandler = Callable[[Call], object]


class CallSender(Response):
    def __init__(self, call: Call, handler: CallHandler) -> None:
        self._call = call
        self._handler = handler

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        work = _THREADS.submit(self._call.answer_with, self._handler)
        tasks = [asyncio.create_task(self._send_lines(send)), asyncio.create_task(client_gone(receive))]
        try:
            await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        finally:
            work.cancel()
            self._call.cancel()
            for task in tasks:
                task.cancel()

    async def _send_lines(self, send: Send) -> None:
        await send({"type": "http.response.start", "status": 200, "headers": _HEADERS})
        queue, more = self._call.lines, True
        while more:
            lines = [await queue.get()]
            lines += [queue.get_nowait() for _ in range(queue.qsize())]
            more = lines[-1] is not None
            await send({"type": "http.response.body", "body": "".join(filter(None, lines)).encode(), "more_body": more})

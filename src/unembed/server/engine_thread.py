"""The thread that steps the engine for the server, and passes the jobs' outputs to the event loop."""

import asyncio
import threading
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

from unembed.decoding.stream import Step
from unembed.engine.engine import Engine
from unembed.engine.job import Job
from unembed.engine.requests import Work
from unembed.results.generation import Token
from unembed.results.tool_calls import ToolCallDelta


class TokenOutput(NamedTuple):
    """A Step without its logits, which a slow reader would otherwise keep in memory."""

    token: Token
    text: str
    reasoning: str
    tool_calls: Sequence[ToolCallDelta]


class RequestHandle:
    """One request's jobs. Each item of `outputs` lists the (job index, output) pairs of one engine step."""

    def __init__(self, jobs: list[Job[Any]], on_end: Callable[[], None]) -> None:
        self.on_end = on_end
        self.running = dict(enumerate(jobs))
        self.outputs: asyncio.Queue[list[tuple[int, Any]]] = asyncio.Queue()
        self.loop = asyncio.get_running_loop()

    def collect(self) -> list[tuple[int, Any]]:
        """Take the jobs' new outputs. A job's last output is its result or its error."""
        items = []
        for index, job in list(self.running.items()):
            while job.events:
                event = job.events.popleft()
                if isinstance(event, Step):
                    event = TokenOutput(event.token, event.text, event.reasoning, event.tool_calls)
                items.append((index, event))
            if job.done:
                items.append((index, job.error or job.result()))
                del self.running[index]
        return items


def _deliver(deliveries: list[tuple[RequestHandle, list[tuple[int, Any]], bool]]) -> None:
    for handle, items, are_last in deliveries:
        handle.outputs.put_nowait(items)
        if are_last:
            handle.on_end()


class EngineThread:
    """Steps the engine while there are jobs, and never waits for a slow client."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._arrivals: deque[RequestHandle] = deque()
        self._wake = threading.Event()
        threading.Thread(target=self._run, name="unembed-engine", daemon=True).start()

    @contextmanager
    def running(self, works: list[Work[Any]], on_end: Callable[[], None]) -> Iterator[RequestHandle]:
        """Submit the work, and cancel whatever is unfinished when the block ends."""
        jobs = [self._engine.submit(work) for work in works]
        self._arrivals.append(handle := RequestHandle(jobs, on_end))
        self._wake.set()
        try:
            yield handle
        finally:
            for job in jobs:
                job.cancel()

    def _run(self) -> None:
        handles: list[RequestHandle] = []
        while True:
            if not handles:
                self._wake.wait()
            self._wake.clear()
            while self._arrivals:
                handles.append(self._arrivals.popleft())
            self._engine.step()
            deliveries = [(handle, items, not handle.running) for handle in handles if (items := handle.collect())]
            if deliveries:
                deliveries[0][0].loop.call_soon_threadsafe(_deliver, deliveries)
            handles = [handle for handle in handles if handle.running]

"""The thread that drives the engine for the server, and passes what jobs produce to the event loop."""

import asyncio
import threading
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

from unembed.decoding.stream import Step
from unembed.engine.engine import Engine
from unembed.engine.job import Job
from unembed.engine.requests import Work
from unembed.results.generation import Token


class Written(NamedTuple):
    """A Step without its logits, which a slow reader would otherwise keep in memory."""

    token: Token
    text: str


class Ticket:
    """One request's jobs. Each item of `news` lists what they produced in a step, with the number of each's job."""

    def __init__(self, jobs: list[Job[Any]], on_end: Callable[[], None]) -> None:
        self.on_end = on_end
        self.running = dict(enumerate(jobs))
        self.news: asyncio.Queue[list[tuple[int, Any]]] = asyncio.Queue()
        self.loop = asyncio.get_running_loop()

    def collect(self) -> list[tuple[int, Any]]:
        """A job's last item is its result or its error."""
        items = []
        for index, job in list(self.running.items()):
            while job.events:
                event = job.events.popleft()
                items.append((index, Written(event.token, event.text) if isinstance(event, Step) else event))
            if job.done:
                items.append((index, job.error or job.result()))
                del self.running[index]
        return items


def _deliver(deliveries: list[tuple[Ticket, list[tuple[int, Any]], bool]]) -> None:
    for ticket, items, are_last in deliveries:
        ticket.news.put_nowait(items)
        if are_last:
            ticket.on_end()


class Driver:
    """It never waits for a reader, and sleeps while there is no job."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._arrivals: deque[Ticket] = deque()
        self._wake = threading.Event()
        threading.Thread(target=self._run, name="unembed-engine", daemon=True).start()

    @contextmanager
    def running(self, works: list[Work[Any]], on_end: Callable[[], None]) -> Iterator[Ticket]:
        """Leaving cancels whatever is unfinished."""
        jobs = [self._engine.submit(work) for work in works]
        self._arrivals.append(ticket := Ticket(jobs, on_end))
        self._wake.set()
        try:
            yield ticket
        finally:
            for job in jobs:
                job.cancel()

    def _run(self) -> None:
        tickets: list[Ticket] = []
        while True:
            if not tickets:
                self._wake.wait()
            self._wake.clear()
            while self._arrivals:
                tickets.append(self._arrivals.popleft())
            self._engine.step()
            deliveries = [(ticket, items, not ticket.running) for ticket in tickets if (items := ticket.collect())]
            if deliveries:
                deliveries[0][0].loop.call_soon_threadsafe(_deliver, deliveries)
            tickets = [ticket for ticket in tickets if ticket.running]

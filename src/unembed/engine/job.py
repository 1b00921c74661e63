"""Jobs, which are work that has been submitted to the engine, and the stream of a job's events."""

import threading
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any

from unembed.engine.requests import Emit, ForwardRequest, LogitsRequest, Work
from unembed.engine.sequence import SequenceState
from unembed.errors import UnembedError

MAX_UNCOLLECTED_EVENTS = 32  # A job with this many is paused until its caller collects some.


class Job[T]:
    """Submitted work. Its caller collects `events` as they come, and then the `result`."""

    def __init__(self, work: Work[T], urgent: bool) -> None:
        self.urgent = urgent
        self.thread = threading.get_ident()
        self.events: deque[Any] = deque()
        self.done = False
        self.cancelled = False
        self.error: Exception | None = None
        self.request: list[ForwardRequest] | LogitsRequest | None = None  # This is None until the work has begun.
        self.sequences: list[SequenceState] = []  # These hold their KV cache until the next forward requests.
        self._work = work
        self._result: T

    def cancel(self) -> None:
        """Have the engine drop the job before its next forward pass. Any thread may call this, at any time."""
        self.cancelled = True

    def fail(self, error: Exception) -> None:
        self.error = error
        self.done = True

    def result(self) -> T:
        """Return what the work returned, or raise the error that it failed with."""
        if self.error:
            raise self.error
        return self._result

    @property
    def needs_forward(self) -> bool:
        return not self.done and isinstance(self.request, list)

    @property
    def is_paused(self) -> bool:
        return len(self.events) >= MAX_UNCOLLECTED_EVENTS

    def resume(self, reply: object) -> None:
        """Send the work the reply to its last request, and run it up to its next one."""
        try:
            request = self._work.send(reply)
            while isinstance(request, Emit):
                self.events.append(request.event)
                request = self._work.send(None)
            if isinstance(request, list):
                previous = (sequence.kv for sequence in self.sequences)
                self.sequences = [SequenceState(each, next(previous, None)) for each in request]
            self.request = request
        except StopIteration as end:
            self._result = end.value
            self.done = True
        except BaseException as error:
            if not isinstance(error, Exception):  # The engine fails the job with any ordinary error.
                self.fail(UnembedError("The call was interrupted."))
            raise


class JobStream(Iterator[Any]):
    """An iterator of a job's events and then its result. Dropping or closing it cancels the job.

    A generator would be shorter, but can't be closed from one thread while another is waiting in it.
    """

    def __init__(self, submit: Callable[[], Job[Any]], run_until: Callable[[Callable[[], object]], None]) -> None:
        self._submit = submit
        self._run_until = run_until
        self._job: Job[Any] | None = None  # The job is submitted when the first item is asked for.
        self._closed = False

    def __next__(self) -> Any:
        if self._closed:
            raise StopIteration
        job = self._job = self._job or self._submit()
        try:
            self._run_until(lambda: job.events or job.done)
        except BaseException:
            self.close()
            raise
        if self._closed:
            raise StopIteration
        if job.events:
            return job.events.popleft()
        self.close()
        return job.result()

    def close(self) -> None:
        self._closed = True
        if self._job:
            self._job.cancel()

    __del__ = close

"""Work that has been submitted, and how far the engine has got with what it last asked for."""

import threading
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any

from unembed.engine.requests import Emit, ForwardRequest, LogitsRequest, Work
from unembed.engine.sequence import SequenceState
from unembed.errors import UnembedError

MAX_UNCOLLECTED_EVENTS = 32  # events; beyond that a job waits for its caller, and others run without it


class Job[T]:
    """A caller collects `events` as they come, and then the `result`."""

    def __init__(self, work: Work[T], urgent: bool) -> None:
        self.urgent = urgent  # someone waits for each of its tokens
        self.thread = threading.get_ident()
        self.events: deque[Any] = deque()
        self.done = False
        self.cancelled = False
        self.error: Exception | None = None
        self._work = work
        self._result: T

        self.request: list[ForwardRequest] | LogitsRequest | None = None  # None until the work has begun
        self.readings: list[SequenceState] = []  # of the last reads, whose pages it holds until the next

    def cancel(self) -> None:
        """The engine lets go of it before the next pass. Any thread may call this, at any time."""
        self.cancelled = True

    def result(self) -> T:
        if self.error:
            raise self.error
        return self._result

    @property
    def is_reading(self) -> bool:
        return not self.done and isinstance(self.request, list)

    @property
    def waits_for_caller(self) -> bool:
        return len(self.events) >= MAX_UNCOLLECTED_EVENTS

    def resume(self, reply: object) -> None:
        """Run the work up to its next request."""
        try:
            request = self._work.send(reply)
            while isinstance(request, Emit):
                self.events.append(request.event)
                request = self._work.send(None)
            if isinstance(request, list):
                earlier = (reading.sequence for reading in self.readings)
                self.readings = [SequenceState(read, next(earlier, None)) for read in request]
            self.request = request
        except StopIteration as end:
            self._result = end.value
            self.done = True
        except Exception:
            raise  # for the engine to look into
        except BaseException:
            self.fail(UnembedError("The call was interrupted."))
            raise

    def fail(self, error: Exception) -> None:
        self.error = error
        self.done = True


class JobStream(Iterator[Any]):
    """What the work emits, and then its result. Dropping it, or closing it from any thread, cancels the job."""

    def __init__(self, submit: Callable[[], Job[Any]], run_until: Callable[[Callable[[], object]], None]) -> None:
        self._submit = submit
        self._run_until = run_until
        self._job: Job[Any] | None = None  # until the first item is asked for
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

    def __del__(self) -> None:
        self.close()

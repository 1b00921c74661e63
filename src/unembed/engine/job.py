"""Work that has been submitted, and how far the engine has got with what it last asked for."""

import threading
from collections import deque
from collections.abc import Collection
from typing import Any

import numpy as np

from unembed.arrays import Floats, common_prefix_length
from unembed.backends.pages import KVSequence
from unembed.engine.requests import Emit, ForwardRequest, ForwardResult, LogitsRequest, Work
from unembed.engine.state_cache import landmarks
from unembed.errors import UnembedError

MAX_UNCOLLECTED_EVENTS = 32  # events; beyond that a job waits for its caller, and others run without it


class SequenceState:
    """A Read under way. It takes over the sequence of the job's last one, as far as their ids agree."""

    def __init__(self, request: ForwardRequest, earlier: KVSequence | None) -> None:
        self.request = request
        self.ids = request.ids
        self.first_wanted = len(self.ids) - request.wanted
        # Hidden states are kept with their pages, but the values of sites have to be computed again.
        self.reusable = self.first_wanted if request.sites else len(self.ids)
        self.preempt()
        if earlier is not None and earlier.edits == request.edits:
            earlier.truncate(min(common_prefix_length(earlier.tokens, self.ids), self.reusable))
            self.adopt(earlier)
        self.is_next_token = len(self.sequence) > 0 and self.missing == 1  # as opposed to a prompt

    def preempt(self) -> None:
        self.ids = self.request.ids
        self.sequence = KVSequence(self.request.edits)
        self.is_next_token = False
        self._fork = 0  # how far it is known to agree with some other text
        self._site_rows: dict[str, list[Floats]] = {site: [] for site in self.request.sites}

    def adopt(self, sequence: KVSequence) -> None:
        """Go on from this start of the ids, if it is further on. A carried state is replayed from its snapshot."""
        if len(sequence) < len(self.ids):
            self._fork = max(self._fork, len(sequence))
            sequence.truncate(sequence.resumable)
        if len(sequence) > len(self.sequence):
            self.sequence = sequence

    def stops(self) -> Collection[int]:
        """The lengths that it, or a later call, is likely to want to go on from."""
        if self.is_next_token:
            return range(len(self.request.ids), len(self.ids))  # any guess may be the first that is wrong
        return {self._fork, *landmarks(len(self.ids))} if self.request.cacheable else ()

    @property
    def missing(self) -> int:
        return len(self.ids) - len(self.sequence)

    def keep_sites(self, values: dict[str, Floats], top: int, count: int) -> None:
        """After a pass, in which this reading had `count` rows from `top` on."""
        first_fed = len(self.sequence) - count
        unwanted = max(0, self.first_wanted - first_fed)
        for site, kept in self._site_rows.items():
            kept.append(values[site][top + unwanted : top + count].copy())

    def reply(self) -> ForwardResult:
        sites = {site: np.concatenate(rows) for site, rows in self._site_rows.items()}
        return ForwardResult(self.sequence.hidden(self.first_wanted), sites, guesses=self.ids[len(self.request.ids) :])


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

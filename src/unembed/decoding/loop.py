"""The generation loop: rows join and leave one running batch."""

import time
from collections import deque
from collections.abc import Callable, Iterator

from unembed.backends.base import Backend, Feed
from unembed.backends.machine import free_memory
from unembed.backends.pages import WORTH_SHARING, common_length
from unembed.decoding.events import Step
from unembed.decoding.row import Row
from unembed.decoding.speculation import Speculator
from unembed.errors import UnembedError
from unembed.lazy import lazy

MAX_RUNNING = 72
MAX_UNREPORTED = 1024  # finished rows that wait for an earlier one


class Batch:
    def __init__(self, backend: Backend) -> None:
        self._backend, self._speculator = backend, Speculator(backend)
        self.running: list[Row] = []
        self._last_finished: list[Row] = []

    @lazy
    def _token_budget(self) -> int:
        return free_memory() // 3 // self._backend.spec.kv_bytes_per_token

    def has_room(self) -> bool:
        return len(self.running) < MAX_RUNNING and sum(row.limit for row in self.running) < self._token_budget

    def add(self, row: Row) -> None:
        """Start a row, from the longest start that it shares with another."""
        donor, shared = None, WORTH_SHARING - 1
        for other in self._last_finished + self.running:
            if other.tokens[: shared + 1] == row.tokens[: shared + 1]:
                # Each must run its own last token to get its logits.
                length = min(common_length(other.tokens, row.tokens), len(other.tokens) - 1, len(row.tokens) - 1)
                donor, shared = (other, length) if length > shared else (donor, shared)
        if donor:
            if missing := donor.tokens[len(donor.sequence) : shared]:
                started = time.perf_counter()
                self._backend.forward([Feed(donor.sequence, missing, 0)])
                donor.spend(time.perf_counter() - started, on_prompt=True)
            row.sequence = donor.sequence.fork(shared)
        self.running.append(row)

    def step(self) -> Iterator[Step]:
        """One pass of the model, which gives every row at least one token."""
        rows, started = self.running, time.perf_counter()
        alone = rows[0] if len(rows) == 1 and rows[0].records and rows[0].settings.speculate else None
        guesses = self._speculator.propose(alone) if alone else []
        drafted = time.perf_counter()
        feeds = [Feed(row.sequence, row.tokens[len(row.sequence) :] + guesses, 1 + len(guesses)) for row in rows]
        logits = iter(self._backend.project(self._backend.forward(feeds)))
        finished = time.perf_counter()
        for row in rows:
            row.spend(finished - started, on_prompt=not row.records)
            before = len(row.tokens)
            try:
                # The logits after a guess count only if the guess is the very token that was drawn.
                for guess in [*guesses, None]:
                    yield row.advance(next(logits))
                    if row.done or row.tokens[-1] != guess:
                        break
            except UnembedError as error:
                row.error = error
            row.sequence.truncate(len(row.tokens) - 1)
            if alone:
                self._speculator.learn(row.tokens[before:], finished - drafted, row.timings)
        self.running = [row for row in rows if not row.done]
        for row in rows:
            if row.done:
                for previous in self._last_finished:
                    previous.sequence.truncate(0)
                self._last_finished, row.constraint = [row], None  # it may wait long for its turn to be reported


def run_in_order(
    batch: Batch, rows: Iterator[Row | UnembedError], ready: Callable[[], bool]
) -> Iterator[Row | UnembedError]:
    """Yield each row once it and all before it are done. `ready` says whether the next can be had without waiting."""
    unreported: deque[Row | UnembedError] = deque()
    more = True
    while more or unreported:
        while more and (not unreported or (len(unreported) < MAX_UNREPORTED and batch.has_room() and ready())):
            row = next(rows, None)
            if row is None:
                more = False
                break
            unreported.append(row)
            if isinstance(row, Row) and not row.done:
                batch.add(row)
        if batch.running:
            deque(batch.step(), maxlen=0)
        while unreported and (isinstance(unreported[0], UnembedError) or unreported[0].done):
            yield unreported.popleft()

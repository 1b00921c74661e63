"""What every back end offers, and the bookkeeping they share."""

import os
import threading
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import AbstractContextManager
from typing import NamedTuple

import numpy as np

from unembed.arrays import Floats
from unembed.backends.pages import PagePool, Sequence
from unembed.checkpoint.spec import Spec

MAX_ROWS = 288  # tokens in one pass, which bounds every working buffer


class Feed(NamedTuple):
    """Tokens to append to a sequence. The result has a row for each of the last `wanted`."""

    sequence: Sequence
    tokens: list[int]
    wanted: int = 1


class Run(NamedTuple):
    """Consecutive tokens of one sequence within a pass, and the slots of all the sequence's pages."""

    tokens: list[int]
    start: int
    slots: list[int]


def _passes(feeds: list[Feed]) -> Iterator[list[Feed]]:
    batch: list[Feed] = []
    room = MAX_ROWS
    for sequence, tokens, wanted in feeds:
        done = 0
        while done < len(tokens):
            piece = tokens[done : done + room]
            done, room = done + len(piece), room - len(piece)
            batch.append(Feed(sequence, piece, min(len(piece), max(0, wanted - (len(tokens) - done)))))
            if not room:
                yield batch
                batch, room = [], MAX_ROWS
    if batch:
        yield batch


class Backend(ABC):
    """Runs one model. Calls from several threads take turns."""

    name: str
    has_draft = False

    def __init__(self, spec: Spec, pool: PagePool) -> None:
        self.spec, self._pool = spec, pool
        self._lock, self._pid = threading.Lock(), os.getpid()

    def forward(self, feeds: list[Feed], *, draft: bool = False, parts: bool = False) -> Floats:
        """Final hidden states, as (wanted rows, width).

        With `draft`, a fast approximation. With `parts`, what adds up to the residual stream instead,
        as (wanted rows, 1 + 2 × layers, width): the embedding, then each block's attention and MLP.
        """
        results = []
        for batch in _passes(feeds):
            runs, wanted, end = [], list[int](), 0
            with self._turn():
                for sequence, tokens, count in batch:
                    start, end = len(sequence), end + len(tokens)
                    self._pool.extend(sequence, tokens)
                    runs.append(Run(tokens, start, [page.slot for page in sequence.pages]))
                    wanted += range(end - count, end)
                results.append(self._forward(runs, wanted, draft, parts))
        return results[0] if len(results) == 1 else np.concatenate(results)

    def project(self, hidden: Floats, *, draft: bool = False) -> Floats:
        """Logits, as (rows, vocab)."""
        return self._apply("draft_head" if draft else "head", hidden)

    def normalize(self, residual: Floats) -> Floats:
        """The final norm, which turns rows of the residual stream into hidden states."""
        return self._apply("norm", residual)

    def _apply(self, module: str, x: Floats) -> Floats:
        with self._turn():
            results = [self._module(module, x[i : i + MAX_ROWS]) for i in range(0, len(x), MAX_ROWS)]
        return results[0] if len(results) == 1 else np.concatenate(results)

    def _turn(self) -> AbstractContextManager[bool]:
        if self._pid != os.getpid():
            self._after_fork()
            self._lock, self._pid = threading.Lock(), os.getpid()
        return self._lock

    @abstractmethod
    def head_rows(self, ids: list[int]) -> Floats:
        """Rows of the output projection."""

    @abstractmethod
    def final_norm(self) -> tuple[Floats, Floats]:
        """The final norm's weight and bias (zeros if it has none)."""

    @abstractmethod
    def _forward(self, runs: list[Run], wanted: list[int], draft: bool, parts: bool) -> Floats: ...

    @abstractmethod
    def _module(self, name: str, x: Floats) -> Floats: ...

    @abstractmethod
    def _after_fork(self) -> None: ...

"""The paged KV cache, which grows with the tokens used and lets sequences share a common prefix."""

import math
from dataclasses import dataclass, field
from typing import Protocol

import numpy as np

from unembed.arrays import Floats
from unembed.backends.edits import Edit

PAGE_TOKENS = 32


class Allocation:
    """A page's or a recurrent state's share of a backend's memory, which is freed with its last user."""

    def __init__(self, free: list[int]) -> None:
        self._free = free
        self.handle = free.pop()  # the backend's name for where it is

    def __del__(self) -> None:
        self._free.append(self.handle)


class Page(Allocation):
    """A page holds the keys, values and hidden states of PAGE_TOKENS positions."""

    def __init__(self, free: list[int], width: int) -> None:
        super().__init__(free)
        self.hidden: Floats = np.empty((PAGE_TOKENS, width), np.float32)
        self.frozen = 0  # how many positions other sequences may read, which must stay as they are
        self.writer: int | None = None  # the id of the one sequence that may use the positions after those

    def freeze(self, positions: int) -> None:
        """Make the first `positions` read-only, so that other sequences can share them."""
        if positions > self.frozen:
            self.frozen = positions
            self.writer = None

    def claim(self, sequence: KVSequence, offset: int) -> bool:
        """Return whether a sequence may write from `offset` on. If it may not, it needs its own copy of the page.

        A new sequence may get the id of a writer that is gone, and can then safely overwrite what that one left.
        """
        if offset < self.frozen or self.writer not in (None, id(sequence)):
            return False
        self.writer = id(sequence)
        return True


class RecurrentState(Allocation):
    """The state of all recurrent layers after some token. Once written, it never changes."""


@dataclass(eq=False)
class KVSequence:
    """The tokens that a backend has run so far under some edits, and the pages that hold what it computed."""

    edits: tuple[Edit, ...] = ()
    tokens: list[int] = field(default_factory=list)
    pages: list[Page] = field(default_factory=list)
    # A recurrent model's saved states, by the number of tokens before each. It can resume only at 0 or one of these.
    states: dict[int, RecurrentState] | None = None
    branch_hidden: Floats = field(init=False, repr=False)  # the final hidden states of the last feed's branches

    def __len__(self) -> int:
        return len(self.tokens)

    def truncate(self, length: int) -> None:
        del self.tokens[length:]
        del self.pages[math.ceil(length / PAGE_TOKENS) :]
        if self.states:
            self.states = {count: state for count, state in self.states.items() if count <= length}

    @property
    def resumable(self) -> int:
        """The length of the longest prefix that a forward pass can continue from."""
        return len(self) if self.states is None else max(self.states, default=0)

    @property
    def last_hidden(self) -> Floats:
        row: Floats = self.pages[-1].hidden[(len(self.tokens) - 1) % PAGE_TOKENS]
        return row

    def hidden(self, start: int) -> Floats:
        """Return a copy of the final hidden states from position `start` on."""
        first_page = start // PAGE_TOKENS
        parts = [page.hidden for page in self.pages[first_page:]]
        parts[-1] = parts[-1][: (len(self) - 1) % PAGE_TOKENS + 1]
        parts[0] = parts[0][start % PAGE_TOKENS :]
        return np.concatenate(parts)

    def set_hidden(self, start: int, rows: Floats) -> None:
        page, offset = divmod(start, PAGE_TOKENS)
        while len(rows) > (count := PAGE_TOKENS - offset):
            self.pages[page].hidden[offset:] = rows[:count]
            page, offset, rows = page + 1, 0, rows[count:]
        self.pages[page].hidden[offset : offset + len(rows)] = rows


class Memory(Protocol):
    """The memory in which a backend keeps either its pages' keys and values, or its recurrent states."""

    bytes_each: int

    def grow(self) -> range:
        """Make room for some more, and return their handles."""

    def copy(self, source: int, target: int) -> None: ...

    def wipe(self, handle: int) -> None:
        """Keep what a page held before from affecting its next use."""


class Allocator:
    """An allocator of pages and recurrent states, which copies a shared page before it is written."""

    def __init__(self, pages: Memory, states: Memory, width: int) -> None:
        self._pages = pages
        self._states = states
        self._width = width
        self._free_pages: list[int] = []
        self._free_states: list[int] = []

    def new_state(self) -> RecurrentState:
        if not self._free_states:
            self._free_states.extend(reversed(self._states.grow()))
        return RecurrentState(self._free_states)

    def _new_page(self) -> Page:
        if not self._free_pages:
            self._free_pages.extend(reversed(self._pages.grow()))
        page = Page(self._free_pages, self._width)
        self._pages.wipe(page.handle)
        return page

    def extend(self, sequence: KVSequence, tokens: list[int]) -> None:
        """Append tokens to a sequence, and give it pages that it may write them in."""
        pages = sequence.pages
        offset = len(sequence) % PAGE_TOKENS
        if offset and not pages[-1].claim(sequence, offset):
            own = self._new_page()
            self._pages.copy(pages[-1].handle, own.handle)
            own.hidden[:offset] = pages[-1].hidden[:offset]
            pages[-1] = own
        while len(pages) * PAGE_TOKENS < len(sequence) + len(tokens):
            pages.append(self._new_page())
        sequence.tokens += tokens

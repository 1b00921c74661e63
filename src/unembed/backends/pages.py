"""The KV cache as pages: it grows with the tokens used, and sequences share their common start."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Protocol

import numpy as np

from unembed.arrays import Floats
from unembed.backends.edits import Edit

PAGE_TOKENS = 32  # positions


class Page:
    """Room for the keys, values and hidden states of a run of positions. It returns to the pool when unused."""

    __slots__ = ("_free", "frozen", "handle", "hidden", "writer")

    def __init__(self, free: list[int], width: int) -> None:
        self._free = free
        self.handle = free.pop()  # the back end's name for where the keys and values are
        self.hidden: Floats = np.empty((PAGE_TOKENS, width), np.float32)
        self.frozen = 0  # positions that others may read, and so must stay as they are
        self.writer: int | None = None  # the id of the one sequence that may use the positions after those

    def freeze(self, positions: int) -> None:
        if positions > self.frozen:
            self.frozen = positions
            self.writer = None

    def claim(self, sequence: KVSequence, offset: int) -> bool:
        """Whether a sequence may write from this offset on. If not, it needs a copy.

        A new sequence may get the id of a writer that is gone, and is then welcome to what that one left.
        """
        if offset < self.frozen or self.writer not in (None, id(sequence)):
            return False
        self.writer = id(sequence)
        return True

    def __del__(self) -> None:
        self._free.append(self.handle)


class RecurrentState:
    """Room for the state that some layers carry from position to position. Once written, it never changes."""

    __slots__ = ("_free", "handle")

    def __init__(self, free: list[int]) -> None:
        self._free = free
        self.handle = free.pop()

    def __del__(self) -> None:
        self._free.append(self.handle)


@dataclass(eq=False)
class KVSequence:
    """The tokens that a back end has run so far under some edits, and the pages that hold what it computed."""

    edits: tuple[Edit, ...] = ()
    tokens: list[int] = field(default_factory=list)
    pages: list[Page] = field(default_factory=list)
    # If the model carries a state: by the tokens before them. It can go on only from its start or one of these.
    snapshots: dict[int, RecurrentState] | None = None

    def __len__(self) -> int:
        return len(self.tokens)

    def truncate(self, length: int) -> None:
        del self.tokens[length:]
        del self.pages[math.ceil(length / PAGE_TOKENS) :]
        if self.snapshots:
            self.snapshots = {count: snapshot for count, snapshot in self.snapshots.items() if count <= length}

    @property
    def resumable(self) -> int:
        """How many of its tokens it can go on from."""
        return len(self) if self.snapshots is None else max(self.snapshots, default=0)

    @property
    def last_hidden(self) -> Floats:
        row: Floats = self.pages[-1].hidden[(len(self.tokens) - 1) % PAGE_TOKENS]
        return row

    def hidden(self, start: int) -> Floats:
        """A copy of the hidden states from this position on."""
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


class PageMemory(Protocol):
    """Where a back end keeps keys and values."""

    def grow(self) -> range:
        """The handles of some more pages."""

    def copy(self, source: int, target: int) -> None: ...

    def wipe(self, handle: int) -> None:
        """Keep what a page held before from affecting its next use."""


class StatePool:
    """`grow` gives the handles of some more snapshots."""

    def __init__(self, grow: Callable[[], range], bytes_each: int) -> None:
        self.bytes_each = bytes_each
        self._grow = grow
        self._free: list[int] = []

    def snapshot(self) -> RecurrentState:
        if not self._free:
            self._free.extend(reversed(self._grow()))
        return RecurrentState(self._free)


class PagePool:
    """Hands out pages, and takes them back."""

    def __init__(self, memory: PageMemory, width: int) -> None:
        self._memory = memory
        self._width = width
        self._free: list[int] = []

    def _page(self) -> Page:
        if not self._free:
            self._free.extend(reversed(self._memory.grow()))
        page = Page(self._free, self._width)
        self._memory.wipe(page.handle)
        return page

    def extend(self, sequence: KVSequence, tokens: list[int]) -> None:
        """Append tokens, with pages of the sequence's own to write in."""
        pages = sequence.pages
        offset = len(sequence) % PAGE_TOKENS
        if offset and not pages[-1].claim(sequence, offset):
            own = self._page()
            self._memory.copy(pages[-1].handle, own.handle)
            own.hidden[:offset] = pages[-1].hidden[:offset]
            pages[-1] = own
        while len(pages) * PAGE_TOKENS < len(sequence) + len(tokens):
            pages.append(self._page())
        sequence.tokens += tokens

"""The prefix cache: pages that have been computed, found again by their tokens and all that came before them."""

from bisect import bisect
from collections import OrderedDict
from collections.abc import Iterable
from dataclasses import dataclass

from unembed.arrays import common_prefix_length
from unembed.backends.edits import Edit
from unembed.backends.pages import PAGE_TOKENS, KVSequence, Page, RecurrentState

TOKENS_PER_STATE = 256  # of the cache's size
MAX_PART_FILLED = 8  # pages; every short prompt leaves one, and they mustn't crowd out the whole ones

type Tokens = tuple[int, ...]
# What comes before a page: the page before it or, for a sequence's first, the edits it was computed under.
type Before = _Cached | tuple[Edit, ...]


@dataclass(eq=False)
class _Cached:
    before: Before
    tokens: Tokens
    page: Page


def _nearest(options: dict[Tokens, _Cached], wanted: Tokens) -> _Cached:
    """The page whose tokens start most like these. In sorted order, it is a neighbour."""
    if wanted in options:
        return options[wanted]
    ordered = sorted(options)
    place = bisect(ordered, wanted)
    return options[max(ordered[max(0, place - 1) : place + 1], key=lambda tokens: common_prefix_length(tokens, wanted))]


class PrefixCache:
    """Beyond the pages that running jobs hold anyway, it keeps as many as `max_tokens` tokens would fill."""

    def __init__(self, max_tokens: int, with_states: bool = False) -> None:
        self.max_tokens = max_tokens
        self._snapshots = StateCache(max(2, max_tokens // TOKENS_PER_STATE)) if with_states else None
        self._following: dict[Before, dict[Tokens, _Cached]] = {}
        self._by_age: OrderedDict[_Cached, None] = OrderedDict()  # least recently used first

    def __len__(self) -> int:
        """In pages."""
        return len(self._by_age)

    def find(self, ids: list[int], most: int, edits: tuple[Edit, ...]) -> KVSequence:
        """The longest start of these ids that is here, up to `most` of them."""
        path: list[_Cached] = []
        before: Before = edits
        length = 0
        while length < most and before in self._following:
            wanted = tuple(ids[length : min(length + PAGE_TOKENS, most)])
            before = _nearest(self._following[before], wanted)
            shared = common_prefix_length(before.tokens, wanted)
            if shared:
                path.append(before)
                length += shared
            if shared < PAGE_TOKENS:
                break
        self._refresh(path)
        sequence = KVSequence(edits, ids[:length], [cached.page for cached in path])
        if self._snapshots:
            sequence.snapshots = self._snapshots.find(sequence)
        return sequence

    def store(self, sequence: KVSequence) -> None:
        path: list[_Cached] = []
        before: Before = sequence.edits
        for i, page in enumerate(sequence.pages):
            tokens = tuple(sequence.tokens[i * PAGE_TOKENS : (i + 1) * PAGE_TOKENS])
            before = self._following.setdefault(before, {}).setdefault(tokens, _Cached(before, tokens, page))
            before.page.freeze(len(tokens))
            sequence.pages[i] = before.page  # if it was computed twice, one copy will do
            path.append(before)
        self._refresh(path)
        if self._snapshots:
            self._snapshots.store(sequence)

    def _refresh(self, path: list[_Cached]) -> None:
        """From the end back, so that a page is always dropped before those that lead to it."""
        for cached in reversed(path):
            self._by_age[cached] = None
            self._by_age.move_to_end(cached)

    def trim(self, in_use: Iterable[KVSequence]) -> None:
        held = {page for sequence in in_use for page in sequence.pages}
        idle = [cached for cached in self._by_age if cached.page not in held]
        part_filled = [cached for cached in idle if len(cached.tokens) < PAGE_TOKENS]
        for cached in part_filled[:-MAX_PART_FILLED]:
            self._drop(cached)
        idle = [cached for cached in idle if cached in self._by_age]
        for cached in idle[: max(0, len(idle) - self.max_tokens // PAGE_TOKENS)]:
            self._drop(cached)
        if self._snapshots:
            self._snapshots.trim()

    def _drop(self, cached: _Cached) -> None:
        del self._by_age[cached]
        siblings = self._following[cached.before]
        del siblings[cached.tokens]
        if not siblings:
            del self._following[cached.before]

    def clear(self) -> None:
        self._following = {}
        self._by_age = OrderedDict()
        if self._snapshots:
            self._snapshots.clear()


class StateCache:
    """The least recently used go first."""

    def __init__(self, size: int) -> None:
        self._size = size
        self._by_age: OrderedDict[tuple[tuple[Edit, ...], tuple[int, ...]], RecurrentState] = OrderedDict()

    def store(self, sequence: KVSequence) -> None:
        for length, snapshot in (sequence.snapshots or {}).items():
            key = sequence.edits, tuple(sequence.tokens[:length])
            self._by_age[key] = snapshot
            self._by_age.move_to_end(key)

    def find(self, sequence: KVSequence) -> dict[int, RecurrentState]:
        """The latest that lies on this sequence, if any does, by its length."""
        tokens = tuple(sequence.tokens)
        keys = [key for key in self._by_age if key[0] == sequence.edits and key[1] == tokens[: len(key[1])]]
        if not keys:
            return {}
        key = max(keys, key=lambda key: len(key[1]))
        self._by_age.move_to_end(key)
        return {len(key[1]): self._by_age[key]}

    def trim(self) -> None:
        while len(self._by_age) > self._size:
            self._by_age.popitem(last=False)

    def clear(self) -> None:
        self._by_age = OrderedDict()

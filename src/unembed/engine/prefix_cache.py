"""The prefix cache, which finds computed KV-cache pages again by their tokens and everything before them."""

from bisect import bisect
from collections import OrderedDict
from collections.abc import Iterable
from dataclasses import dataclass

from unembed.arrays import common_prefix_length
from unembed.backends.base import Backend
from unembed.backends.edits import Edit
from unembed.backends.pages import PAGE_TOKENS, KVSequence, Page, RecurrentState

DEFAULT_TOKENS = 8192  # This is the cache's default size, unless it would take more than MAX_DEFAULT_BYTES.
MAX_DEFAULT_BYTES = 10**9
TOKENS_PER_STATE = 256  # The cache keeps one recurrent state for this many tokens of its size.
MAX_PARTIAL_PAGES = 8  # Every short prompt leaves a partly filled page, and those mustn't crowd out the full ones.

type Tokens = tuple[int, ...]
# A page's parent is the page before it or, for a sequence's first page, the edits that it was computed under.
type Parent = _CachedPage | tuple[Edit, ...]


@dataclass(eq=False)
class _CachedPage:
    parent: Parent
    tokens: Tokens
    page: Page


def _best_match(pages: dict[Tokens, _CachedPage], wanted: Tokens) -> _CachedPage:
    """Return the page that shares the longest prefix with `wanted`, which is next to it in sorted order."""
    if wanted in pages:
        return pages[wanted]
    ordered = sorted(pages)
    index = bisect(ordered, wanted)
    return pages[max(ordered[max(0, index - 1) : index + 1], key=lambda tokens: common_prefix_length(tokens, wanted))]


class PrefixCache:
    """A tree of pages, and a hybrid model's recurrent states, from which the least recently used are evicted.

    Besides the pages that running jobs hold anyway, the cache keeps as many as `max_tokens` tokens would fill.
    """

    def __init__(self, backend: Backend, max_tokens: int | None) -> None:
        if max_tokens is None:
            bytes_per_token = backend.bytes_per_token + backend.state_bytes // TOKENS_PER_STATE
            max_tokens = min(DEFAULT_TOKENS, MAX_DEFAULT_BYTES // bytes_per_token)
        self.max_tokens = max_tokens
        self._has_states = backend.state_bytes > 0
        self.clear()

    def clear(self) -> None:
        self._children: dict[Parent, dict[Tokens, _CachedPage]] = {}
        # In these two, the least recently used comes first.
        self._pages: OrderedDict[_CachedPage, None] = OrderedDict()
        self._states: OrderedDict[tuple[tuple[Edit, ...], Tokens], RecurrentState] = OrderedDict()

    def __len__(self) -> int:
        """Return the number of pages."""
        return len(self._pages)

    def find(self, ids: list[int], max_length: int, edits: tuple[Edit, ...]) -> KVSequence:
        """Return the longest prefix of `ids`, up to `max_length`, that was computed under these `edits`."""
        path: list[_CachedPage] = []
        parent: Parent = edits
        length = 0
        while length < max_length and parent in self._children:
            wanted = tuple(ids[length : min(length + PAGE_TOKENS, max_length)])
            parent = _best_match(self._children[parent], wanted)
            shared = common_prefix_length(parent.tokens, wanted)
            if shared:
                path.append(parent)
                length += shared
            if shared < PAGE_TOKENS:
                break
        self._touch(path)
        states = self._latest_state(tuple(ids[:length]), edits) if self._has_states else None
        return KVSequence(edits, ids[:length], [cached.page for cached in path], states)

    def _latest_state(self, tokens: Tokens, edits: tuple[Edit, ...]) -> dict[int, RecurrentState]:
        """Return the recurrent state after the longest prefix of `tokens` that has one, keyed by that length."""
        prefixes = [prefix for under, prefix in self._states if under == edits and prefix == tokens[: len(prefix)]]
        if not prefixes:
            return {}
        longest = max(prefixes, key=len)
        self._states.move_to_end((edits, longest))
        return {len(longest): self._states[edits, longest]}

    def store(self, sequence: KVSequence) -> None:
        path: list[_CachedPage] = []
        parent: Parent = sequence.edits
        for i, page in enumerate(sequence.pages):
            tokens = tuple(sequence.tokens[i * PAGE_TOKENS : (i + 1) * PAGE_TOKENS])
            parent = self._children.setdefault(parent, {}).setdefault(tokens, _CachedPage(parent, tokens, page))
            parent.page.freeze(len(tokens))
            sequence.pages[i] = parent.page  # If the page was computed twice, this frees the second copy.
            path.append(parent)
        self._touch(path)
        for length, state in (sequence.states or {}).items():
            key = sequence.edits, tuple(sequence.tokens[:length])
            self._states[key] = state
            self._states.move_to_end(key)

    def _touch(self, path: list[_CachedPage]) -> None:
        """Mark pages as just used, from the last back, so that a page is always evicted before its parent."""
        for cached in reversed(path):
            self._pages[cached] = None
            self._pages.move_to_end(cached)

    def trim(self, in_use: Iterable[KVSequence]) -> None:
        """Evict down to the cache's size, not counting the pages of the sequences `in_use`."""
        held = {page for sequence in in_use for page in sequence.pages}
        idle = [cached for cached in self._pages if cached.page not in held]
        for cached in [cached for cached in idle if len(cached.tokens) < PAGE_TOKENS][:-MAX_PARTIAL_PAGES]:
            self._evict(cached)
        idle = [cached for cached in idle if cached in self._pages]
        for cached in idle[: max(0, len(idle) - self.max_tokens // PAGE_TOKENS)]:
            self._evict(cached)
        while len(self._states) > max(2, self.max_tokens // TOKENS_PER_STATE):
            self._states.popitem(last=False)

    def _evict(self, cached: _CachedPage) -> None:
        del self._pages[cached]
        siblings = self._children[cached.parent]
        del siblings[cached.tokens]
        if not siblings:
            del self._children[cached.parent]

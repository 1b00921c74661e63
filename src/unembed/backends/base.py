"""The interface of every backend, and the bookkeeping that they share."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping
from typing import Literal, NamedTuple

import numpy as np

from unembed.arrays import Floats
from unembed.backends.edits import BatchedEdit
from unembed.backends.logits import Logits
from unembed.backends.pages import Allocator, KVSequence, Memory
from unembed.checkpoint.spec import Spec
from unembed.systems import resources

MAX_ROWS = 288  # the most tokens in one forward pass, which bounds every working buffer
type MatrixName = Literal["embed", "positions", "head"]
type VectorName = Literal["norm_weight", "norm_bias", "mean_head_row", "head_bias", "stream_gains"]


class Feed(NamedTuple):
    """The tokens that one forward pass appends to one sequence.

    `branches` maps some of those tokens' positions to other tokens, which are each run as if they stood there instead.
    They take a row each, after the tokens' rows, and leave nothing behind but the sequence's `branch_hidden`. Only the
    CPU kernels take them, and only for a model without recurrent layers.
    """

    sequence: KVSequence
    tokens: list[int]
    save_states_at: Collection[int] = ()  # sequence lengths to save a recurrent state at, besides the last
    branches: Mapping[int, int] = {}

    @property
    def rows(self) -> int:
        return len(self.tokens) + len(self.branches)


class Shortcut(NamedTuple):
    """What a forward pass may leave out, when its edits overwrite some sites at every position.

    Such a pass is only for the sites that it reads, or if there are none, for the last hidden state of each feed. Its
    other results are meaningless, so its sequences can be continued only with the same shortcut and sites.
    """

    first_block: int  # The residual stream that this block reads is overwritten.
    overwritten: Collection[str] = ()  # So are these sites of token mixers' outputs, such as 3.heads or 3.attn.


class AllocatedFeed(NamedTuple):
    """A feed with room in the KV cache. `start` is its first position, and `handles` are all its sequence's pages."""

    tokens: list[int]
    start: int
    handles: list[int]
    initial_state: int | None = None  # the handle of the recurrent state to continue from, or None for zeros
    new_states: Mapping[int, int] = {}  # handles to save the state after some tokens in, by their index in the feed
    branches: Mapping[int, int] = {}  # as in Feed, with room in the KV cache after the tokens


class Backend(ABC):
    """A backend runs one model. It is called only within the engine's steps, so from one thread at a time."""

    name: str
    has_draft = False
    is_batch_invariant = False  # whether a row's result is the same whatever else is in its batch
    is_quantized = False
    tile_rows = MAX_ROWS  # the most rows that are multiplied in one read of float weights

    def __init__(self, spec: Spec, sites: dict[str, int], pages: Memory, states: Memory) -> None:
        self.spec = spec
        self.sites = sites  # each site's width, in the order that a forward pass reaches them
        self.bytes_per_token = spec.kv_bytes_per_token + 4 * spec.width  # in a page
        self.state_bytes = states.bytes_each  # 0 unless the model has recurrent layers
        self._allocator = Allocator(pages, states, spec.width)

    def forward(
        self, feeds: list[Feed], sites: Collection[str] = (), draft: bool = False, shortcut: Shortcut | None = None
    ) -> dict[str, Floats]:
        """Run one forward pass over at most MAX_ROWS rows, and store the hidden states in their sequences.

        The result has the activations at `sites`, with a row for each token and branch. With `draft`, the draft model
        runs in place of the exact one. If the pass fails, the sequences are left as they were.
        """
        starts = [len(feed.sequence) for feed in feeds]
        try:
            allocated = [self._allocate(feed) for feed in feeds]
            edits = self._batch_edits(feeds, starts)
            if shortcut is None:
                hidden, values = self._forward(allocated, sites, edits, draft)
            else:
                hidden, values = self._forward_short(allocated, sites, edits, shortcut)
            row_start = 0
            for feed, start in zip(feeds, starts, strict=True):
                sequence, tokens_end = feed.sequence, row_start + len(feed.tokens)
                sequence.set_hidden(start, hidden[row_start:tokens_end])
                row_start += feed.rows
                if feed.branches:
                    sequence.branch_hidden = hidden[tokens_end:row_start].copy()
                    sequence.truncate(start + len(feed.tokens))
        except BaseException:
            for feed, start in zip(feeds, starts, strict=True):
                feed.sequence.truncate(start)
            raise
        if self.state_bytes and not draft:  # a draft's tokens are rolled back, which needs the old state
            for feed, start in zip(feeds, starts, strict=True):
                held = feed.sequence.states or {}
                feed.sequence.states = {length: state for length, state in held.items() if length > start}
        return values

    def _allocate(self, feed: Feed) -> AllocatedFeed:
        """Append the tokens to their sequence, with pages for them and room for any recurrent states."""
        sequence, start = feed.sequence, len(feed.sequence)
        self._allocator.extend(sequence, [*feed.tokens, *feed.branches.values()])
        handles = [page.handle for page in sequence.pages]
        if not self.state_bytes:
            return AllocatedFeed(feed.tokens, start, handles, branches=feed.branches)
        held = sequence.states or {}
        lengths = sorted({*(length for length in feed.save_states_at if start < length < len(sequence)), len(sequence)})
        new = {length: self._allocator.new_state() for length in lengths}
        sequence.states = held | new
        new_handles = {length - start - 1: state.handle for length, state in new.items()}
        return AllocatedFeed(feed.tokens, start, handles, held[start].handle if start else None, new_handles)

    def _batch_edits(self, feeds: list[Feed], starts: list[int]) -> dict[str, BatchedEdit]:
        edits: dict[str, BatchedEdit] = {}
        row_start = 0
        for feed, start in zip(feeds, starts, strict=True):
            for edit in feed.sequence.edits:
                if edit.site not in edits:
                    edits[edit.site] = BatchedEdit.identity(sum(each.rows for each in feeds), self.sites[edit.site])
                edits[edit.site].include(edit, row_start, range(start, start + len(feed.tokens)))
                for row, position in enumerate(feed.branches, row_start + len(feed.tokens)):
                    edits[edit.site].include(edit, row, range(position, position + 1))
            row_start += feed.rows
        return edits

    def project(self, hidden: Floats, draft: bool = False) -> list[Logits]:
        """Turn final hidden states into logits. The draft model's logits come without the sums for a softmax."""
        if len(hidden) <= MAX_ROWS:
            return self._project(hidden, draft)
        return [row for i in range(0, len(hidden), MAX_ROWS) for row in self._project(hidden[i : i + MAX_ROWS], draft)]

    def normalize(self, residual: Floats) -> Floats:
        """Apply the final norm, which turns rows of the residual stream into final hidden states."""
        return np.concatenate([self._normalize(residual[i : i + MAX_ROWS]) for i in range(0, len(residual), MAX_ROWS)])

    def free_memory(self) -> int:
        """Return the bytes that are free on the device that holds the KV cache."""
        return resources.free_memory()

    def share_threads(self, other: Backend) -> None:  # noqa: B027 (only the CPU kernels have threads of their own)
        """Run on another backend's threads from now on. The two must never be called at the same time."""

    def check_weights(self) -> None:  # noqa: B027 (only a backend with a copy on disk has anything to check)
        """Raise an error if the weights have been damaged since they were read from the checkpoint."""

    @abstractmethod
    def rows(self, matrix: MatrixName, ids: list[int]) -> Floats:
        """Return rows of an embedding matrix or of the head, with their stored values."""

    @abstractmethod
    def vector(self, name: VectorName) -> Floats:
        """Return a vector on the path from the residual stream to the logits. A missing head bias is empty."""

    @abstractmethod
    def after_fork(self) -> None:
        """Get ready to work in a forked child, or raise an error."""

    @abstractmethod
    def _forward(
        self, feeds: list[AllocatedFeed], sites: Collection[str], edits: dict[str, BatchedEdit], draft: bool
    ) -> tuple[Floats, dict[str, Floats]]:
        """Return the final hidden states, which need last only until the next call, and the activations at `sites`."""

    @abstractmethod
    def _forward_short(
        self, feeds: list[AllocatedFeed], sites: Collection[str], edits: dict[str, BatchedEdit], shortcut: Shortcut
    ) -> tuple[Floats, dict[str, Floats]]:
        """Do as `_forward` does, starting at the shortcut's first block, and leaving out whatever else is worth it."""

    @abstractmethod
    def _project(self, hidden: Floats, draft: bool) -> list[Logits]: ...

    @abstractmethod
    def _normalize(self, residual: Floats) -> Floats: ...

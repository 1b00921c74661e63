"""What every back end offers, and the bookkeeping they share."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping
from typing import Literal, NamedTuple

import numpy as np

from unembed.arrays import Floats
from unembed.backends.edits import BatchedEdit
from unembed.backends.logits import Logits
from unembed.backends.pages import KVSequence, PagePool, StatePool
from unembed.checkpoint.spec import Spec
from unembed.systems import resources

MAX_ROWS = 288  # tokens in one pass, which bounds every working buffer
type MatrixName = Literal["embed", "positions", "head"]
type VectorName = Literal["norm_weight", "norm_bias", "mean_head_row", "head_bias", "stream_gains"]


class Feed(NamedTuple):
    """Tokens to append to a sequence."""

    sequence: KVSequence
    tokens: list[int]
    stops: Collection[int] = ()  # if the model carries a state: lengths to take snapshots at, besides the last


class AllocatedFeed(NamedTuple):
    """A feed that has been given room: its tokens, the position of the first, and all its sequence's pages."""

    tokens: list[int]
    start: int
    handles: list[int]
    snapshot: int | None = None  # the handle of the state to go on from, unless that is the blank one
    new_states: Mapping[int, int] = {}  # handles for the state after some of the tokens, by their place in the feed


class Backend(ABC):
    """Runs one model, for one caller at a time: the engine."""

    name: str
    has_draft = False
    is_batch_invariant = False  # whether a row's result is the same whatever shares its pass
    is_quantized = False

    def __init__(self, spec: Spec, sites: dict[str, int], pool: PagePool, snapshots: StatePool) -> None:
        self.spec = spec
        self.sites = sites  # each with its width, in the order that a pass reaches them
        self.bytes_per_token = spec.kv_bytes_per_token + 4 * spec.width  # in a page
        self.state_bytes = snapshots.bytes_each  # 0 unless the model carries a state
        self._pool = pool
        self._snapshots = snapshots

    def forward(self, feeds: list[Feed], sites: Collection[str] = (), draft: bool = False) -> dict[str, Floats]:
        """One pass over at most MAX_ROWS tokens, which leaves their hidden states in their sequences.

        It returns the values of the sites named, with a row for each token fed. With `draft`, it is a fast
        approximation. If it fails, the sequences are as they were.
        """
        starts = [len(feed.sequence) for feed in feeds]
        try:
            placed = []
            for feed, start in zip(feeds, starts, strict=True):
                self._pool.extend(feed.sequence, feed.tokens)
                handles = [page.handle for page in feed.sequence.pages]
                placed.append(
                    self._carrying(feed, start, handles)
                    if self.state_bytes
                    else AllocatedFeed(feed.tokens, start, handles)
                )
            hidden, values = self._forward(placed, sites, self._rewrites(feeds, starts), draft)
            top = 0
            for (sequence, tokens, _), start in zip(feeds, starts, strict=True):
                sequence.set_hidden(start, hidden[top : top + len(tokens)])
                top += len(tokens)
        except BaseException:
            for feed, start in zip(feeds, starts, strict=True):
                feed.sequence.truncate(start)
            raise
        if self.state_bytes and not draft:  # a draft's tokens are taken back, and then the old state is needed
            for feed, start in zip(feeds, starts, strict=True):
                held = feed.sequence.snapshots or {}
                feed.sequence.snapshots = {length: snapshot for length, snapshot in held.items() if length > start}
        return values

    def _carrying(self, feed: Feed, start: int, handles: list[int]) -> AllocatedFeed:
        sequence = feed.sequence
        held = sequence.snapshots or {}
        lengths = sorted({*(stop for stop in feed.stops if start < stop < len(sequence)), len(sequence)})
        new = {length: self._snapshots.snapshot() for length in lengths}
        sequence.snapshots = held | new
        new_handles = {length - start - 1: snapshot.handle for length, snapshot in new.items()}
        return AllocatedFeed(feed.tokens, start, handles, held[start].handle if start else None, new_handles)

    def _rewrites(self, feeds: list[Feed], starts: list[int]) -> dict[str, BatchedEdit]:
        rewrites: dict[str, BatchedEdit] = {}
        top = 0
        for (sequence, tokens, _), start in zip(feeds, starts, strict=True):
            for edit in sequence.edits:
                if edit.site not in rewrites:
                    rewrites[edit.site] = BatchedEdit.idle(
                        sum(len(feed.tokens) for feed in feeds), self.sites[edit.site]
                    )
                rewrites[edit.site].include(edit, top, range(start, start + len(tokens)))
            top += len(tokens)
        return rewrites

    def project(self, hidden: Floats, draft: bool = False) -> list[Logits]:
        """A draft's have no sums."""
        if len(hidden) <= MAX_ROWS:
            return self._project(hidden, draft)
        return [row for i in range(0, len(hidden), MAX_ROWS) for row in self._project(hidden[i : i + MAX_ROWS], draft)]

    def normalize(self, residual: Floats) -> Floats:
        """The final norm, which turns rows of the residual stream into hidden states."""
        return np.concatenate([self._normalize(residual[i : i + MAX_ROWS]) for i in range(0, len(residual), MAX_ROWS)])

    def free_memory(self) -> int:
        """The bytes that are free where the KV cache is kept."""
        return resources.free_memory()

    def check_weights(self) -> None:  # noqa: B027 (only a back end with a copy on disk has anything to check)
        """Raise an error if the weights have been damaged since they were read from the checkpoint."""

    @abstractmethod
    def rows(self, matrix: MatrixName, ids: list[int]) -> Floats:
        """Rows of one of the decoder's lookup tables, or of its output projection, as they are stored."""

    @abstractmethod
    def vector(self, name: VectorName) -> Floats:
        """Of those that lead from the stream to the logits. The head's bias is empty if there is none."""

    @abstractmethod
    def after_fork(self) -> None:
        """Get ready to work in a forked child, or raise an error."""

    @abstractmethod
    def _forward(
        self, feeds: list[AllocatedFeed], sites: Collection[str], rewrites: dict[str, BatchedEdit], draft: bool
    ) -> tuple[Floats, dict[str, Floats]]:
        """The hidden states, which need last only until the next call, and the sites' values."""

    @abstractmethod
    def _project(self, hidden: Floats, draft: bool) -> list[Logits]: ...

    @abstractmethod
    def _normalize(self, residual: Floats) -> Floats: ...

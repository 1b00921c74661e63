"""The two kinds of draft model: a quantised copy of the model itself, and a separate, smaller model."""

from typing import NamedTuple, Protocol

import numpy as np

from unembed.arrays import common_prefix_length
from unembed.backends.base import MAX_ROWS, Backend, Feed
from unembed.backends.logits import Logits
from unembed.backends.pages import KVSequence

MAX_SPECULATING_SEQUENCES = 8  # A larger batch is bound by arithmetic, which proposals only add to.
# A separate model sees only the start and the end of a long text, so that its prefill and its KV cache stay small.
_SINK_TOKENS = 4  # Attention needs these first tokens, whatever they are (Xiao et al., 2023).
_RECENT_TOKENS = 256  # It sees at least this many of the last tokens,
_WINDOW_STEP = 512  # and starts again from those whenever the text has grown by this many.


class DraftInput(NamedTuple):
    """A text, with the proposals that follow it so far, and the exact model's KV cache for it."""

    ids: list[int]
    proposals: list[int]
    kv: KVSequence


class Draft(Protocol):
    # Until they are measured, these are taken to be a pass's time as a share of an exact one's, and the chance that a
    # token is accepted, overall and by the margin that it was drawn with.
    prior_share: float
    prior_rate: float
    prior_rates_by_margin: tuple[float, ...]

    def logits(self, texts: list[DraftInput]) -> list[Logits]:
        """Return the logits after each text's proposals. This may leave more tokens in the texts' KV caches."""


class SelfDraft:
    """The backend's quantised copy of its model, which appends its own keys and values to the exact KV cache."""

    prior_share = 0.3
    prior_rate = 0.92
    prior_rates_by_margin: tuple[float, ...] = (0.6, 0.78, 0.88, 0.94, 0.99, 0.99, 0.99)

    def __init__(self, backend: Backend) -> None:
        self._backend = backend

    def logits(self, texts: list[DraftInput]) -> list[Logits]:
        feeds = [Feed(kv, ids[len(kv) :] + proposals[max(0, len(kv) - len(ids)) :]) for ids, proposals, kv in texts]
        self._backend.forward(feeds, draft=True)
        return self._backend.project(np.array([text.kv.last_hidden for text in texts]), draft=True)


class SeparateDraft:
    """A smaller model with the same vocabulary, and a KV cache of its own. It runs as its self-draft if it has one."""

    prior_share = 0.1
    prior_rate = 0.7
    prior_rates_by_margin: tuple[float, ...] = (0.32, 0.35, 0.44, 0.48, 0.7, 0.85, 0.98)  # SmolLM2-135M for 1.7B

    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self._sequences: list[KVSequence] = []  # The least recently used comes first.
        self._recent_tokens = min(_RECENT_TOKENS, backend.spec.max_positions // 4)
        self._window_step = min(_WINDOW_STEP, backend.spec.max_positions // 2)

    def _window(self, ids: list[int]) -> list[int]:
        dropped = max(0, len(ids) - self._recent_tokens) // self._window_step * self._window_step
        return ids[:_SINK_TOKENS] + ids[_SINK_TOKENS + dropped :]

    def _sequence_for(self, ids: list[int], taken: list[KVSequence]) -> KVSequence:
        """Return the KV sequence that shares the most with `ids`, cut back to where it can go on towards them."""
        shared = {each: common_prefix_length(each.tokens, ids) for each in self._sequences if each not in taken}
        best = max(shared, key=shared.__getitem__, default=None)
        if best is None:
            best = KVSequence()
        else:
            self._sequences.remove(best)
            best.truncate(min(shared[best], len(ids) - 1))
            best.truncate(best.resumable)
        self._sequences = [*self._sequences, best][-MAX_SPECULATING_SEQUENCES:]
        return best

    def logits(self, texts: list[DraftInput]) -> list[Logits]:
        backend = self._backend
        sequences: list[KVSequence] = []
        feeds = []
        for text in texts:
            ids = self._window(text.ids)
            accepted = len(ids)
            ids += text.proposals
            sequences.append(kv := self._sequence_for(ids, sequences))
            missing = [min(token, backend.spec.vocab - 1) for token in ids[len(kv) :]]  # Padding can differ.
            # A long text catches up alone, and then shares a pass with the others.
            while count := min(MAX_ROWS, max(0, len(missing) - MAX_ROWS // MAX_SPECULATING_SEQUENCES)):
                self._forward([Feed(kv, missing[:count])])
                del missing[:count]
            feeds.append(Feed(kv, missing, save_states_at=[accepted]))
        self._forward(feeds)
        return backend.project(np.array([kv.last_hidden for kv in sequences]), draft=backend.has_draft)

    def _forward(self, feeds: list[Feed]) -> None:
        """Run a pass. A hybrid model keeps its recurrent states from `save_states_at` on, to go back to one."""
        earlier = [feed.sequence.states or {} for feed in feeds]
        self._backend.forward(feeds, draft=self._backend.has_draft)
        for (kv, _, save_states_at, _), states in zip(feeds, earlier, strict=True):
            if kv.states is not None:
                oldest = min(save_states_at, default=len(kv))
                kv.states = {length: state for length, state in (states | kv.states).items() if length >= oldest}

"""The engine's record of how much of one sequence has been computed."""

from collections.abc import Collection

import numpy as np

from unembed.arrays import Floats, common_prefix_length
from unembed.backends.pages import PAGE_TOKENS, KVSequence
from unembed.engine.requests import ForwardRequest, ForwardResult, Proposals


def state_save_points(length: int) -> set[int]:
    """Return the lengths at which a prefill of `length` tokens should save a hybrid model's recurrent state.

    They are page boundaries that thin out towards the start, so that going back by some number of tokens
    recomputes at most a few times that number.
    """
    strides = [PAGE_TOKENS << power for power in range((length // PAGE_TOKENS).bit_length())]
    return {length // stride * stride - back for stride in strides for back in (0, stride)} - {0}


class SequenceState:
    """A ForwardRequest in progress. It takes over the `previous` request's KV cache, as far as their ids agree."""

    def __init__(self, request: ForwardRequest, previous: KVSequence | None) -> None:
        self.request = request
        self._first_wanted = len(request.ids) - request.wanted
        # Hidden states are cached with their pages, but activations at sites have to be computed again.
        self.max_cached = self._first_wanted if request.sites else len(request.ids)
        self.reset()
        if previous is not None and previous.edits == request.edits:
            previous.truncate(min(common_prefix_length(previous.tokens, self.ids), self.max_cached))
            self.reuse(previous)
        # An accepted branch left nothing in the KV cache, and so is run again along with the token after it.
        most_new_ids = 2 if request.hook else 1
        self.is_decoding = len(self.kv) > 0 and 0 < self.uncomputed <= most_new_ids  # Otherwise it is in prefill.

    def reset(self) -> None:
        """Give up the KV cache and everything that has been computed."""
        self.propose(Proposals([], {}))
        self.kv = KVSequence(self.request.edits)
        self.is_decoding = False
        self._shared_length = 0  # Another sequence is known to share this many tokens.
        self._activations: dict[str, list[Floats]] = {site: [] for site in self.request.sites}

    def propose(self, proposals: Proposals) -> None:
        """Have these run after the request's ids, in place of any earlier proposals."""
        self._proposals = proposals
        self.ids = self.request.ids + proposals.ids if proposals.ids else self.request.ids
        self.branches = {len(self.request.ids) + index: token for index, token in proposals.branches.items()}

    def reuse(self, prefix: KVSequence) -> None:
        """Continue from a computed prefix of the ids, if it is longer than what has been computed so far."""
        if len(prefix) < len(self.ids):
            self._shared_length = max(self._shared_length, len(prefix))
            prefix.truncate(prefix.resumable)  # A hybrid model can continue only from a saved recurrent state.
        if len(prefix) > len(self.kv):
            self.kv = prefix

    @property
    def uncomputed(self) -> int:
        return len(self.ids) - len(self.kv)

    def save_points(self) -> Collection[int]:
        """Return the lengths at which to save a recurrent state, because a later request may continue from them."""
        if self.is_decoding:
            return range(len(self.request.ids), len(self.ids))  # The next request may keep any of the appended ids.
        return {self._shared_length, *state_save_points(len(self.ids))} if self.request.cacheable else ()

    def keep_activations(self, activations: dict[str, Floats], row_start: int, rows: int) -> None:
        """Copy the wanted activations out of a forward pass in which this sequence had `rows` from `row_start` on."""
        for site, kept in self._activations.items():
            unwanted = max(0, self._first_wanted - (len(self.kv) - rows))
            kept.append(activations[site][row_start + unwanted : row_start + rows].copy())

    def result(self) -> ForwardResult:
        sites = {site: np.concatenate(rows) for site, rows in self._activations.items()}
        hidden = self.kv.hidden(self._first_wanted)
        ids, branches = self._proposals
        proposed = [tuple(ids[: index + 1]) for index in range(len(ids))]
        if branches:
            hidden = np.concatenate([hidden, self.kv.branch_hidden])
            proposed += [(*ids[:index], token) for index, token in branches.items()]
        return ForwardResult(hidden, sites, proposed)

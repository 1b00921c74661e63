"""The engine's record of one sequence."""

from collections.abc import Collection

import numpy as np

from unembed.arrays import Floats, common_prefix_length
from unembed.backends.pages import PAGE_TOKENS, KVSequence
from unembed.engine.requests import ForwardRequest, ForwardResult


class SequenceState:
    """A Read under way. It takes over the sequence of the job's last one, as far as their ids agree."""

    def __init__(self, request: ForwardRequest, earlier: KVSequence | None) -> None:
        self.request = request
        self.ids = request.ids
        self.first_wanted = len(self.ids) - request.wanted
        # Hidden states are kept with their pages, but the values of sites have to be computed again.
        self.reusable = self.first_wanted if request.sites else len(self.ids)
        self.preempt()
        if earlier is not None and earlier.edits == request.edits:
            earlier.truncate(min(common_prefix_length(earlier.tokens, self.ids), self.reusable))
            self.adopt(earlier)
        self.is_next_token = len(self.sequence) > 0 and self.missing == 1  # as opposed to a prompt

    def preempt(self) -> None:
        self.ids = self.request.ids
        self.sequence = KVSequence(self.request.edits)
        self.is_next_token = False
        self._fork = 0  # how far it is known to agree with some other text
        self._site_rows: dict[str, list[Floats]] = {site: [] for site in self.request.sites}

    def adopt(self, sequence: KVSequence) -> None:
        """Go on from this start of the ids, if it is further on. A carried state is replayed from its snapshot."""
        if len(sequence) < len(self.ids):
            self._fork = max(self._fork, len(sequence))
            sequence.truncate(sequence.resumable)
        if len(sequence) > len(self.sequence):
            self.sequence = sequence

    def stops(self) -> Collection[int]:
        """The lengths that it, or a later call, is likely to want to go on from."""
        if self.is_next_token:
            return range(len(self.request.ids), len(self.ids))  # any guess may be the first that is wrong
        return {self._fork, *landmarks(len(self.ids))} if self.request.cacheable else ()

    @property
    def missing(self) -> int:
        return len(self.ids) - len(self.sequence)

    def keep_sites(self, values: dict[str, Floats], top: int, count: int) -> None:
        """After a pass, in which this reading had `count` rows from `top` on."""
        first_fed = len(self.sequence) - count
        unwanted = max(0, self.first_wanted - first_fed)
        for site, kept in self._site_rows.items():
            kept.append(values[site][top + unwanted : top + count].copy())

    def reply(self) -> ForwardResult:
        sites = {site: np.concatenate(rows) for site, rows in self._site_rows.items()}
        return ForwardResult(self.sequence.hidden(self.first_wanted), sites, guesses=self.ids[len(self.request.ids) :])


def landmarks(length: int) -> set[int]:
    """Page ends that thin out away from the end, so that going back some way replays at most a few times as far."""
    steps = [PAGE_TOKENS << power for power in range((length // PAGE_TOKENS).bit_length())]
    return {length // step * step - back for step in steps for back in (0, step)} - {0}

"""The engine's part in speculative decoding, which gathers a batch's proposals and runs the draft model for them."""

from time import perf_counter

import numpy as np

from unembed.backends.base import Backend, Feed
from unembed.backends.logits import Logits
from unembed.engine.cost_model import SpeculationCostModel
from unembed.engine.sequence import SequenceState

MAX_SPECULATING_SEQUENCES = 8  # A larger batch is bound by arithmetic, which proposals only add to.


class Speculator:
    """A speculator adds proposed tokens to decode steps, and keeps what it learns of the model's speed."""

    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self._cost_models: dict[int, SpeculationCostModel] = {}  # There is one for each size of batch.
        # A hybrid model saves a recurrent state for each proposal, which would be too much memory for several texts.
        self._max_batch_size = 1 if backend.state_bytes else MAX_SPECULATING_SEQUENCES

    def extend(self, batch: dict[SequenceState, int]) -> SpeculationCostModel | None:
        """Add proposals to the batch if it is a decode step, and then return the cost model that needs its time."""
        size = len(batch)
        can_speculate = size <= self._max_batch_size and all(sequence.is_decoding for sequence in batch)
        if not (can_speculate and any(sequence.request.propose for sequence in batch)):
            return None
        if size not in self._cost_models:
            self._cost_models[size] = SpeculationCostModel(size)
        for sequence, proposals in self._propose(list(batch), self._cost_models[size]).items():
            if proposals:
                sequence.ids = sequence.request.ids + proposals
                batch[sequence] += len(proposals)
        return self._cost_models[size]

    def _propose(self, sequences: list[SequenceState], costs: SpeculationCostModel) -> dict[SequenceState, list[int]]:
        """Run the sequences' proposers in step, with one draft pass for all that ask for logits, while that pays."""
        costs.start_step()
        proposers = {sequence: sequence.request.propose(costs) for sequence in sequences if sequence.request.propose}
        proposals = {}
        drafts: dict[SequenceState, Logits | None] = dict.fromkeys(proposers)
        try:
            while True:
                began = perf_counter()
                feeds = {}
                for sequence, logits in drafts.items():
                    proposer = proposers[sequence]
                    try:
                        proposals[sequence] = next(proposer) if logits is None else proposer.send(logits)
                        drafted = len(sequence.kv) - (len(sequence.ids) - 1)
                        feeds[sequence] = Feed(sequence.kv, [sequence.ids[-1], *proposals[sequence]][drafted:])
                    except StopIteration as end:
                        proposals[sequence] = end.value
                if not (feeds and costs.draft_pass_pays):
                    return proposals
                drafts = dict(zip(feeds, self._draft_logits(list(feeds.values())), strict=True))
                costs.record_draft_pass(perf_counter() - began)
        finally:
            for sequence in sequences:  # Drop what the draft model appended.
                sequence.kv.truncate(len(sequence.ids) - 1)

    def _draft_logits(self, feeds: list[Feed]) -> list[Logits]:
        """Run the draft model, a quantised copy that appends its own keys and values to the exact model's KV cache."""
        self._backend.forward(feeds, draft=True)
        return self._backend.project(np.array([feed.sequence.last_hidden for feed in feeds]), draft=True)

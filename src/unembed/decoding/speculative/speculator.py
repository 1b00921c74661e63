"""The engine's decode hook, which gathers every sequence's proposals and runs the draft model for them together."""

from dataclasses import dataclass
from time import perf_counter
from weakref import WeakKeyDictionary

import numpy as np

from unembed.backends.base import Backend, Feed
from unembed.backends.logits import Logits
from unembed.backends.pages import KVSequence
from unembed.decoding.speculative.cost_model import SpeculationCostModel
from unembed.decoding.speculative.proposer import Proposer
from unembed.engine.requests import ForwardRequest

MAX_SPECULATING_SEQUENCES = 8  # A larger batch is bound by arithmetic, which proposals only add to.


@dataclass(slots=True, kw_only=True)
class SpeculativeRequest(ForwardRequest):
    """A request for the next token, and for as many proposed ones as pay. Its `hook` must be a Speculator."""

    proposer: Proposer
    max_length: int  # The text mustn't get longer than this, even if every proposal is accepted.


def _draft_logits(backend: Backend, feeds: list[Feed]) -> list[Logits]:
    """Run the draft model, a quantised copy that appends its own keys and values to the exact model's KV cache."""
    backend.forward(feeds, draft=True)
    return backend.project(np.array([feed.sequence.last_hidden for feed in feeds]), draft=True)


class Speculator:
    """The DecodeHook of one model. It keeps what has been learned about the model's speed from call to call."""

    def __init__(self) -> None:
        self._cost_models: dict[int, SpeculationCostModel] = {}  # There is one for each size of batch.
        self._active: SpeculationCostModel | None = None

    def before_decode(self, backend: Backend, batch: list[tuple[ForwardRequest, KVSequence]]) -> list[list[int]]:
        """Return the proposed tokens of each request in the batch."""
        size = len(batch)
        proposals: list[list[int]] = [[] for _ in batch]
        # A hybrid model saves a recurrent state for each proposal, which would be too much memory for several texts.
        if size > (1 if backend.state_bytes else MAX_SPECULATING_SEQUENCES):
            self._active = None
            return proposals
        if size not in self._cost_models:
            self._cost_models[size] = SpeculationCostModel(size)
        costs = self._active = self._cost_models[size]
        costs.start_step()
        rounds = {
            i: request.proposer.propose(costs, request.max_length)
            for i, (request, _) in enumerate(batch)
            if isinstance(request, SpeculativeRequest)
        }
        drafts: dict[int, Logits | None] = dict.fromkeys(rounds)
        try:
            while True:
                began = perf_counter()
                feeds = {}
                for i, logits in drafts.items():
                    request, kv = batch[i]
                    try:
                        proposals[i] = next(rounds[i]) if logits is None else rounds[i].send(logits)
                        drafted = len(kv) - (len(request.ids) - 1)
                        feeds[i] = Feed(kv, [request.ids[-1], *proposals[i]][drafted:])
                    except StopIteration as end:
                        proposals[i] = end.value
                if not (feeds and costs.draft_pass_pays):
                    return proposals
                drafts = dict(zip(feeds, _draft_logits(backend, list(feeds.values())), strict=True))
                costs.record_draft_pass(perf_counter() - began)
        finally:
            for request, kv in batch:  # Drop what the draft model appended.
                kv.truncate(len(request.ids) - 1)

    def after_decode(self, seconds: float) -> None:
        if self._active:
            self._active.record_verification(seconds)


_SPECULATORS = WeakKeyDictionary[Backend, Speculator]()


def speculator_for(backend: Backend) -> Speculator:
    """Return the Speculator that all of a backend's texts share, which lives as long as the backend."""
    return _SPECULATORS.setdefault(backend, Speculator())

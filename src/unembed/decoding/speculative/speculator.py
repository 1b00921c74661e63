"""The engine's decode hook, which gathers every sequence's proposals and runs the draft model for them together."""

import logging
from dataclasses import dataclass
from time import perf_counter

from unembed.backends.base import Backend
from unembed.backends.logits import Logits
from unembed.backends.pages import KVSequence
from unembed.decoding.speculative.cost_model import SpeculationCostModel
from unembed.decoding.speculative.drafts import MAX_SPECULATING_SEQUENCES, Draft, DraftInput
from unembed.decoding.speculative.proposer import Proposer
from unembed.engine.requests import ForwardRequest, Proposals
from unembed.errors import UnembedError

log = logging.getLogger(__name__)


@dataclass(slots=True, kw_only=True)
class SpeculativeRequest(ForwardRequest):
    """A request for the next token, and for as many proposed ones as pay. Its `hook` must be a Speculator."""

    proposer: Proposer
    max_length: int  # The text mustn't get longer than this, even if every proposal is accepted.


class Speculator:
    """The DecodeHook of one model. It keeps what has been learned about the model's speed from call to call."""

    def __init__(self, draft: Draft | None) -> None:
        self.draft = draft
        self._cost_models: dict[int, SpeculationCostModel] = {}  # There is one for each size of batch.
        self._active: SpeculationCostModel | None = None

    def before_decode(self, backend: Backend, batch: list[tuple[ForwardRequest, KVSequence]]) -> list[Proposals]:
        """Return the proposals of each request in the batch."""
        size = len(batch)
        # A hybrid model saves a recurrent state for each proposal, which would be too much memory for several texts.
        if size > (1 if backend.state_bytes else MAX_SPECULATING_SEQUENCES):
            self._active = None
            return [Proposals([], {})] * size
        if size not in self._cost_models:
            share = self.draft.prior_share if self.draft else 1
            self._cost_models[size] = SpeculationCostModel(size, share, backend.tile_rows)
        costs = self._active = self._cost_models[size]
        costs.start_step(sum(len(request.ids) - len(kv) for request, kv in batch))
        lengths = [len(kv) for _, kv in batch]
        try:
            proposed = self._propose(costs, batch)
        finally:
            for (_, kv), length in zip(batch, lengths, strict=True):  # Drop what the draft model appended.
                kv.truncate(length)
        proposals = []
        for (request, _), ids in zip(batch, proposed, strict=True):
            branches = {}
            if isinstance(request, SpeculativeRequest) and not backend.state_bytes:  # A recurrent state can't branch.
                branches = request.proposer.branches(costs)
            proposals.append(Proposals(ids, branches))
        return proposals

    def _propose(self, costs: SpeculationCostModel, batch: list[tuple[ForwardRequest, KVSequence]]) -> list[list[int]]:
        """Run each request's proposer, with one draft pass at a time for all that want one."""
        proposals: list[list[int]] = [[] for _ in batch]
        rounds = {
            i: request.proposer.propose(costs, request.max_length)
            for i, (request, _) in enumerate(batch)
            if isinstance(request, SpeculativeRequest)
        }
        drafts: dict[int, Logits | None] = dict.fromkeys(rounds)
        try:
            while True:
                began = perf_counter()
                texts = {}
                for i, logits in drafts.items():
                    request, kv = batch[i]
                    try:
                        proposals[i] = next(rounds[i]) if logits is None else rounds[i].send(logits)
                        texts[i] = DraftInput(request.ids, proposals[i], kv)
                    except StopIteration as end:
                        proposals[i] = end.value
                if not (texts and self.draft and costs.draft_pass_pays):
                    return proposals
                drafts = dict(zip(texts, self.draft.logits(list(texts.values())), strict=True))
                costs.record_draft_pass(perf_counter() - began)
        except UnembedError as error:
            log.warning("Going on without the draft model, which only adds speed. %s", error)
            self.draft = None
            return proposals

    def after_decode(self, seconds: float) -> None:
        if self._active:
            self._active.record_verification(seconds)

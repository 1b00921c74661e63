"""The proposer, which picks one text's next few tokens for the exact model to verify.

A proposal is the only token that a constraint allows, or else comes from prompt lookup or from the draft model.
The draft model's logits are sampled with the same noise as the exact model's, so that the two usually agree.
Where they don't, the draft's runner-up is often right, so a spare row can verify that too, as a branch.
"""

from bisect import bisect
from collections.abc import Generator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from unembed.backends.logits import Logits
from unembed.decoding.logits_processor import LogitsProcessor
from unembed.decoding.speculative.cost_model import SpeculationCostModel
from unembed.decoding.speculative.drafts import Draft
from unembed.decoding.speculative.prompt_lookup import PromptLookup
from unembed.decoding.top_k import TopK
from unembed.errors import UnembedError

MAX_PROPOSED_TOKENS = 11  # With the token before them, these fill a tile on AVX-512. Each may also have a branch.
# A drafted token that only just won its draw is often rejected, so acceptance is tracked by the draw's margin.
_MARGIN_BOUNDS = (0.2, 0.35, 0.6, 1.0, 2.0, 4.0)
# A longer match is likelier to go on, so prompt lookup's acceptance is tracked by the match's length.
_LENGTH_BOUNDS = (2, 3, 4, 6, 10)
_PRIOR_RATES_BY_LENGTH = (0.22, 0.45, 0.58, 0.62, 0.75, 0.92)
_PRIOR_RUNNER_UP_RATE = 0.5  # This is the chance that the runner-up is right, given that the drafted token isn't.
_SKIP_DRAFT_CHANCE = 0.7  # The draft model isn't asked where another proposal is at least this likely.
_IDLE_DRAFT_CREDIT = 0.03  # A step without the draft model counts as this much of a success, so that it is tried again.


@dataclass
class _AcceptanceRate:
    """A moving average that starts from a prior `value`, which counts for `weight` observations."""

    value: float
    weight: float = 8

    def add(self, accepted: bool, weight: float = 1.0) -> None:
        self.weight = min(self.weight + weight, 40)
        self.value += (accepted - self.value) * weight / self.weight


class _Proposal(NamedTuple):
    token: int
    rate: _AcceptanceRate | None  # A drafted token comes with its margin's rate.
    runner_up: int | None
    rejection_chance: float  # This is the chance that it is the first proposal to be rejected.


class Proposer:
    """Propose tokens for one text. `tokens` is the text's own list, to which the caller appends what it accepts."""

    def __init__(self, processor: LogitsProcessor, seed: int, tokens: list[int], draft: Draft | None) -> None:
        self._processor = processor
        self._seed = seed
        self._tokens = tokens
        self._has_draft = draft is not None
        self._with_proposals: list[int] = []  # This is kept between steps, since copying a long text is slow.
        self._proposals_start = 0
        self._lookup: PromptLookup | None = None
        self._rates_by_length = [_AcceptanceRate(rate, 4) for rate in _PRIOR_RATES_BY_LENGTH]
        self._rates_by_margin = [_AcceptanceRate(rate) for rate in draft.prior_rates_by_margin] if draft else []
        self._draft_rate = _AcceptanceRate(draft.prior_rate if draft else 0)
        self._runner_up_rate = _AcceptanceRate(_PRIOR_RUNNER_UP_RATE)
        self._proposals: list[_Proposal] = []

    def _update_rates(self) -> PromptLookup:
        """Learn from the tokens that were sampled since the last proposals, and return the lookup after them."""
        lookup = self._lookup or PromptLookup.of(self._tokens)
        sampled = self._tokens[len(lookup.text) :]
        if not any(proposal.rate for proposal in self._proposals):
            self._draft_rate.add(True, _IDLE_DRAFT_CREDIT)
        for (proposal, rate, runner_up, _), token in zip(self._proposals, sampled, strict=False):
            if rate:
                rate.add(proposal == token)
                self._draft_rate.add(proposal == token)
            if proposal != token:
                if runner_up is not None:
                    self._runner_up_rate.add(runner_up == token)
                break
        for token in sampled:
            if lookup.length:
                self._rates_by_length[bisect(_LENGTH_BOUNDS, lookup.length)].add(token == lookup.next_token)
            lookup = lookup.after(token)
        self._lookup = lookup
        self._proposals = []
        return lookup

    def _propose_without_draft(self, tokens: list[int], lookup: PromptLookup) -> tuple[int, float]:
        """Return a token from the constraint or from prompt lookup, and its chance of being accepted."""
        allowed = self._processor.allowed(tokens)
        if allowed is not None and np.count_nonzero(allowed) == 1:
            return int(allowed.argmax()), 1.0
        token = lookup.next_token
        if lookup.length and token < self._processor.tokenizer.size and (allowed is None or allowed[token]):
            return token, self._rates_by_length[bisect(_LENGTH_BOUNDS, lookup.length)].value
        return 0, 0.0

    def _draw(self, logits: Logits, tokens: list[int]) -> tuple[int, int | None, float]:
        """Return the token that the draft model samples, any runner-up, and the margin between them."""
        ranked = TopK(logits.row, logits.best)
        token, _, margin, runner_up = self._processor.process(ranked, tokens).draw(self._seed, len(tokens))
        if runner_up is None and len(logits.best) > 1 and logits.best[0] == token:  # The filters left no other.
            second = int(logits.best[1])
            margin = ranked.peak - logits.row.item(second)
            runner_up = second if second < self._processor.tokenizer.size else None
        return token, runner_up, margin

    def propose(self, costs: SpeculationCostModel, max_length: int) -> Generator[list[int], Logits, list[int]]:
        """Return as many proposals as pay, leaving room for one more token within `max_length`.

        To get the draft model's logits, this yields the proposals so far. The caller may settle for those instead.
        """
        lookup = self._update_rates()
        start = len(self._tokens)
        tokens = self._with_proposals
        tokens[self._proposals_start :] = self._tokens[self._proposals_start :]
        self._proposals_start = start
        chance_of_all = 1.0
        try:
            while len(tokens) < min(max_length - 1, start + MAX_PROPOSED_TOKENS):
                if self._processor.is_over(tokens):
                    break
                token, chance = self._propose_without_draft(tokens, lookup)
                rate = runner_up = None
                wants_draft = self._has_draft and chance < _SKIP_DRAFT_CHANCE
                if wants_draft and costs.request_draft(chance_of_all * self._draft_rate.value):
                    logits = yield tokens[start:]
                    token, runner_up, margin = self._draw(logits, tokens)
                    rate = self._rates_by_margin[bisect(_MARGIN_BOUNDS, margin)]
                    chance = rate.value
                elif not costs.proposal_pays(chance_of_all * chance):
                    break
                self._proposals.append(_Proposal(token, rate, runner_up, chance_of_all * (1 - chance)))
                chance_of_all *= chance
                costs.record_proposal(chance_of_all, is_drafted=rate is not None)
                tokens.append(token)
                lookup = lookup.after(token)
        except UnembedError:  # If the error is real, the exact model will raise it too.
            self._has_draft = False
        return tokens[start:]

    def branches(self, costs: SpeculationCostModel) -> dict[int, int]:
        """Return the runners-up that pay for a row, by the index of the proposal that each would replace."""
        branches: dict[int, int] = {}
        for index, proposal in sorted(enumerate(self._proposals), key=lambda pair: -pair[1].rejection_chance):
            chance = proposal.rejection_chance * self._runner_up_rate.value
            if not costs.proposal_pays(chance):
                break
            if proposal.runner_up is not None:
                costs.record_proposal(chance, is_drafted=True)
                branches[index] = proposal.runner_up
        return branches

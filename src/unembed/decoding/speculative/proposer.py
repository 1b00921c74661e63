"""The proposer, which picks one text's next few tokens for the exact model to verify.

A proposal is the only token that a constraint allows, or else comes from prompt lookup or from the draft model.
The draft model's logits are sampled with the same noise as the exact model's, so that the two usually agree.
"""

import math
from bisect import bisect
from collections.abc import Generator
from dataclasses import dataclass

import numpy as np

from unembed.backends.logits import Logits
from unembed.decoding.logits_processor import LogitsProcessor
from unembed.decoding.speculative.cost_model import SpeculationCostModel
from unembed.decoding.speculative.drafts import Draft
from unembed.decoding.speculative.prompt_lookup import PromptLookup
from unembed.decoding.top_k import TopK
from unembed.errors import UnembedError

MAX_PROPOSED_TOKENS = 11  # With the token before them, these fill the tallest tile of the CPU kernels' matmul.
# A drafted token that only just won its draw is often rejected, so acceptance is tracked by the draw's margin.
_MARGIN_BOUNDS = (0.2, 0.35, 0.6, 1.0, 2.0, 4.0)
# A longer match is likelier to go on, so prompt lookup's acceptance is tracked by the match's length.
_LENGTH_BOUNDS = (2, 3, 4, 6, 10)
_PRIOR_RATES_BY_LENGTH = (0.22, 0.45, 0.58, 0.62, 0.75, 0.92)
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
        self._proposals: list[tuple[int, _AcceptanceRate | None]] = []  # A drafted token comes with its margin's rate.

    def _update_rates(self) -> PromptLookup:
        """Learn from the tokens that were sampled since the last proposals, and return the lookup after them."""
        lookup = self._lookup or PromptLookup.of(self._tokens)
        sampled = self._tokens[len(lookup.text) :]
        if not any(rate for _, rate in self._proposals):
            self._draft_rate.add(True, _IDLE_DRAFT_CREDIT)
        for (proposal, rate), token in zip(self._proposals, sampled, strict=False):
            if rate:
                rate.add(proposal == token)
                self._draft_rate.add(proposal == token)
            if proposal != token:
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

    def _draw(self, logits: Logits, tokens: list[int]) -> tuple[int, float]:
        """Return the token that the draft model samples, and by how much it beats the runner-up."""
        ranked = TopK(logits.row, logits.best)
        token, _, margin = self._processor.process(ranked, tokens).draw(self._seed, len(tokens))
        if margin == math.inf and len(logits.best) > 1 and logits.best[0] == token:  # The filters left no other.
            margin = ranked.peak - logits.row.item(logits.best[1])
        return token, margin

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
                rate = None
                wants_draft = self._has_draft and chance < _SKIP_DRAFT_CHANCE
                if wants_draft and costs.request_draft(chance_of_all * self._draft_rate.value):
                    logits = yield tokens[start:]
                    token, margin = self._draw(logits, tokens)
                    rate = self._rates_by_margin[bisect(_MARGIN_BOUNDS, margin)]
                    chance = rate.value
                elif not costs.proposal_pays(chance_of_all * chance):
                    break
                chance_of_all *= chance
                costs.record_proposal(chance_of_all, is_drafted=rate is not None)
                self._proposals.append((token, rate))
                tokens.append(token)
                lookup = lookup.after(token)
        except UnembedError:  # If the error is real, the exact model will raise it too.
            self._has_draft = False
        return tokens[start:]

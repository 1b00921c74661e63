"""The model's own distribution over the next token: the softmax of one row of logits."""

import math

import numpy as np

from unembed.arrays import Floats, Ints
from unembed.backends.logits import Logits
from unembed.decoding.top_k import TopK
from unembed.errors import NotFinite
from unembed.results.candidates import Candidate
from unembed.text.tokenizer import Tokenizer


class Distribution:
    """Probabilities, ranks and entropy, before any sampler setting is applied."""

    def __init__(self, logits: Logits, tokenizer: Tokenizer) -> None:
        if not math.isfinite(logits.peak + logits.total) or not logits.total:
            raise NotFinite(
                "The model's logits are not finite: its weights overflow or are damaged, or any steering is too strong."
            )
        self._tokenizer = tokenizer
        self.ranked = TopK(logits.row, logits.best)
        self.log_total = logits.peak + math.log(logits.total)  # A log-probability is the logit minus this.
        self.entropy = max(0.0, math.log(logits.total) - logits.weighted / logits.total)  # This is in nats.

    @property
    def logits(self) -> Floats:
        return np.asarray(self.ranked.scores)

    def divergence(self, other: Distribution, size: int) -> float:
        """Return KL(self ‖ other) in nats, where each is the softmax of only its first `size` logits."""
        own, theirs = (logits - logits.max() for logits in (self.logits[:size], other.logits[:size]))
        weights = np.exp(own)
        own_total, their_total = float(weights.sum()), float(np.exp(theirs).sum())
        return max(0.0, float((weights * (own - theirs)).sum()) / own_total + math.log(their_total / own_total))

    def logprob(self, token: int) -> float:
        return self.ranked.scores.item(token) - self.log_total

    def total_logprob(self, tokens: Ints) -> float:
        """Return the log of the probability that the next token is one of these."""
        logits = self.ranked.scores.take(tokens)
        return float(logits.max()) + math.log(np.exp(logits - logits.max()).sum()) - self.log_total

    def candidate(self, token: int) -> Candidate:
        return Candidate(token, *self._tokenizer.piece(token), self.logprob(token))

    def top_ids(self, count: int) -> list[int]:
        ids: list[int] = self.ranked.best_first(count)[:count].tolist()
        return ids

    def top(self, count: int) -> list[Candidate]:
        return [self.candidate(token) for token in self.top_ids(count)]

    def rank(self, token: int) -> int:
        """Return the token's rank, counted from 1. Equal logits rank in the order of their ids."""
        if token in (best := self.ranked.best_first(0).tolist()):
            return 1 + int(best.index(token))
        logits = self.logits
        logit = logits[token]
        return 1 + int(np.count_nonzero(logits[:token] >= logit) + np.count_nonzero(logits[token:] > logit))

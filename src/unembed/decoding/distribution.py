"""The model's own distribution over the next token: the softmax of one row of logits."""

import math
from dataclasses import dataclass

import numpy as np

from unembed.arrays import Floats
from unembed.decoding.ranked import Ranked
from unembed.errors import NotFinite
from unembed.lazy import lazy
from unembed.records import Record
from unembed.text.tokenizer import Tokenizer


@dataclass(slots=True)
class Candidate(Record):
    """A token, and the model's natural-log probability for it before any sampler setting."""

    id: int
    token: str
    bytes: bytes
    logprob: float

    @property
    def prob(self) -> float:
        return math.exp(self.logprob)


class Distribution:
    def __init__(self, logits: Floats, tokenizer: Tokenizer) -> None:
        self.logits = logits
        self._tokenizer = tokenizer
        self.ranked = Ranked(logits)
        peak = self.ranked.peak
        if not math.isfinite(peak):
            raise NotFinite(
                "The model's logits are not finite: its weights overflow or are damaged, or any steering is too strong."
            )
        self._shifted = logits - peak
        self._weights = np.exp(self._shifted)
        self._total = float(self._weights.sum())
        self.log_total = peak + math.log(self._total)

    @lazy
    def entropy(self) -> float:
        """In nats."""
        return max(0.0, math.log(self._total) - float((self._weights * self._shifted).sum()) / self._total)

    def divergence(self, other: "Distribution") -> float:
        """KL(self ‖ other), in nats. Rows that only pad the longer embedding are left out."""
        size = min(len(self.logits), len(other.logits))
        gaps = self._shifted[:size] - other._shifted[:size]
        mean_gap = float((self._weights[:size] * gaps).sum()) / self._total
        return max(0.0, mean_gap + math.log(other._total / self._total))

    def logprob(self, token: int) -> float:
        return float(self.logits[token]) - self.log_total

    def candidate(self, token: int) -> Candidate:
        piece = self._tokenizer.piece(token)
        return Candidate(token, piece.text, piece.bytes, self.logprob(token))

    def top_ids(self, count: int) -> list[int]:
        ids: list[int] = self.ranked.best_first(count)[:count].tolist()
        return ids

    def top(self, count: int) -> list[Candidate]:
        return [self.candidate(token) for token in self.top_ids(count)]

    def rank(self, token: int) -> int:
        """From 1. Equal logits rank in the order of their ids."""
        logit = self.logits[token]
        return 1 + int(np.count_nonzero(self.logits[:token] >= logit) + np.count_nonzero(self.logits[token:] > logit))

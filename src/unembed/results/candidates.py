"""Candidates for the next token."""

import math
from dataclasses import dataclass, field
from typing import ClassVar

from unembed.results.base import OPTIONAL, Record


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


@dataclass(slots=True)
class Prediction(Candidate):
    DERIVED: ClassVar[tuple[str, ...]] = ("prob",)

    logit: float
    rank: int
    sample_prob: float | None = field(default=None, metadata=OPTIONAL)  # after the sampler's settings, if any
    tempered_prob: float | None = field(default=None, metadata=OPTIONAL)  # under the temperature alone, among others
    cut_by: str | None = field(default=None, metadata=OPTIONAL)
    # Without the interventions, if there are any:
    prob_before: float | None = field(default=None, metadata=OPTIONAL)
    rank_before: int | None = field(default=None, metadata=OPTIONAL)

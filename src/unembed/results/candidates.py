"""Candidates for the next token."""

import math
from dataclasses import dataclass
from typing import ClassVar

from unembed.results.base import Cells, FormatToken, Record, cells, token_cells


@dataclass(slots=True)
class Candidate(Record):
    """A token, with the model's natural-log probability for it before any sampler setting."""

    id: int
    token: str
    bytes: bytes
    logprob: float

    @property
    def prob(self) -> float:
        return math.exp(self.logprob)


@dataclass(slots=True)
class Contender(Candidate):
    """A candidate in a draw, which the one with the highest `score` wins. This is the Gumbel-max trick."""

    DERIVED: ClassVar[tuple[str, ...]] = ("score",)

    sample_logprob: float  # after the sampler's settings
    noise: float  # Gumbel noise, which depends only on the seed, the position and the id

    @property
    def score(self) -> float:
        return self.sample_logprob + self.noise


@dataclass(slots=True)
class Prediction(Candidate):
    """A candidate with its logit and its rank, which counts from 1."""

    DERIVED: ClassVar[tuple[str, ...]] = ("prob",)

    logit: float
    rank: int
    sample_prob: float | None = None  # the probability after the sampler's settings, if any were given
    tempered_prob: float | None = None  # the probability under the temperature alone, if there are filters too
    cut_by: str | None = None  # the filter or constraint that removed the token
    # If there are interventions, these are the unmodified model's values.
    prob_before: float | None = None
    rank_before: int | None = None

    def cells(self, format_token: FormatToken) -> Cells:
        row = {"rank": self.rank} | token_cells(self, format_token, "logit", "logprob", "prob")
        if self.sample_prob is not None:
            row |= {"sample_prob": self.sample_prob, "cut_by": self.cut_by}
        return row | cells(self, "prob_before", "rank_before")

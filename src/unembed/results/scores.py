"""The results of scoring. A field that ends in `_before` is the same without the interventions, if there are any."""

import math
from dataclasses import dataclass, field
from typing import Any

from unembed.results.base import OPTIONAL, Record, Result
from unembed.results.candidates import Candidate


@dataclass(slots=True)
class ScoredToken(Candidate):
    rank: int
    top_logprobs: list[Candidate]
    logprob_before: float | None = field(default=None, metadata=OPTIONAL)


@dataclass(slots=True)
class Word(Record):
    word: str
    start: int  # in the text's characters
    end: int
    logprob: float | None  # None if it starts with a token that nothing predicts
    surprisal: float | None  # in bits, and corrected for the space that ends a word, as `logprob` is
    token_surprisal: float | None  # the plain sum over its tokens
    surprisal_before: float | None = field(default=None, metadata=OPTIONAL)


@dataclass(slots=True, repr=False)
class Score(Result):
    model: str
    quantize: str
    logprob: float
    perplexity: float
    bits_per_byte: float
    tokens: list[ScoredToken]
    start_token: str | None
    window: int
    stride: int
    words: list[Word] | None = field(default=None, metadata=OPTIONAL)
    interventions: list[str] | None = field(default=None, metadata=OPTIONAL)
    logprob_before: float | None = field(default=None, metadata=OPTIONAL)
    perplexity_before: float | None = field(default=None, metadata=OPTIONAL)
    row: int | None = field(default=None, compare=False, metadata=OPTIONAL)  # of a batch, from 0
    fields: dict[str, Any] | None = field(default=None, compare=False, metadata=OPTIONAL)  # that row's other keys
    context: str = field(default="", repr=False, compare=False)  # as a picture shows it


@dataclass(slots=True)
class Choice(Record):
    text: str
    logprob: float
    prob: float  # its share among the choices
    tokens: list[ScoredToken]
    normalized: float | None = field(default=None, metadata=OPTIONAL)  # the log-probability a token or a byte
    logprob_before: float | None = field(default=None, metadata=OPTIONAL)
    prob_before: float | None = field(default=None, metadata=OPTIONAL)

    @property
    def merit(self) -> float:
        """What choices are ranked by."""
        return self.logprob if self.normalized is None else self.normalized


@dataclass(slots=True, repr=False)
class Ranking(Result):
    model: str
    quantize: str
    best: str
    choices: list[Choice]  # in the order given
    start_token: str | None
    window: int
    stride: int
    normalize: str | None = field(default=None, metadata=OPTIONAL)
    answer: str | None = field(default=None, metadata=OPTIONAL)  # the choice that is right, if that was given
    correct: bool | None = field(default=None, metadata=OPTIONAL)
    interventions: list[str] | None = field(default=None, metadata=OPTIONAL)
    best_before: str | None = field(default=None, metadata=OPTIONAL)
    row: int | None = field(default=None, compare=False, metadata=OPTIONAL)  # of a batch, from 0
    fields: dict[str, Any] | None = field(default=None, compare=False, metadata=OPTIONAL)  # that row's other keys


def total_logprob(tokens: list[ScoredToken]) -> float:
    return math.fsum(token.logprob for token in tokens)


def perplexity(logprob: float, count: int) -> float:
    return math.exp(min(-logprob / count, 700))  # beyond that, a float overflows

"""The results of scoring a text and of ranking choices."""

import math
from dataclasses import dataclass, field
from typing import Any

from unembed.results.base import (
    FormatToken,
    Record,
    Result,
    Tables,
    cells,
    choice_label,
    columns,
    numbered,
    token_cells,
)
from unembed.results.candidates import Candidate


@dataclass(slots=True)
class ScoredToken(Candidate):
    """A token of a scored text, with its rank (from 1) among all that could have come there."""

    rank: int
    top_logprobs: list[Candidate]
    logprob_before: float | None = None


@dataclass(slots=True)
class Word(Record):
    """A word of a scored text, with its surprisal."""

    word: str
    start: int  # an offset in the text, in characters
    end: int
    logprob: float | None  # None if it starts with a token that nothing predicts
    surprisal: float | None  # in bits, and like `logprob` corrected for the space that ends the word
    token_surprisal: float | None  # the plain sum over its tokens
    surprisal_before: float | None = None
    region: int | None = None  # the index of the region that it is in


@dataclass(slots=True)
class Region(Record):
    """A marked part of a scored text. Its numbers are the sums of its words', or None if one of those has none."""

    text: str
    start: int  # an offset in the text without its marks
    end: int
    word_count: int
    logprob: float | None
    surprisal: float | None
    token_surprisal: float | None
    surprisal_before: float | None = None


@dataclass(slots=True, repr=False)
class Score(Result):
    """How likely a model finds a text, as `Model.score` returns it.

    `logprob` is the natural-log probability of the whole text, and `tokens` has each token's. With `by="word"`, `words`
    has each word's surprisal in bits, and `regions` has their sums over any marked regions.
    `start_token` is the BOS token, if one was put first. A field that ends in
    `_before` is the value without the interventions. `rows(kind)` gives "tokens", "words", "regions" or
    "totals".
    """

    model: str
    quantize: str
    logprob: float
    perplexity: float
    bits_per_byte: float
    tokens: list[ScoredToken]
    start_token: str | None
    window: int
    stride: int
    words: list[Word] | None = None
    regions: list[Region] | None = None
    interventions: list[str] | None = None
    logprob_before: float | None = None
    perplexity_before: float | None = None
    row: int | None = field(default=None, compare=False)  # its input row in a batch, from 0
    fields: dict[str, Any] | None = field(default=None, compare=False)  # that row's other keys
    context: str = field(default="", repr=False, compare=False)  # the text that views show before the tokens

    def _tables(self, format_token: FormatToken) -> Tables:
        rows = (token_cells(token, format_token, "logprob", "rank", "logprob_before") for token in self.tokens)
        totals = cells(self, "logprob", "perplexity", "bits_per_byte") | {"tokens": len(self.tokens)}
        tables: Tables = {
            "tokens": numbered(rows),
            "totals": [totals | cells(self, "logprob_before", "perplexity_before")],
        }
        before = ["surprisal_before"] if self.interventions else []  # as a column even where it is None
        for kind, parts in (("words", self.words), ("regions", self.regions)):
            if parts:
                lines = (part.to_dict() | {name: getattr(part, name) for name in before} for part in parts)
                tables = {kind: numbered(lines)} | tables
        return tables

    def arrays(self) -> dict[str, Any]:
        return columns(self.tokens, ids="id", logprobs="logprob", ranks="rank")


@dataclass(slots=True)
class Choice(Record):
    """One of the continuations that were ranked. `logprob` is the sum over its tokens."""

    text: str
    logprob: float
    prob: float  # normalized so that the choices' add up to 1
    tokens: list[ScoredToken]
    normalized: float | None = None  # the log-probability per token or per byte
    logprob_before: float | None = None
    prob_before: float | None = None

    @property
    def ranking_score(self) -> float:
        """The number that choices are ranked by."""
        return self.logprob if self.normalized is None else self.normalized


@dataclass(slots=True, repr=False)
class Ranking(Result):
    """Continuations of one context ranked by their likelihood, as `Model.rank` returns them.

    `best` is the likeliest one's text, and `choices` has each one's score, in the order given. A field that ends in
    `_before` is the value without the interventions. `rows()` has a row for each choice.
    """

    model: str
    quantize: str
    best: str
    choices: list[Choice]
    start_token: str | None
    window: int
    stride: int
    normalize: str | None = None
    answer: str | None = None  # the choice that is right, if that was given
    correct: bool | None = None
    interventions: list[str] | None = None
    best_before: str | None = None
    row: int | None = field(default=None, compare=False)  # its input row in a batch, from 0
    fields: dict[str, Any] | None = field(default=None, compare=False)  # that row's other keys

    @property
    def best_first(self) -> list[Choice]:
        return sorted(self.choices, key=lambda choice: -choice.ranking_score)

    def _tables(self, format_token: FormatToken) -> Tables:
        labels = [choice_label(choice.text) for choice in self.choices]
        if len(set(labels)) < len(labels):
            labels = [choice.text for choice in self.choices]
        numbers = (
            cells(each, "logprob", "prob", "normalized", "logprob_before", "prob_before") for each in self.choices
        )
        rows = ({"text": format_token(text, text.encode())} | row for text, row in zip(labels, numbers, strict=True))
        best = self.best_first[0]
        totals = {"best": choice_label(best.text)} | cells(best, "prob", "logprob") | cells(self, "correct")
        totals |= {"best_before": choice_label(self.best_before)} if self.best_before else {}
        return {"choices": rows, "totals": [totals]}

    def arrays(self) -> dict[str, Any]:
        return columns(self.choices, logprobs="logprob")


def perplexity(logprob: float, count: int) -> float:
    return math.exp(min(-logprob / count, 700))  # beyond that, a float overflows

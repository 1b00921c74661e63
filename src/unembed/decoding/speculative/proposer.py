"""Guesses a text's next few tokens, for the exact model to check in one pass.

A guess is the token that a constraint forces, or the one that a repeat goes on with, or the draft model's, drawn with
the same noise. Guesses only decide how many positions a pass covers, so they can't change a result, and their number
can follow the clock.
"""

from bisect import bisect
from dataclasses import dataclass

import numpy as np

from unembed.decoding.logits_processor import LogitsProcessor
from unembed.decoding.speculative.prompt_lookup import PromptLookup
from unembed.decoding.top_k import TopK
from unembed.engine.cost_model import SpeculationCostModel
from unembed.engine.requests import Proposing
from unembed.errors import UnembedError

MAX_PROPOSED_TOKENS = 11  # with the token before them, they fill the tallest tile
_MARGINS = (0.2, 0.35, 0.6, 1.0)  # a draft's guess that only just won its draw is often wrong
_FIRST_BY_MARGIN = (0.6, 0.78, 0.88, 0.94, 0.99)
_LENGTHS = (2, 3, 4, 6, 10)  # the longer a repeat, the likelier it goes on
_FIRST_BY_LENGTH = (0.22, 0.45, 0.58, 0.62, 0.75, 0.92)
_SURE = 0.7  # a free guess that is as likely as this isn't worth a draft pass
_HOPE = 0.03  # of a hit, that the draft is credited with in each round without it


@dataclass
class _HitRate:
    """It starts from an estimate, and slowly forgets."""

    value: float
    weight: float = 8

    def add(self, is_hit: bool, weight: float = 1.0) -> None:
        self.weight = min(self.weight + weight, 40)
        self.value += (is_hit - self.value) * weight / self.weight


class Proposer:
    """For one text, whose `tokens` it watches grow. A round of guesses can take them to the `limit` at most."""

    def __init__(self, rules: LogitsProcessor, seed: int, tokens: list[int], has_draft: bool) -> None:
        self._rules = rules
        self._seed = seed
        self._tokens = tokens
        self._with_guesses: list[int] = []
        self._round_start = 0  # where the last round's guesses begin
        self._has_draft = has_draft
        self.limit = 0
        self._repeat: PromptLookup | None = None
        self._by_length = [_HitRate(rate, 4) for rate in _FIRST_BY_LENGTH]
        self._by_margin = [_HitRate(rate) for rate in _FIRST_BY_MARGIN]
        self._draft_hits = _HitRate(0.92)
        self._guesses: list[tuple[int, _HitRate | None]] = []  # the last round's, with the rate of any that was drafted

    def _catch_up(self) -> PromptLookup:
        """Learn from the tokens that were drawn since the last round."""
        repeat = self._repeat or PromptLookup.of(self._tokens)
        drawn = self._tokens[len(repeat.letters) :]
        if not any(rate for _, rate in self._guesses):
            self._draft_hits.add(True, _HOPE)
        for (guess, rate), token in zip(self._guesses, drawn, strict=False):
            if rate:
                rate.add(guess == token)
                self._draft_hits.add(guess == token)
            if guess != token:
                break
        for token in drawn:
            if repeat.length:
                self._by_length[bisect(_LENGTHS, repeat.length)].add(token == repeat.next_token)
            repeat = repeat.after(token)
        self._repeat = repeat
        self._guesses = []
        return repeat

    def _free_guess(self, tokens: list[int], repeat: PromptLookup) -> tuple[int, float]:
        """A token, and its chance."""
        allowed = self._rules.allowed(tokens)
        if allowed is not None and np.count_nonzero(allowed) == 1:
            return int(allowed.argmax()), 1.0
        token = repeat.next_token
        if repeat.length and token < self._rules.tokenizer.size and (allowed is None or allowed[token]):
            return token, self._by_length[bisect(_LENGTHS, repeat.length)].value
        return 0, 0.0

    def guess(self, pace: SpeculationCostModel) -> Proposing:
        repeat = self._catch_up()
        start = len(self._tokens)
        tokens = self._with_guesses  # is brought up to date, since copying a long text would outlast a pass
        tokens[self._round_start :] = self._tokens[self._round_start :]
        self._round_start = start
        all_right = 1.0  # the chance of that
        try:
            while len(tokens) < min(self.limit - 1, start + MAX_PROPOSED_TOKENS) and not self._rules.is_over(tokens):
                token, chance = self._free_guess(tokens, repeat)
                rate = None
                if chance < _SURE and self._has_draft and pace.asks_for_draft(all_right * self._draft_hits.value):
                    logits = yield tokens[start:]
                    shaped = self._rules.shape(TopK(logits.row, logits.best), tokens)
                    token, _, margin = shaped.draw(self._seed, len(tokens))
                    rate = self._by_margin[bisect(_MARGINS, margin)]
                    chance = rate.value
                elif not pace.is_worth(all_right * chance):
                    break
                all_right *= chance
                pace.guessed(all_right, is_drafted=rate is not None)
                self._guesses.append((token, rate))
                tokens.append(token)
                repeat = repeat.after(token)
        except UnembedError:  # whether that is a real fault is for the exact model to say
            self._has_draft = False
        return tokens[start:]

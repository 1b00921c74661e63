"""Guesses the next few tokens with the back end's draft model, for the exact model to check in one pass.

The draft reads and extends the exact model's KV cache, and draws with the same noise. Guesses only decide how many
positions a pass covers, so they can't change a result, and their number can follow the clock.
"""

from bisect import bisect
from dataclasses import dataclass, field
from time import perf_counter

from unembed.decoding.events import Timings
from unembed.decoding.ranked import Ranked
from unembed.decoding.rules import Rules
from unembed.engine.requests import Draft
from unembed.errors import UnembedError
from unembed.ids import common_length

MAX_GUESSES = 11  # with the token before them, they fill the tallest tile
_MARGINS = (0.1, 0.25, 0.6)  # a guess that only just won its draw is often wrong
_FIRST_HIT_RATES = (0.6, 0.75, 0.9, 0.97)
_ROUNDS_BETWEEN_PLAIN_PASSES = 24
_SHORTEST_REST = 8
_LONGEST_REST = 256


@dataclass
class _Average:
    """A mean that slowly forgets."""

    total: float = 0.0
    weight: float = 0.0
    memory: float = 0.85

    def add(self, total: float, weight: float = 1.0) -> None:
        self.total = self.total * self.memory + total
        self.weight = self.weight * self.memory + weight

    @property
    def value(self) -> float:
        return self.total / self.weight if self.weight else 0.0


@dataclass
class _Round:
    """Some guesses, and the times around them."""

    began: float
    drafted: float = 0.0
    checked: float = 0.0
    guesses: list[int] = field(default_factory=list)
    odds: list[_Average] = field(default_factory=list)  # the hit rate that goes with each


class Speculator:
    """For one text, whose `tokens` it watches grow. A round of guesses can take them to the `limit` at most."""

    def __init__(self, rules: Rules, seed: int, tokens: list[int]) -> None:
        self._rules = rules
        self._seed = seed
        self._tokens = tokens
        self.limit = 0
        self._hit_rate = _Average(9, 10, 0.98)
        self._hit_rates = [_Average(8 * rate, 8, 0.98) for rate in _FIRST_HIT_RATES]  # by the guess's margin
        self._plain_seconds = _Average(memory=0.5)  # for an exact pass over one token
        self._guess_seconds = _Average()  # for making and checking one more guess
        self._token_seconds = _Average()  # for a token that is made with guesses
        self._rest = 1  # passes to go before the next guess
        self._next_rest = _SHORTEST_REST
        self._rounds = 0
        self._round: _Round | None = None

    def propose(self, draft: Draft) -> list[int]:
        self._round = current = _Round(perf_counter())
        try:
            self._guess(draft, current)
        except UnembedError:  # whether that is a real fault is for the exact model to say
            self._rest = _LONGEST_REST
        current.drafted = perf_counter()
        return current.guesses

    def _most_guesses(self) -> int:
        if self._rest:
            return 0
        return MAX_GUESSES if self._guess_seconds.weight else 2

    def _worth_another(self, all_right: float) -> bool:
        """One more guess gains a token only if it and all before it are right."""
        plain = self._plain_seconds.value
        token_seconds = min(self._token_seconds.value or plain, plain)
        return all_right * self._hit_rate.value * token_seconds > self._guess_seconds.value

    def _guess(self, draft: Draft, current: _Round) -> None:
        tokens = list(self._tokens)
        all_right = 1.0  # the chance of that
        end = min(self.limit - 1, len(tokens) + self._most_guesses())
        while len(tokens) < end:
            logits = draft(tokens[-1])
            token, _, margin = self._rules.shape(Ranked(logits.values, logits.best), tokens).draw(
                self._seed, len(tokens)
            )
            tokens.append(token)
            current.guesses.append(token)
            current.odds.append(self._hit_rates[bisect(_MARGINS, margin)])
            all_right *= current.odds[-1].value
            if self._rules.is_over(tokens) or not self._worth_another(all_right):
                break

    def stop_the_clock(self, checked: list[int]) -> None:
        """Call it when the exact logits are in, with the guesses that they cover."""
        if self._round and self._round.guesses == checked:
            self._round.checked = perf_counter()
        else:  # no guesses were asked for, or their pass was cut off
            self._round = None

    def learn(self, drawn: list[int], timings: Timings) -> None:
        """Take in what was drawn from those logits."""
        last = self._round
        self._round = None
        if last is None:
            return
        drafting = last.drafted - last.began
        checking = last.checked - last.drafted
        if not last.guesses:
            self._plain_seconds.add(checking)
            self._rest = max(0, self._rest - 1)
            return
        hits = common_length(last.guesses, drawn)
        for i, odds in enumerate(last.odds[: hits + 1]):
            odds.add(i < hits)
            self._hit_rate.add(i < hits)
        timings.drafted += len(last.guesses)
        timings.accepted += hits
        self._rounds += 1
        if self._rounds > 1:  # the first also paid for mapping the draft's weights
            self._guess_seconds.add(drafting + max(0.0, checking - self._plain_seconds.value), len(last.guesses))
            self._token_seconds.add(drafting + checking, hits + 1)
            self._plan_rest()

    def _plan_rest(self) -> None:
        guess_seconds = self._guess_seconds
        if guess_seconds.value > self._hit_rate.value * self._plain_seconds.value:  # not even a first guess pays
            self._rest = self._next_rest
            self._next_rest = min(2 * self._next_rest, _LONGEST_REST)
            guess_seconds.total = guess_seconds.value / 4
            guess_seconds.weight = 1 / 4  # one good probe can undo this
        else:
            self._rest = 1 if self._rounds % _ROUNDS_BETWEEN_PLAIN_PASSES == 0 else 0
            self._next_rest = _SHORTEST_REST

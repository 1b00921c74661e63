"""Guesses the next few tokens with the back end's draft model, for the exact model to check in one pass.

The draft reads and extends the exact model's KV cache, and draws with the same noise. Guesses only decide how many
positions a pass covers, so they can't change a result, and their number can follow the clock.
"""

from bisect import bisect
from dataclasses import dataclass
from time import perf_counter

from unembed.backends.base import Backend, Feed
from unembed.backends.pages import common_length
from unembed.decoding.events import Timings
from unembed.decoding.row import Row
from unembed.errors import UnembedError

MAX_GUESSES = 11  # with the token before them, they fill the tallest tile
_MARGINS = (0.1, 0.25, 0.6)  # a guess that only just won its draw is often wrong
_FIRST_HIT_RATES = (0.6, 0.75, 0.9, 0.97)
_ROUNDS_BETWEEN_PLAIN_STEPS = 24
_SHORTEST_REST, _LONGEST_REST = 8, 256


@dataclass
class _Average:
    """A mean that slowly forgets."""

    total: float = 0.0
    weight: float = 0.0
    memory: float = 0.85

    def add(self, total: float, weight: float = 1.0) -> None:
        self.total, self.weight = self.total * self.memory + total, self.weight * self.memory + weight

    @property
    def value(self) -> float:
        return self.total / self.weight if self.weight else 0.0


class Speculator:
    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self._hit_rate = _Average(9, 10, 0.98)
        self._hit_rates = [_Average(8 * rate, 8, 0.98) for rate in _FIRST_HIT_RATES]
        # Seconds for an exact pass over one token, for making and checking one more guess, and for a token so made.
        self._plain, self._guess, self._token = _Average(memory=0.5), _Average(), _Average()
        self._rest, self._next_rest, self._rounds = 1, _SHORTEST_REST, 0
        self._guesses: list[int] = []
        self._odds: list[_Average] = []
        self._drafting = 0.0

    def propose(self, row: Row) -> list[int]:
        self._guesses, self._odds = [], []
        if self._backend.has_draft and self._most_guesses():
            started = perf_counter()
            try:
                self._draft(row)
            except UnembedError:  # whether that is a real fault is for the exact model to say
                self._rest = _LONGEST_REST
            row.sequence.truncate(len(row.tokens) - 1)
            self._drafting = perf_counter() - started
        return self._guesses

    def _most_guesses(self) -> int:
        return 0 if self._rest else MAX_GUESSES if self._guess.weight else 2

    def _worth_another(self, all_right: float) -> bool:
        """One more guess gains a token only if it and all before it are right."""
        token_seconds = min(self._token.value or self._plain.value, self._plain.value)
        return all_right * self._hit_rate.value * token_seconds > self._guess.value

    def _draft(self, row: Row) -> None:
        tokens, all_right = list(row.tokens), 1.0
        limit = min(row.limit - 1, len(tokens) + self._most_guesses())
        while len(tokens) < limit:
            hidden = self._backend.forward([Feed(row.sequence, tokens[-1:])], draft=True)
            shaped = row.shape(self._backend.project(hidden, draft=True)[0], tokens)
            token, _, margin = shaped.draw(row.seed, len(tokens))
            tokens.append(token)
            self._guesses.append(token)
            self._odds.append(self._hit_rates[bisect(_MARGINS, margin)])
            all_right *= self._odds[-1].value
            if row.is_over(tokens) or not self._worth_another(all_right):
                break

    def learn(self, drawn: list[int], seconds: float, timings: Timings) -> None:
        """Take in what the exact pass after the last proposal drew, and how long it took."""
        if not self._guesses:
            self._plain.add(seconds)
            self._rest = max(0, self._rest - 1)
            return
        hits = common_length(self._guesses, drawn)
        for i, odds in enumerate(self._odds[: hits + 1]):
            odds.add(i < hits)
            self._hit_rate.add(i < hits)
        timings.drafted += len(self._guesses)
        timings.accepted += hits
        self._rounds += 1
        if self._rounds == 1:  # the first also paid for mapping the draft's weights
            return
        self._guess.add(self._drafting + max(0.0, seconds - self._plain.value), len(self._guesses))
        self._token.add(self._drafting + seconds, hits + 1)
        if self._guess.value > self._hit_rate.value * self._plain.value:  # not even a first guess pays
            self._rest, self._next_rest = self._next_rest, min(2 * self._next_rest, _LONGEST_REST)
            self._guess.total, self._guess.weight = self._guess.value / 4, 1 / 4  # so one good probe can undo this
        else:
            self._rest, self._next_rest = int(self._rounds % _ROUNDS_BETWEEN_PLAIN_STEPS == 0), _SHORTEST_REST

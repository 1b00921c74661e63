"""What the penalties need to know of a text, kept up as it grows, so that a token costs the same however late."""

from collections import Counter, defaultdict

import numpy as np

from unembed.arrays import Ints, common_prefix_length

_USUAL_CHANGE = 16  # tokens at the end of a text, which speculation may have taken back


class TokenHistory:
    """It indexes each position by the tokens just before it, for each of the `context_sizes`."""

    def __init__(self, prompt_length: int, context_sizes: set[int]) -> None:
        self.tokens: list[int] = []
        self.counts = Counter[int]()
        self.generated_counts = Counter[int]()
        self._prompt_length = prompt_length
        self._context_sizes = context_sizes
        self._positions: dict[tuple[int, ...], list[int]] = defaultdict(list)
        self._array = np.zeros(256, int)

    @property
    def array(self) -> Ints:
        return self._array[: len(self.tokens)]

    def repeats(self, size: int) -> Ints:
        """The positions that follow the same `size` tokens as the text now ends in."""
        if size > len(self.tokens):
            return np.zeros(0, int)
        return np.array(self._positions.get(tuple(self.tokens[len(self.tokens) - size :]), ()), int)

    def _contexts(self) -> list[tuple[int, ...]]:
        length = len(self.tokens)
        return [tuple(self.tokens[length - size :]) for size in self._context_sizes if size <= length]

    def _counters(self) -> tuple[Counter[int], ...]:
        return (self.counts,) if len(self.tokens) < self._prompt_length else (self.counts, self.generated_counts)

    def _append(self, token: int) -> None:
        position = len(self.tokens)
        for context in self._contexts():
            self._positions[context].append(position)
        for counter in self._counters():
            counter[token] += 1
        if position == len(self._array):
            self._array = np.resize(self._array, 2 * position)
        self._array[position] = token
        self.tokens.append(token)

    def _pop(self) -> None:
        token = self.tokens.pop()
        for context in self._contexts():
            self._positions[context].pop()
        for counter in self._counters():
            counter[token] -= 1
            if not counter[token]:
                del counter[token]

    def _replace_from(self, start: int, tokens: list[int]) -> None:
        start += common_prefix_length(self.tokens[start:], tokens[start:])
        while len(self.tokens) > start:
            self._pop()
        for token in tokens[start:]:
            self._append(token)

    def follow(self, tokens: list[int]) -> None:
        """Become the history of these tokens, which usually differ from the last ones only at the end."""
        self._replace_from(max(0, min(len(self.tokens), len(tokens)) - _USUAL_CHANGE), tokens)
        if self.tokens != tokens:
            self._replace_from(0, tokens)

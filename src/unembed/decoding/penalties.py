"""What changes single tokens' scores, ahead of the temperature. Each function changes `scores` in place."""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping
from functools import partial
from typing import NamedTuple

import numpy as np

from unembed.arrays import Floats, Ints, common_prefix_length
from unembed.errors import SettingError
from unembed.settings.call import Settings
from unembed.text.dropped_text import lost
from unembed.text.tokenizer import Tokenizer

DRY_BASE = 1.75  # the penalty grows by this factor with each further token of a repeat
DRY_ALLOWED = 2  # tokens of a repeat before there is any
DRY_LONGEST = 50
DRY_BREAKERS = b'\n:"*'  # a repeat doesn't reach back across a token with one of these

# The tokens that a penalty answers for if they are then cut, and how far it lowered each.
type Lowered = Mapping[int, float]


class Penalty(NamedTuple):
    name: str
    apply: Callable[[Floats, TokenHistory], Lowered]


def bias(amounts: dict[int, float], scores: Floats, history: TokenHistory) -> Lowered:
    scores[list(amounts)] += np.array(list(amounts.values()), np.float32)
    return {token: math.inf for token, amount in amounts.items() if amount == -math.inf}


def repeat(factor: float, scores: Floats, history: TokenHistory) -> Lowered:
    seen = np.fromiter(history.counts, int)
    scores[seen] = np.where(scores[seen] < 0, scores[seen] * factor, scores[seen] / factor)
    return {}


def by_count(presence: float, frequency: float, scores: Floats, history: TokenHistory) -> Lowered:
    counts = history.generated_counts
    scores[np.fromiter(counts, int)] -= presence + frequency * np.fromiter(counts.values(), int)
    return {}


def no_repeat_ngram(size: int, scores: Floats, history: TokenHistory) -> Lowered:
    banned = history.array[history.repeats(size - 1)]
    scores[banned] = -math.inf
    return dict.fromkeys(banned.tolist(), math.inf)


def dry(multiplier: float, breaks: Callable[[int], bool], scores: Floats, history: TokenHistory) -> Lowered:
    """Don't Repeat Yourself: lowers a token by how long a repeat of earlier text it would continue."""
    tokens, array = history.tokens, history.array
    followers = history.repeats(DRY_ALLOWED)  # positions whose last `length` predecessors match the end of the text
    longest: dict[int, int] = {}
    for length in range(1, min(DRY_LONGEST, len(tokens) - 1) + 1):
        if not len(followers) or breaks(tokens[-length]):
            break
        followers = followers[followers >= length]
        followers = followers[array[followers - length] == tokens[-length]]
        if length >= DRY_ALLOWED:
            longest |= dict.fromkeys(array[followers].tolist(), length)
    lowered = {
        token: multiplier * DRY_BASE ** (length - DRY_ALLOWED) for token, length in longest.items() if not breaks(token)
    }
    scores[list(lowered)] -= np.array(list(lowered.values()), np.float32)
    return lowered


def _biased_id(key: int | str, tokenizer: Tokenizer) -> int:
    if isinstance(key, int) or (key.isascii() and key.isdigit()):
        if not 0 <= int(key) < tokenizer.size:
            raise SettingError(f"`logit_bias` names id {key}, but ids run from 0 to {tokenizer.size - 1}.")
        return int(key)
    ids = tokenizer.encode_continuation(key)
    if len(ids) != 1:
        pieces = ", ".join(f"{tokenizer.piece(i).text!r} ({i})" for i in ids[:8])
        raise SettingError(f"`logit_bias` takes single tokens, but {key!r} is {len(ids)}: {pieces}.")
    if lost(tokenizer, key, ids):
        raise SettingError(f"`logit_bias` names {key!r}, which this model's tokenizer has no token for.")
    return ids[0]


def history_for(settings: Settings, prompt_length: int) -> TokenHistory:
    sizes = {DRY_ALLOWED} if settings.dry else set()
    return TokenHistory(prompt_length, sizes | {settings.no_repeat_ngram - 1} if settings.no_repeat_ngram else sizes)


def penalties_for(settings: Settings, tokenizer: Tokenizer) -> list[Penalty]:
    """Those that are on, in Transformers' order."""

    def breaks(token: int) -> bool:
        return any(byte in DRY_BREAKERS for byte in tokenizer.piece(token).bytes)

    penalties = []
    if settings.logit_bias:
        amounts = {_biased_id(key, tokenizer): amount for key, amount in settings.logit_bias.items()}
        penalties.append(Penalty("bias", partial(bias, amounts)))
    if settings.repeat_penalty != 1:
        penalties.append(Penalty("repeat", partial(repeat, settings.repeat_penalty)))
    if settings.presence_penalty or settings.frequency_penalty:
        counted = partial(by_count, settings.presence_penalty, settings.frequency_penalty)
        penalties.append(Penalty("count", counted))
    if settings.no_repeat_ngram:
        penalties.append(Penalty("no-repeat-ngram", partial(no_repeat_ngram, settings.no_repeat_ngram)))
    if settings.dry:
        penalties.append(Penalty("dry", partial(dry, settings.dry, breaks)))
    return penalties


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

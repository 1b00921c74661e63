"""Penalties and logit bias, which change single tokens' logits in place, before the temperature."""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping
from functools import partial

import numpy as np

from unembed.arrays import Floats, Ints, common_prefix_length
from unembed.errors import SettingError
from unembed.settings.call import Settings
from unembed.text.dropped_text import find_dropped_text
from unembed.text.tokenizer import Tokenizer

DRY_BASE = 1.75  # The DRY penalty grows by this factor with each further token of a repeat.
DRY_ALLOWED_LENGTH = 2  # A token is penalised if it would extend a repeat of at least this length.
DRY_MAX_LENGTH = 50
DRY_BREAKERS = b'\n:"*'  # A repeat doesn't reach back across a token that contains one of these.
_USUAL_ROLLBACK = 16  # Rejected proposals change no more than this many tokens at the end of a text.

# A penalty returns the tokens for which `cut_by` may name it, each with how far it lowered their logit.
type Lowered = Mapping[int, float]
type Penalty = Callable[[Floats, TokenHistory], Lowered]


class TokenHistory:
    """A text's token counts, and an index of its positions by the n-gram before them, for each of `ngram_sizes`.

    Both are updated as the text grows, so that penalties take the same time however long it is.
    """

    def __init__(self, prompt_length: int, ngram_sizes: set[int]) -> None:
        self.tokens: list[int] = []
        self.counts = Counter[int]()
        self.generated_counts = Counter[int]()
        self._prompt_length = prompt_length
        self._ngram_sizes = ngram_sizes
        self._positions: dict[tuple[int, ...], list[int]] = defaultdict(list)
        self._array = np.zeros(256, int)

    @property
    def array(self) -> Ints:
        return self._array[: len(self.tokens)]

    def repeats(self, size: int) -> Ints:
        """Return the earlier positions that follow the `size` tokens that the text ends with."""
        if size > len(self.tokens):
            return np.zeros(0, int)
        return np.array(self._positions.get(tuple(self.tokens[len(self.tokens) - size :]), ()), int)

    def _last_ngrams(self) -> list[tuple[int, ...]]:
        length = len(self.tokens)
        return [tuple(self.tokens[length - size :]) for size in self._ngram_sizes if size <= length]

    def _counters(self) -> tuple[Counter[int], ...]:
        return (self.counts,) if len(self.tokens) < self._prompt_length else (self.counts, self.generated_counts)

    def _append(self, token: int) -> None:
        position = len(self.tokens)
        for ngram in self._last_ngrams():
            self._positions[ngram].append(position)
        for counter in self._counters():
            counter[token] += 1
        if position == len(self._array):
            self._array = np.resize(self._array, 2 * position)
        self._array[position] = token
        self.tokens.append(token)

    def _pop(self) -> None:
        token = self.tokens.pop()
        for ngram in self._last_ngrams():
            self._positions[ngram].pop()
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

    def update(self, tokens: list[int]) -> None:
        """Update the history to these tokens, which usually differ from the last ones only at the end."""
        self._replace_from(max(0, min(len(self.tokens), len(tokens)) - _USUAL_ROLLBACK), tokens)
        if self.tokens != tokens:
            self._replace_from(0, tokens)


def logit_bias(amounts: dict[int, float], scores: Floats, history: TokenHistory) -> Lowered:
    scores[list(amounts)] += np.array(list(amounts.values()), np.float32)
    return {token: math.inf for token, amount in amounts.items() if amount == -math.inf}


def repetition_penalty(factor: float, scores: Floats, history: TokenHistory) -> Lowered:
    seen = np.fromiter(history.counts, int)
    scores[seen] = np.where(scores[seen] < 0, scores[seen] * factor, scores[seen] / factor)
    return {}


def presence_and_frequency(presence: float, frequency: float, scores: Floats, history: TokenHistory) -> Lowered:
    counts = history.generated_counts
    scores[np.fromiter(counts, int)] -= presence + frequency * np.fromiter(counts.values(), int)
    return {}


def no_repeat_ngram(size: int, scores: Floats, history: TokenHistory) -> Lowered:
    banned = history.array[history.repeats(size - 1)]
    scores[banned] = -math.inf
    return dict.fromkeys(banned.tolist(), math.inf)


def dry(multiplier: float, breaks: Callable[[int], bool], scores: Floats, history: TokenHistory) -> Lowered:
    """Apply the DRY (don't repeat yourself) penalty, which grows with the length of the repeat that a token extends."""
    tokens, array = history.tokens, history.array
    # The loop narrows these to the positions that follow the same `length` tokens as the text ends with.
    followers = history.repeats(DRY_ALLOWED_LENGTH)
    longest: dict[int, int] = {}
    for length in range(1, min(DRY_MAX_LENGTH, len(tokens) - 1) + 1):
        if not len(followers) or breaks(tokens[-length]):
            break
        followers = followers[followers >= length]
        followers = followers[array[followers - length] == tokens[-length]]
        if length >= DRY_ALLOWED_LENGTH:
            longest |= dict.fromkeys(array[followers].tolist(), length)
    lowered = {
        token: multiplier * DRY_BASE ** (length - DRY_ALLOWED_LENGTH)
        for token, length in longest.items()
        if not breaks(token)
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
    if find_dropped_text(tokenizer, key, ids):
        raise SettingError(f"`logit_bias` names {key!r}, which this model's tokenizer has no token for.")
    return ids[0]


def history_for(settings: Settings, prompt_length: int) -> TokenHistory:
    """Return an empty history that indexes the n-grams that these settings' penalties look up."""
    sizes = {DRY_ALLOWED_LENGTH} if settings.dry else set()
    return TokenHistory(prompt_length, sizes | {settings.no_repeat_ngram - 1} if settings.no_repeat_ngram else sizes)


def penalties_for(settings: Settings, tokenizer: Tokenizer) -> dict[str, Penalty]:
    """Return the penalties that the settings turn on, in Transformers' order, under the names that `cut_by` reports."""

    def breaks(token: int) -> bool:
        return any(byte in DRY_BREAKERS for byte in tokenizer.piece(token).bytes)

    penalties: dict[str, Penalty] = {}
    if settings.logit_bias:
        amounts = {_biased_id(key, tokenizer): amount for key, amount in settings.logit_bias.items()}
        penalties["bias"] = partial(logit_bias, amounts)
    if settings.repeat_penalty != 1:
        penalties["repeat"] = partial(repetition_penalty, settings.repeat_penalty)
    if settings.presence_penalty or settings.frequency_penalty:
        penalties["count"] = partial(presence_and_frequency, settings.presence_penalty, settings.frequency_penalty)
    if settings.no_repeat_ngram:
        penalties["no-repeat-ngram"] = partial(no_repeat_ngram, settings.no_repeat_ngram)
    if settings.dry:
        penalties["dry"] = partial(dry, settings.dry, breaks)
    return penalties

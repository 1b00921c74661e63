"""What changes single tokens' scores, ahead of the temperature. Each function changes `scores` in place."""

import math
from collections.abc import Callable, Mapping
from functools import partial
from typing import NamedTuple

import numpy as np

from unembed.arrays import Floats
from unembed.decoding.history import TokenHistory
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

"""Reshapes logits by the user's settings, and draws a token.

The order is Transformers': bias and penalties, constraint, temperature, top-k, top-p, min-p. A draw is the
Gumbel-max of noise that depends only on (seed, position, token id). So it needs no state, and two nearly equal
distributions nearly always draw the same token, which is what lets a draft model guess.
"""

import math
from dataclasses import dataclass

import numpy as np

from unembed.arrays import Floats, Ints, Mask
from unembed.decoding.distribution import best_first
from unembed.decoding.settings import Settings
from unembed.errors import InputError, UnembedError
from unembed.lazy import lazy
from unembed.text.tokenizer import Tokenizer

_GOLDEN, _MIX_1, _MIX_2, _WORD = 0x9E3779B97F4A7C15, 0xBF58476D1CE4E5B9, 0x94D049BB133111EB, 2**64 - 1


def _mix(z: "int | Ints") -> "int | Ints":
    """The output function of SplitMix64."""
    z = (z ^ z >> 30) * _MIX_1 & _WORD
    z = (z ^ z >> 27) * _MIX_2 & _WORD
    return z ^ z >> 31


def gumbel(seed: int, position: int, ids: Ints) -> Floats:
    key = _mix(_mix(seed + _GOLDEN & _WORD) + position * _GOLDEN & _WORD)
    uniform = ((_mix(ids.astype(np.uint64) * _GOLDEN + key) >> 12) + 0.5) * 2.0**-52
    return -np.log(-np.log(uniform))


@dataclass
class Shaped:
    """The distribution that a token is drawn from."""

    ids: Ints  # the tokens that survive
    logprobs: Floats
    scores: Floats  # every real token's logit after bias, penalties and constraint
    allowed: Mask | None
    floors: list[tuple[str, float]]  # each filter, and the lowest score it let through
    last: str  # the last filter that cut anything

    @lazy
    def _by_id(self) -> dict[int, float]:
        return dict(zip(self.ids.tolist(), self.logprobs.tolist(), strict=True))

    def logprob(self, token: int) -> float:
        return self._by_id.get(token, -math.inf)

    def cut_by(self, token: int) -> str | None:
        """What ruled a token out, if anything did."""
        if token in self._by_id:
            return None
        if token >= len(self.scores):
            return "padding"
        if self.allowed is not None and not self.allowed[token]:
            return "constraint"
        score = self.scores[token]
        return "bias" if score == -math.inf else next((name for name, low in self.floors if score < low), self.last)

    def draw(self, seed: int, position: int) -> tuple[int, float, float]:
        """A token, its log-probability here, and the margin in logits by which it beat the runner-up."""
        if len(self.ids) == 1:
            return int(self.ids[0]), 0.0, math.inf
        noisy = self.logprobs + gumbel(seed, position, self.ids)
        index = noisy.argmax()
        best, noisy[index] = noisy[index], -math.inf
        return int(self.ids[index]), float(self.logprobs[index]), float(best - noisy.max())


def _token_id(key: int | str, tokenizer: Tokenizer) -> int:
    if isinstance(key, str) and not (key.isascii() and key.isdigit()):
        ids = tokenizer.encode_continuation(key)
        if len(ids) != 1:
            pieces = ", ".join(f"{tokenizer.piece(i)[0]!r} ({i})" for i in ids[:8])
            raise InputError(f"--logit-bias takes single tokens, but {key!r} is {len(ids)}: {pieces}.")
        return ids[0]
    if not isinstance(key, int | np.integer | str) or not 0 <= int(key) < tokenizer.size:
        raise InputError(f"--logit-bias names id {key}, but ids run from 0 to {tokenizer.size - 1}.")
    return int(key)


class Sampler:
    def __init__(self, settings: Settings, tokenizer: Tokenizer, prompt_length: int) -> None:
        self._settings, self._size, self._prompt_length = settings, tokenizer.size, prompt_length
        self._bias = {_token_id(key, tokenizer): bias for key, bias in settings.logit_bias.items()}

    def _adjusted(self, logits: Floats, tokens: list[int], allowed: Mask | None) -> Floats:
        settings, scores = self._settings, logits[: self._size]
        by_count = settings.presence_penalty or settings.frequency_penalty
        if self._bias or settings.repeat_penalty != 1 or by_count:
            scores = logits.copy()
            scores[list(self._bias)] += np.array(list(self._bias.values()), np.float32)
            if settings.repeat_penalty != 1:
                seen, penalty = np.array(tokens), settings.repeat_penalty
                scores[seen] = np.where(scores[seen] < 0, scores[seen] * penalty, scores[seen] / penalty)
            if by_count:
                ids, counts = np.unique(np.array(tokens[self._prompt_length :], int), return_counts=True)
                scores[ids] -= settings.presence_penalty + settings.frequency_penalty * counts
            scores = scores[: self._size]
        return scores if allowed is None else np.where(allowed, scores, -math.inf)

    def shape(self, logits: Floats, tokens: list[int], allowed: Mask | None = None) -> Shaped:
        """The distribution of the token after `tokens`, which begin with the prompt."""
        settings, scores = self._settings, self._adjusted(logits, tokens, allowed)
        best = scores.argmax(axis=0, keepdims=True)
        peak = float(scores[best[0]])
        if not math.isfinite(peak):
            raise UnembedError("No token is left to draw: the bias and the constraint rule out all of them.")
        if settings.temperature == 0:
            return Shaped(best, np.zeros(1), scores, allowed, [], "greedy")

        def tempered(values: Floats) -> Floats:
            return np.maximum((values.astype(np.float64) - peak) / max(settings.temperature, 1e-30), -1e300)

        floors: list[tuple[str, float]] = []
        if settings.top_k:
            ids = best_first(scores, settings.top_k)
            floors.append(("top-k", scores[ids[: settings.top_k][-1]]))
            ids = ids[scores[ids] >= floors[0][1]]
        else:
            ids = (scores > -math.inf).nonzero()[0]
        weights, last = np.exp(tempered(scores[ids])), "top-k"
        if settings.top_p < 1:
            total = weights.sum()
            if not settings.top_k:  # tokens this light can't add up to the mass that is cut, so they needn't be sorted
                heavy = (weights >= (1 - settings.top_p) * total / len(ids)).nonzero()[0]
                order = heavy[(-weights[heavy]).argsort(kind="stable")]
                ids, weights = ids[order], weights[order]
            count = 1 + int(weights.cumsum().searchsorted(settings.top_p * total))
            ids, weights, last = ids[:count], weights[:count], "top-p"
            floors.append((last, scores[ids[-1]]))
        if settings.min_p and not (kept := weights >= settings.min_p).all():
            ids, weights, last = ids[kept], weights[kept], "min-p"
        return Shaped(ids, tempered(scores[ids]) - math.log(weights.sum()), scores, allowed, floors, last)

"""The sampler, which applies penalties, the constraint, the temperature and filters in that order, and draws a token.

A draw is Gumbel-max, with noise that depends only on (seed, position, token id). So it needs no state, and two nearly
equal distributions nearly always draw the same token, which lets a draft model predict the exact model's draw.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, lru_cache
from typing import NamedTuple

import numpy as np

from unembed.arrays import Array, Floats, Ints, Mask, ScoreRow
from unembed.decoding.filters import CandidatePool, filters_for
from unembed.decoding.penalties import Lowered, history_for, penalties_for
from unembed.decoding.top_k import TopK
from unembed.errors import UnembedError
from unembed.settings.call import Settings
from unembed.text.tokenizer import Tokenizer

# These constants are arrays because NumPy operates on those far faster than on Python's own numbers.
_GOLDEN, _FIRST, _SECOND, _12, _27, _30, _31 = (
    np.array(word, np.uint64) for word in (0x9E3779B97F4A7C15, 0xBF58476D1CE4E5B9, 0x94D049BB133111EB, 12, 27, 30, 31)
)
_HALF, _STEP = np.array(0.5), np.array(2.0**-52)
_KEYS_PER_BLOCK = 64  # The keys of this many positions are computed at once.


def _mix(z: Array) -> Array:
    """Apply the output function of SplitMix64."""
    z = (z ^ (z >> _30)) * _FIRST
    z = (z ^ (z >> _27)) * _SECOND
    mixed: Array = z ^ (z >> _31)
    return mixed


@lru_cache(256)
def _keys(seed: int, first_position: int) -> Array:
    seed_key = _mix(np.array([seed % 2**64], np.uint64) + _GOLDEN)
    return _mix(seed_key + np.arange(first_position, first_position + _KEYS_PER_BLOCK, dtype=np.uint64) * _GOLDEN)


def gumbel(seed: int, position: int, ids: Ints) -> Floats:
    """Return Gumbel noise for each token. The token with the highest log-probability plus noise is a fair sample."""
    offset = position % _KEYS_PER_BLOCK
    bits = _mix(ids.astype(np.uint64) * _GOLDEN + _keys(seed, position - offset)[offset, ...])
    uniform: Floats = ((bits >> _12).astype(np.float64) + _HALF) * _STEP
    return -np.log(-np.log(uniform))


class Draw(NamedTuple):
    token: int
    logprob: float  # This is under the sampling distribution, not the model's own.
    margin: float  # The token's noisy logit beat the runner-up's by this much.
    runner_up: int | None


@dataclass
class SamplingDistribution:
    """The distribution that a token is sampled from, with a record of what ruled out each other token."""

    ids: Ints  # These are the tokens that can be sampled.
    logprobs: Floats
    scores: ScoreRow  # This has every token's logit after the penalties and the constraint.
    allowed: Mask | None = None
    lowered: dict[str, Lowered] = field(default_factory=dict)  # Each penalty lists the tokens that it lowered.
    kept: dict[str, Ints] = field(default_factory=dict)  # Each filter, in order, lists the tokens that it kept.
    steps: Sequence[str] = ()  # These describe the sampler's steps for display.
    # This holds the model's own logits and the temperature, if the temperature is one of several steps.
    tempering: tuple[ScoreRow, float] | None = None

    def tempered(self, token: int) -> float:
        """Return the token's probability under the temperature alone."""
        return self._tempered.item(token) if token < len(self._tempered) else 0.0

    @cached_property
    def _tempered(self) -> Floats:
        assert self.tempering
        logits, temperature = np.asarray(self.tempering[0], float), self.tempering[1]
        weights: Floats = np.exp((logits - logits.max()) / max(temperature, 1e-30))
        return weights / weights.sum()

    @property
    def entropy(self) -> float:
        """The entropy in nats."""
        return -float((np.exp(self.logprobs) * self.logprobs).sum())

    @cached_property
    def _by_id(self) -> dict[int, float]:
        return dict(zip(self.ids.tolist(), self.logprobs.tolist(), strict=True))

    def logprob(self, token: int) -> float:
        return self._by_id.get(token, -math.inf)

    @cached_property
    def _cuts(self) -> dict[str, tuple[set[int], float]]:
        """The tokens that each filter kept, and the lowest score among them."""
        return {name: (set(ids.tolist()), float(self.scores.take(ids).min())) for name, ids in self.kept.items()}

    def cut_by(self, token: int) -> str | None:
        """Name the step that ruled a token out, if any did. That is a penalty if the filter would otherwise keep it."""
        if token in self._by_id:
            return None
        if token >= len(self.scores):
            return "padding"
        if self.allowed is not None and not self.allowed[token]:
            return "constraint"
        drops = {name: lowered[token] for name, lowered in self.lowered.items() if token in lowered}
        for name, drop in drops.items():
            if drop == math.inf:
                return name
        name, lowest = next((name, lowest) for name, (kept, lowest) in self._cuts.items() if token not in kept)
        score = self.scores.item(token)
        return next((penalty for penalty, drop in drops.items() if score < lowest <= score + drop), name)

    def only(self, token: int) -> SamplingDistribution:
        """Return a copy in which only `token`, which was picked by other means, can be sampled."""
        ids = np.array([token])
        return replace(self, ids=ids, logprobs=np.zeros(1), kept={"greedy": ids})

    def draw(self, seed: int, position: int) -> Draw:
        """Sample the token for a `position` in the text. The same arguments always give the same token."""
        if len(self.ids) == 1:
            return Draw(int(self.ids[0]), 0.0, math.inf, None)
        noisy = self.logprobs + gumbel(seed, position, self.ids)
        winner = noisy.argmax()
        best = noisy[winner]
        noisy[winner] = -math.inf
        second = noisy.argmax()
        margin = float(best - noisy[second])
        return Draw(int(self.ids[winner]), float(self.logprobs[winner]), margin, int(self.ids[second]))


class Sampler:
    """One text's penalties, temperature and filters."""

    def __init__(self, settings: Settings, tokenizer: Tokenizer, prompt_length: int) -> None:
        self._temperature = settings.temperature
        self._steps = settings.sampler_steps
        self._size = tokenizer.size
        self._penalties = penalties_for(settings, tokenizer)
        self._history = history_for(settings, prompt_length)
        self._filters = filters_for(settings)

    def process(self, logits: TopK, tokens: list[int], allowed: Mask | None = None) -> SamplingDistribution:
        """Return the distribution of the token after `tokens`, which include the prompt. `allowed` masks the logits."""
        lowered = {}
        ranked = logits
        if self._penalties:
            scores = np.asarray(logits.scores).copy()
            self._history.update(tokens)
            lowered = {name: penalty(scores, self._history) for name, penalty in self._penalties.items()}
            ranked = TopK(scores[: self._size])
        elif len(logits.scores) > self._size:
            ranked = logits.first(self._size)
        if allowed is not None:
            ranked = ranked.only(allowed)
        if not math.isfinite(ranked.peak):
            raise UnembedError("No token is left to draw: the penalties and the constraint rule out all of them.")

        pool = CandidatePool(ranked, self._temperature)
        kept = {}
        for name, narrow in self._filters.items():
            pool = narrow(pool)
            kept[name] = pool.ids
        logprobs = np.zeros(1) if len(pool.ids) == 1 else pool.log_weights - math.log(pool.weights.sum())
        is_one_of_several = self._temperature not in (0, 1) and len(self._steps) > 1
        tempering = (logits.scores[: self._size], self._temperature) if is_one_of_several else None
        return SamplingDistribution(pool.ids, logprobs, ranked.scores, allowed, lowered, kept, self._steps, tempering)

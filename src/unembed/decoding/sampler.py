"""Reshapes logits by the user's settings, and draws a token: penalties, the constraint, temperature, then filters."""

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


class Draw(NamedTuple):
    token: int
    logprob: float  # under the shaped distribution
    margin: float  # in logits, by which it beat the runner-up


@dataclass
class SamplingDistribution:
    """The distribution that a token is drawn from, and who cut the rest."""

    ids: Ints  # the tokens that survive
    logprobs: Floats
    scores: ScoreRow  # every real token's logit after the penalties and the constraint
    allowed: Mask | None = None
    lowered: dict[str, Lowered] = field(default_factory=dict)  # by each penalty
    kept: dict[str, Ints] = field(default_factory=dict)  # by each filter, in order
    steps: Sequence[str] = ()  # the sampler's, in words
    # The model's own logits and the temperature, if that is one step among others.
    tempering: tuple[ScoreRow, float] | None = None

    def tempered(self, token: int) -> float:
        """Its probability under the temperature alone."""
        return self._tempered.item(token) if token < len(self._tempered) else 0.0

    @cached_property
    def _tempered(self) -> Floats:
        assert self.tempering
        logits, temperature = np.asarray(self.tempering[0], float), self.tempering[1]
        weights: Floats = np.exp((logits - logits.max()) / max(temperature, 1e-30))
        return weights / weights.sum()

    @property
    def entropy(self) -> float:
        """In nats."""
        return -float((np.exp(self.logprobs) * self.logprobs).sum())

    @cached_property
    def _by_id(self) -> dict[int, float]:
        return dict(zip(self.ids.tolist(), self.logprobs.tolist(), strict=True))

    def logprob(self, token: int) -> float:
        return self._by_id.get(token, -math.inf)

    @cached_property
    def _cuts(self) -> dict[str, tuple[set[int], float]]:
        """For each filter, whom it kept and the lowest score among them."""
        return {name: (set(ids.tolist()), float(self.scores.take(ids).min())) for name, ids in self.kept.items()}

    def cut_by(self, token: int) -> str | None:
        """What ruled a token out, if anything did. A penalty counts if the filter would have spared it otherwise."""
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
        """The same, with a token that was settled on by other means as the only survivor."""
        ids = np.array([token])
        return replace(self, ids=ids, logprobs=np.zeros(1), kept={"greedy": ids})

    def draw(self, seed: int, position: int) -> Draw:
        if len(self.ids) == 1:
            return Draw(int(self.ids[0]), 0.0, math.inf)
        noisy = self.logprobs + gumbel(seed, position, self.ids)
        winner = noisy.argmax()
        best = noisy[winner]
        noisy[winner] = -math.inf
        return Draw(int(self.ids[winner]), float(self.logprobs[winner]), float(best - noisy[noisy.argmax()]))


class Sampler:
    def __init__(self, settings: Settings, tokenizer: Tokenizer, prompt_length: int) -> None:
        self._temperature = settings.temperature
        self._steps = settings.sampler_steps
        self._size = tokenizer.size
        self._penalties = penalties_for(settings, tokenizer)
        self._history = history_for(settings, prompt_length)
        self._filters = filters_for(settings)

    def shape(self, logits: TopK, tokens: list[int], allowed: Mask | None = None) -> SamplingDistribution:
        """The distribution of the token after `tokens`, which begin with the prompt."""
        lowered = {}
        ranked = logits
        if self._penalties:
            scores = np.asarray(logits.scores).copy()
            self._history.follow(tokens)
            lowered = {penalty.name: penalty.apply(scores, self._history) for penalty in self._penalties}
            ranked = TopK(scores[: self._size])
        elif len(logits.scores) > self._size:
            ranked = logits.first(self._size)
        if allowed is not None:
            ranked = ranked.only(allowed)
        if not math.isfinite(ranked.peak):
            raise UnembedError("No token is left to draw: the penalties and the constraint rule out all of them.")

        pool = CandidatePool(ranked, self._temperature)
        kept = {}
        for name, narrow in self._filters:
            pool = narrow(pool)
            kept[name] = pool.ids
        logprobs = np.zeros(1) if len(pool.ids) == 1 else pool.log_weights - math.log(pool.weights.sum())
        is_one_of_several = self._temperature not in (0, 1) and len(self._steps) > 1
        tempering = (logits.scores[: self._size], self._temperature) if is_one_of_several else None
        return SamplingDistribution(pool.ids, logprobs, ranked.scores, allowed, lowered, kept, self._steps, tempering)


# As arrays, which NumPy takes far sooner than Python's own numbers.
_GOLDEN, _FIRST, _SECOND, _12, _27, _30, _31 = (
    np.array(word, np.uint64) for word in (0x9E3779B97F4A7C15, 0xBF58476D1CE4E5B9, 0x94D049BB133111EB, 12, 27, 30, 31)
)
_HALF, _STEP = np.array(0.5), np.array(2.0**-52)
_POSITIONS = 64  # whose keys are made at once


def _mix(z: Array) -> Array:
    """The output function of SplitMix64."""
    z = (z ^ (z >> _30)) * _FIRST
    z = (z ^ (z >> _27)) * _SECOND
    mixed: Array = z ^ (z >> _31)
    return mixed


@lru_cache(256)
def _keys(seed: int, first_position: int) -> Array:
    seed_key = _mix(np.array([seed % 2**64], np.uint64) + _GOLDEN)
    return _mix(seed_key + np.arange(first_position, first_position + _POSITIONS, dtype=np.uint64) * _GOLDEN)


def gumbel(seed: int, position: int, ids: Ints) -> Floats:
    """Add it to the tokens' log-probabilities, and the largest sum is a fair draw."""
    place = position % _POSITIONS
    bits = _mix(ids.astype(np.uint64) * _GOLDEN + _keys(seed, position - place)[place, ...])
    uniform: Floats = ((bits >> _12).astype(np.float64) + _HALF) * _STEP
    return -np.log(-np.log(uniform))

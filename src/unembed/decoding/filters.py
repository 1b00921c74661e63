"""What narrows the tokens in the running, after the temperature. Each function returns those that it keeps."""

import math
from collections.abc import Callable
from functools import cached_property, partial
from typing import NamedTuple

import numpy as np

from unembed.arrays import Floats, Ints, Mask
from unembed.decoding.top_k import TopK
from unembed.settings.call import Settings


class CandidatePool:
    """Tokens in the running. Their numbers are worked out when first needed, so that top-k needn't wait for all."""

    def __init__(self, ranked: TopK, temperature: float, ids: Ints | None = None) -> None:
        self.ranked = ranked
        self.scores = ranked.scores
        self._temperature = temperature
        self.is_sorted = False  # best first
        self._given_ids = ids

    @cached_property
    def ids(self) -> Ints:
        return (np.asarray(self.scores) > -math.inf).nonzero()[0] if self._given_ids is None else self._given_ids

    @cached_property
    def log_weights(self) -> Floats:
        """The best token's is 0."""
        gaps = self.scores.take(self.ids).astype(np.float64) - self.ranked.peak
        return np.maximum(gaps / max(self._temperature, 1e-30), -1e300)

    @cached_property
    def weights(self) -> Floats:
        return np.exp(self.log_weights)

    def of(self, ids: Ints, is_sorted: bool) -> CandidatePool:
        pool = CandidatePool(self.ranked, self._temperature, ids)
        pool.is_sorted = is_sorted
        return pool

    def keep(self, which: Ints | Mask | slice, is_sorted: bool = False) -> CandidatePool:
        pool = self.of(self.ids[which], is_sorted or self.is_sorted)
        pool.log_weights = self.log_weights[which]
        pool.weights = self.weights[which]
        return pool


class Filter(NamedTuple):
    name: str
    apply: Callable[[CandidatePool], CandidatePool]


def greedy(pool: CandidatePool) -> CandidatePool:
    return pool.of(pool.ranked.best_first(1)[:1], is_sorted=True)


def top_k(count: int, pool: CandidatePool) -> CandidatePool:
    """With any that tie with the last. It looks at all tokens, so it has to come first."""
    ids = pool.ranked.best_first(count)
    if count < len(ids) and pool.scores.item(ids[count]) == pool.scores.item(ids[count - 1]):
        count = int(np.count_nonzero(pool.scores.take(ids) >= pool.scores.item(ids[count])))
    return pool.of(ids[:count], is_sorted=True)


def top_p(mass: float, pool: CandidatePool) -> CandidatePool:
    total = pool.weights.sum()
    if not pool.is_sorted:  # tokens this light can't add up to the mass that is cut, so they needn't be sorted
        heavy = (pool.weights >= (1 - mass) * total / len(pool.ids)).nonzero()[0]
        pool = pool.keep(heavy[(-pool.weights[heavy]).argsort(kind="stable")], is_sorted=True)
    return pool.keep(slice(1 + int(pool.weights.cumsum().searchsorted(mass * total))))


def min_p(share: float, pool: CandidatePool) -> CandidatePool:
    return pool.keep(pool.weights >= share)


def typical_p(mass: float, pool: CandidatePool) -> CandidatePool:
    """Locally typical sampling (Meister et al., 2023)."""
    total = pool.weights.sum()
    probs = pool.weights / total
    logprobs = pool.log_weights - math.log(total)
    entropy = -(probs * logprobs).sum()
    distances = np.abs(-logprobs - entropy)
    order = distances.argsort(kind="stable")
    last = min(int(probs[order].cumsum().searchsorted(mass)), len(order) - 1)
    return pool.keep(distances <= distances[order[last]])


def filters_for(settings: Settings) -> list[Filter]:
    """Those that are on, in Transformers' order."""
    if settings.temperature == 0:
        return [Filter("greedy", greedy)]
    filters = []
    if settings.top_k:
        filters.append(Filter("top-k", partial(top_k, settings.top_k)))
    if settings.top_p < 1:
        filters.append(Filter("top-p", partial(top_p, settings.top_p)))
    if settings.min_p:
        filters.append(Filter("min-p", partial(min_p, settings.min_p)))
    if settings.typical_p < 1:
        filters.append(Filter("typical-p", partial(typical_p, settings.typical_p)))
    return filters

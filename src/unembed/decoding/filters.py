"""Sampling filters (Transformers' logits warpers), which narrow the candidate tokens after the temperature."""

import math
from collections.abc import Callable
from functools import cached_property, partial
from typing import Any

import numpy as np

from unembed.arrays import Floats, Ints, Mask
from unembed.decoding.top_k import TopK
from unembed.settings.call import Settings


class CandidatePool:
    """The tokens that may still be sampled. Arrays are computed lazily, so top-k never touches the whole vocabulary."""

    def __init__(self, ranked: TopK, temperature: float, ids: Ints | None = None, is_sorted: bool = False) -> None:
        self.ranked = ranked
        self.scores = ranked.scores
        self._temperature = temperature
        self.is_sorted = is_sorted  # If so, the likeliest token comes first.
        if ids is not None:
            self.ids = ids

    @cached_property
    def ids(self) -> Ints:
        return (np.asarray(self.scores) > -math.inf).nonzero()[0]

    @cached_property
    def log_weights(self) -> Floats:
        """The logits divided by the temperature, shifted so that the highest is 0."""
        gaps = self.scores.take(self.ids).astype(np.float64) - self.ranked.peak
        return np.maximum(gaps / max(self._temperature, 1e-30), -1e300)

    @cached_property
    def weights(self) -> Floats:
        """The probabilities, scaled so that the highest is 1."""
        return np.exp(self.log_weights)

    def with_ids(self, ids: Ints, is_sorted: bool) -> CandidatePool:
        return CandidatePool(self.ranked, self._temperature, ids, is_sorted)

    def keep(self, which: Ints | Mask | slice, is_sorted: bool = False) -> CandidatePool:
        """Return the pool of the candidates that `which` selects by index. `is_sorted` says that it sorts them."""
        pool = self.with_ids(self.ids[which], is_sorted or self.is_sorted)
        pool.log_weights = self.log_weights[which]
        pool.weights = self.weights[which]
        return pool


def greedy(pool: CandidatePool) -> CandidatePool:
    return pool.with_ids(pool.ranked.best_first(1)[:1], is_sorted=True)


def top_k(count: int, pool: CandidatePool) -> CandidatePool:
    """Keep the `count` likeliest tokens and any that tie. This ignores earlier filters, so it must come first."""
    ids = pool.ranked.best_first(count)
    if count < len(ids) and pool.scores.item(ids[count]) == pool.scores.item(ids[count - 1]):
        count = int(np.count_nonzero(pool.scores.take(ids) >= pool.scores.item(ids[count])))
    return pool.with_ids(ids[:count], is_sorted=True)


def top_p(mass: float, pool: CandidatePool) -> CandidatePool:
    """Nucleus sampling: keep the likeliest tokens whose probabilities add up to `mass`."""
    total = pool.weights.sum()
    if not pool.is_sorted:  # Lighter tokens than these can't add up to the mass that is cut, so they go unsorted.
        heavy = (pool.weights >= (1 - mass) * total / len(pool.ids)).nonzero()[0]
        pool = pool.keep(heavy[(-pool.weights[heavy]).argsort(kind="stable")], is_sorted=True)
    return pool.keep(slice(1 + int(pool.weights.cumsum().searchsorted(mass * total))))


def min_p(share: float, pool: CandidatePool) -> CandidatePool:
    """Keep the tokens that are at least `share` times as likely as the likeliest."""
    return pool.keep(pool.weights >= share)


def typical_p(mass: float, pool: CandidatePool) -> CandidatePool:
    """Keep the `mass` whose surprisal is nearest the entropy: locally typical sampling (Meister et al., 2023)."""
    total = pool.weights.sum()
    probs = pool.weights / total
    logprobs = pool.log_weights - math.log(total)
    entropy = -(probs * logprobs).sum()
    distances = np.abs(-logprobs - entropy)
    order = distances.argsort(kind="stable")
    last = min(int(probs[order].cumsum().searchsorted(mass)), len(order) - 1)
    return pool.keep(distances <= distances[order[last]])


# Each filter is listed under its setting, with the value that turns it off. They run in this order, as in Transformers.
FILTERS: dict[str, tuple[Callable[[Any, CandidatePool], CandidatePool], float]] = {
    "top_k": (top_k, 0),
    "top_p": (top_p, 1),
    "min_p": (min_p, 0),
    "typical_p": (typical_p, 1),
}


def filters_for(settings: Settings) -> dict[str, Callable[[CandidatePool], CandidatePool]]:
    """Return the filters that the settings turn on, in order, under the names that `cut_by` reports."""
    if settings.temperature == 0:
        return {"greedy": greedy}
    return {
        name.replace("_", "-"): partial(function, value)
        for name, (function, off) in FILTERS.items()
        if (value := getattr(settings, name)) != off
    }

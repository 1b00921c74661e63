"""The randomness of a draw, which depends only on (seed, position, token id).

So drawing needs no state, and two nearly equal distributions nearly always draw the same token, which is what lets
a draft model guess.
"""

from functools import lru_cache

import numpy as np

from unembed.arrays import Array, Floats, Ints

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

"""A row of logits, with what nearly every use needs from all of it."""

import math
from typing import NamedTuple

import numpy as np

from unembed.arrays import Floats, Ints, ScoreRow

TOP_IDS = 64  # how many of the highest logits the kernels pick out


class Logits(NamedTuple):
    """The softmax is e^(values - peak) / total."""

    row: ScoreRow
    peak: float
    total: float  # NaN if any value is
    weighted: float  # the sum of e^(values - peak) × (values - peak), for the entropy
    best: Ints  # the ids of the highest few, best first and equal ones by id. It may be empty.

    @property
    def values(self) -> Floats:
        return np.asarray(self.row)

    @classmethod
    def of(cls, values: Floats) -> Logits:
        """The kernels do the same on all their threads, as they finish the head."""
        peak = float(values.max())
        if not math.isfinite(peak):
            return cls(values, peak, math.nan, math.nan, np.zeros(0, int))
        shifted = values - peak
        weights = np.exp(shifted)
        return cls(values, peak, float(weights.sum()), float((weights * shifted).sum()), np.zeros(0, int))

    def alone(self) -> Logits:
        """A copy that doesn't keep the other rows of its pass in memory."""
        return Logits(self.row.copy(), self.peak, self.total, self.weighted, self.best.copy())

"""A row of logits, with the summary that nearly every caller needs."""

import math
from typing import NamedTuple

import numpy as np

from unembed.arrays import Floats, Ints, ScoreRow

TOP_IDS = 64  # how many of the highest logits the kernels pick out


class Logits(NamedTuple):
    """One token's logits. Their softmax is e^(values - peak) / total."""

    row: ScoreRow
    peak: float  # the largest logit
    total: float  # the sum of e^(values - peak), which is NaN if any logit is
    weighted: float  # the sum of e^(values - peak) × (values - peak), for the entropy
    best: Ints  # the ids of the highest logits, best first and ties by id, or empty if none were picked out

    @property
    def values(self) -> Floats:
        return np.asarray(self.row)

    @classmethod
    def of(cls, values: Floats) -> Logits:
        """Summarize a row with NumPy. The kernels compute the same sums themselves, as they finish the head."""
        peak = float(values.max())
        if not math.isfinite(peak):
            return cls(values, peak, math.nan, math.nan, np.zeros(0, int))
        shifted = values - peak
        weights = np.exp(shifted)
        return cls(values, peak, float(weights.sum()), float((weights * shifted).sum()), np.zeros(0, int))

    def copy(self) -> Logits:
        """Return a copy that doesn't keep the other rows of its batch in memory."""
        return Logits(self.row.copy(), self.peak, self.total, self.weighted, self.best.copy())

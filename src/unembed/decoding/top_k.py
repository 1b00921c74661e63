"""Top-k selection from a row of scores, without sorting the whole vocabulary."""

import math
from functools import cached_property

import numpy as np

from unembed.arrays import Floats, Ints, Mask, ScoreRow

_COLUMNS = 1024  # A row is viewed as a matrix with this many columns, whose maxima bound the k-th highest score.


class TopK:
    """Scores that are ranked only as far as needed. `known` lists any top ids that the backend found, best first."""

    def __init__(self, scores: ScoreRow, known: Ints | None = None) -> None:
        self.scores = scores
        self._best: Ints = np.zeros(0, int) if known is None else known
        self._is_complete = False
        self.peak = scores.item(self._best[0]) if len(self._best) else float(self._peaks.max())

    @cached_property
    def _peaks(self) -> Floats:
        """The maximum of each column, followed by the scores that don't fill a row of the matrix."""
        scores = np.asarray(self.scores)
        whole = len(scores) // _COLUMNS * _COLUMNS
        peaks = scores[:whole].reshape(-1, _COLUMNS).max(axis=0) if whole else scores[:0]
        return np.concatenate([peaks, scores[whole:]])

    def first(self, count: int) -> TopK:
        """Return the scores of the ids below `count`."""
        return TopK(self.scores[:count], self._best[self._best < count])

    def only(self, allowed: Mask) -> TopK:
        """Return a copy with -inf outside the mask. On an irregular mask, adding is far quicker than `np.where`."""
        with np.errstate(divide="ignore"):
            masked = np.asarray(self.scores) + (np.float32(1) - np.reciprocal(allowed, dtype=np.float32))
        return TopK(masked, self._best[allowed[self._best]])

    def _has_ranked(self, count: int) -> bool:
        best, score_of = self._best, self.scores.item
        return self._is_complete or (count < len(best) and score_of(best[count - 1]) > score_of(best[-1]))

    def best_first(self, count: int) -> Ints:
        """Return the ids of at least the `count` highest finite scores and all that tie with them, best first."""
        if count and not self._has_ranked(count):
            peaks = self._peaks
            floor = -math.inf
            if (count + 1) * 4 <= len(peaks):
                peaks.partition(-count - 1)  # More than `count` columns reach this floor, so no lower score is needed.
                floor = peaks[-count - 1]
            scores = np.asarray(self.scores)
            ids = (scores >= floor if floor > -math.inf else scores > floor).nonzero()[0]
            self._best = ids[(-scores[ids]).argsort(kind="stable")]
            self._is_complete = floor == -math.inf
        return self._best

"""The highest of a row of scores, without sorting them all."""

import math

import numpy as np

from unembed.arrays import Floats, Ints, Mask, ScoreRow

_COLUMNS = 1024


class TopK:
    """`known` are the ids of the highest few, best first, if the back end has picked them out."""

    def __init__(self, scores: ScoreRow, known: Ints | None = None) -> None:
        self.scores = scores
        self._best: Ints = np.zeros(0, int) if known is None else known
        self._is_complete = False
        self._column_peaks: Floats | None = None
        self.peak = scores.item(self._best[0]) if len(self._best) else float(self._peaks().max())

    def _peaks(self) -> Floats:
        """A long row is read once, for the peak of each column, and then only compared with a floor."""
        if self._column_peaks is None:
            scores = np.asarray(self.scores)
            whole = len(scores) // _COLUMNS * _COLUMNS
            peaks = scores[:whole].reshape(-1, _COLUMNS).max(axis=0) if whole else scores[:0]
            self._column_peaks = np.concatenate([peaks, scores[whole:]])
        return self._column_peaks

    def first(self, count: int) -> TopK:
        """Of the tokens with the lowest ids."""
        return TopK(self.scores[:count], self._best[self._best < count])

    def only(self, allowed: Mask) -> TopK:
        """With the others at -inf. Adding is far quicker than choosing, where the mask has no pattern."""
        with np.errstate(divide="ignore"):
            masked = np.asarray(self.scores) + (np.float32(1) - np.reciprocal(allowed, dtype=np.float32))
        return TopK(masked, self._best[allowed[self._best]])

    def _holds(self, count: int) -> bool:
        best, score_of = self._best, self.scores.item
        return self._is_complete or (count < len(best) and score_of(best[count - 1]) > score_of(best[-1]))

    def best_first(self, count: int) -> Ints:
        """The ids of at least the `count` highest scores and all that tie with them, best first. None scores -inf."""
        if count and not self._holds(count):
            peaks = self._peaks()
            floor = -math.inf
            if (count + 1) * 4 <= len(peaks):
                peaks.partition(-count - 1)  # that many columns each hold a score this high, so no lower one is wanted
                floor = peaks[-count - 1]
            scores = np.asarray(self.scores)
            ids = (scores >= floor if floor > -math.inf else scores > floor).nonzero()[0]
            self._best = ids[(-scores[ids]).argsort(kind="stable")]
            self._is_complete = floor == -math.inf
        return self._best

"""The cost model that decides how many tokens to propose, from the measured time of recent forward passes."""

import numpy as np

_HISTORY_DECAY = 0.95  # Each decode step multiplies the weight of earlier measurements by this.
_PRIOR_OVERHEAD_ROWS = 8  # Until it is measured, reading the weights is taken to cost as much as this many rows.
_SECOND_TILE_ROWS = 1  # Starting a second tile costs as much as this many more excess rows.
_PRIOR_WEIGHT = 0.03  # The assumed slopes count for as much as this variance in the rows of measured passes.
_MIN_ROW_VARIANCE = 0.15  # Below this, one step goes without proposals, to reveal what their rows cost.
_MAX_SLOWDOWN = 1.6  # A time is capped at this multiple of its prediction, since a slower pass was likely disturbed.
_IDLE_DRAFT_DECAY = 0.995  # Each step without the draft model scales its cost by this, so that it is tried again.
_MIN_DRAFT_FACTOR = 0.4  # That stops at this multiple of the cost that was first assumed.


class _PassTimes:
    """A running ridge regression of an exact forward pass's seconds, with its logits, on its number of rows.

    The first `tile_rows` may be multiplied while the weights arrive, and so be nearly free. The excess rows past
    those therefore have a second slope, which is assumed to be 0 until it is measured.
    """

    def __init__(self, tile_rows: int) -> None:
        self._tile_rows = tile_rows
        self._means = np.zeros(3)  # These are of the rows, the excess rows and the seconds.
        self._covariances = np.zeros((3, 3))
        self._intercept = self._row_seconds = self._excess_seconds = 0.0
        self.row_variance = 0.0

    def _excess(self, rows: int) -> int:
        return rows - self._tile_rows + _SECOND_TILE_ROWS if rows > self._tile_rows else 0

    def predict(self, rows: int) -> float:
        return self._intercept + self._row_seconds * rows + self._excess_seconds * self._excess(rows)

    def add(self, rows: int, seconds: float, weight: float) -> None:
        """Add a measurement, which makes up the fraction `weight` of the new means."""
        if self._row_seconds:
            seconds = min(seconds, _MAX_SLOWDOWN * self.predict(rows))
        deviations = (rows, self._excess(rows), seconds) - self._means
        self._means += weight * deviations
        self._covariances = (1 - weight) * (self._covariances + weight * deviations * deviations[:, None])
        mean_rows, mean_excess, mean_seconds = self._means.tolist()
        (self.row_variance, shared, by_rows), (_, excess_variance, by_excess), _ = self._covariances.tolist()

        prior = mean_seconds / (mean_rows + _PRIOR_OVERHEAD_ROWS)
        row_weight, excess_weight = self.row_variance + _PRIOR_WEIGHT, excess_variance + _PRIOR_WEIGHT
        by_rows += _PRIOR_WEIGHT * prior
        excess_slope = (row_weight * by_excess - shared * by_rows) / (row_weight * excess_weight - shared**2)
        self._excess_seconds = max(excess_slope, 0)
        self._row_seconds = max((by_rows - shared * self._excess_seconds) / row_weight, prior / 4)
        self._intercept = max(mean_seconds - self._row_seconds * mean_rows - self._excess_seconds * mean_excess, 0)


class SpeculationCostModel:
    """Weigh the time that a proposal may save against its cost, in decode steps over `batch_size` sequences.

    Until it is measured, a draft pass is taken to cost `draft_share` of an exact one. `tile_rows` is the backend's.
    Wherever a method takes a `chance`, that is the probability that a proposal and all before it are accepted.
    """

    def __init__(self, batch_size: int, draft_share: float, tile_rows: int) -> None:
        self._draft_share = draft_share
        self._batch_size = batch_size
        self._history_weight = 0.0
        self._passes = _PassTimes(tile_rows)
        self._draft_seconds = 0.0
        self._mean_overhead = self._mean_tokens = 0.0
        self._token_seconds = 0.0  # One more accepted token saves this much time.
        self.start_step(batch_size)

    def start_step(self, rows: int) -> None:
        """Start a step whose exact forward pass has this many `rows` before any proposal."""
        self._rows = rows
        self._expected_tokens = float(self._batch_size)
        self._overhead = 0.0  # These are the seconds spent on draft passes and on verifying their proposals.
        self._draft_gain = 0.0  # These are the seconds that the next draft pass is expected to save.

    @property
    def _next_row_seconds(self) -> float:
        return self._passes.predict(self._rows + 1) - self._passes.predict(self._rows)

    def proposal_pays(self, chance: float) -> bool:
        """Return whether a proposal that needs no draft pass is worth verifying."""
        return chance * self._token_seconds > self._next_row_seconds

    def request_draft(self, chance: float) -> bool:
        """Return whether a drafted proposal pays for its share of a draft pass, and if so count it towards one."""
        gain = chance * self._token_seconds - self._next_row_seconds
        pays = gain > self._draft_seconds / self._batch_size
        self._draft_gain += gain * pays
        return pays

    @property
    def draft_pass_pays(self) -> bool:
        """Whether the proposals that have been requested pay for a draft pass between them."""
        return self._draft_gain > self._draft_seconds

    def record_proposal(self, chance: float, is_drafted: bool) -> None:
        if is_drafted:  # Other proposals don't count towards a token's worth, since they make no other token cheaper.
            self._expected_tokens += chance
            self._overhead += self._next_row_seconds
        self._rows += 1

    def record_draft_pass(self, seconds: float) -> None:
        self._draft_gain = 0.0
        self._overhead += seconds
        self._draft_seconds += 0.3 * (min(seconds, _MAX_SLOWDOWN * self._draft_seconds) - self._draft_seconds)

    def record_verification(self, seconds: float) -> None:
        """End the step, given the time of its exact forward pass."""
        if not self._history_weight:
            self._draft_seconds = self._draft_share * seconds
        self._history_weight = self._history_weight * _HISTORY_DECAY + 1
        self._passes.add(self._rows, seconds, 1 / self._history_weight)
        self._mean_overhead += (self._overhead - self._mean_overhead) / self._history_weight
        self._mean_tokens += (self._expected_tokens - self._mean_tokens) / self._history_weight

        plain = self._passes.predict(self._batch_size)
        self._token_seconds = min((plain + self._mean_overhead) / self._mean_tokens, plain / self._batch_size)
        # A batch lasts as long as its slowest sequence, so speeding up any one of them is worth less.
        self._token_seconds /= self._batch_size**0.25
        if self._rows > self._batch_size and self._passes.row_variance < _MIN_ROW_VARIANCE:
            self._token_seconds = 0
        if not self._overhead:
            self._draft_seconds = max(
                self._draft_seconds * _IDLE_DRAFT_DECAY, plain * self._draft_share * _MIN_DRAFT_FACTOR
            )

"""What guessing costs and gains at present, as the clock tells it."""

_MEMORY = 0.95
_ROWS_IN_A_PASS = 8  # at first, reading the weights is taken to cost as much as this many rows
_TRUST = 0.03  # in that, as a variance of the rows
_LEAST_VARIANCE = 0.15  # below it, a round goes without guesses, to show what their rows cost
_DRAFT_SHARE = 0.3  # at first, of an exact pass
_MOST_SURPRISE = 1.6  # a pass that is slower than foreseen by more was likely disturbed
_HOPE = 0.995  # the cost of a draft that goes unused shrinks, until it is tried again


class _PassTimes:
    """The seconds of an exact pass and its head, as a line in its rows that is fitted to the last few."""

    def __init__(self) -> None:
        self._mean_rows = self._mean_seconds = self._covariance = 0.0
        self.variance = 0.0  # of the rows
        self.per_row = 0.0

    def foreseen(self, rows: int) -> float:
        return max(self._mean_seconds + self.per_row * (rows - self._mean_rows), self.per_row * rows)

    def add(self, rows: int, seconds: float, share: float) -> None:
        """`share` is this pass's in the means."""
        if self._mean_seconds:
            seconds = min(seconds, _MOST_SURPRISE * self.foreseen(rows))
        more_rows, more_seconds = rows - self._mean_rows, seconds - self._mean_seconds
        self._mean_rows += share * more_rows
        self._mean_seconds += share * more_seconds
        self.variance = (1 - share) * (self.variance + share * more_rows**2)
        self._covariance = (1 - share) * (self._covariance + share * more_rows * more_seconds)
        usual = self._mean_seconds / (self._mean_rows + _ROWS_IN_A_PASS)
        self.per_row = max((self._covariance + _TRUST * usual) / (self.variance + _TRUST), usual / 4)


class SpeculationCostModel:
    """For rounds in which some number of texts each get their next token, and any that they guess right."""

    def __init__(self, texts: int) -> None:
        self._texts = texts
        self._rounds = 0.0  # that are remembered
        self._passes = _PassTimes()
        self._draft_seconds = 0.0
        self._mean_extra = self._mean_tokens = 0.0
        self._token_seconds = 0.0  # what one more token is worth
        self.start_round()

    def start_round(self) -> None:
        self._rows = self._texts
        self._tokens = float(self._texts)  # that are expected
        self._extra = 0.0  # seconds for drafts and their rows
        self._gain = 0.0  # that is hoped of the next draft pass

    def is_worth(self, chance: float) -> bool:
        """Whether a free guess pays, given the chance that it and all before it are right."""
        return chance * self._token_seconds > self._passes.per_row

    def asks_for_draft(self, chance: float) -> bool:
        """The same for a drafted guess, if all the texts shared its pass."""
        gain = chance * self._token_seconds - self._passes.per_row
        is_enough = gain > self._draft_seconds / self._texts
        self._gain += gain * is_enough
        return is_enough

    @property
    def is_draft_worth(self) -> bool:
        """For the texts that have asked."""
        return self._gain > self._draft_seconds

    def guessed(self, chance: float, is_drafted: bool) -> None:
        """Free guesses don't count towards what a token is worth, since they make no other token cheaper."""
        self._rows += 1
        if is_drafted:
            self._tokens += chance
            self._extra += self._passes.per_row

    def drafted(self, seconds: float) -> None:
        self._gain = 0.0
        self._extra += seconds
        self._draft_seconds += 0.3 * (min(seconds, _MOST_SURPRISE * self._draft_seconds) - self._draft_seconds)

    def checked(self, seconds: float) -> None:
        """End the round, with the time of its exact pass."""
        if not self._rounds:
            self._draft_seconds = _DRAFT_SHARE * seconds
        self._rounds = self._rounds * _MEMORY + 1
        self._passes.add(self._rows, seconds, 1 / self._rounds)
        self._mean_extra += (self._extra - self._mean_extra) / self._rounds
        self._mean_tokens += (self._tokens - self._mean_tokens) / self._rounds

        plain = self._passes.foreseen(self._texts)
        self._token_seconds = min((plain + self._mean_extra) / self._mean_tokens, plain / self._texts)
        self._token_seconds /= self._texts**0.25  # a batch lasts as long as its slowest text, which may not be this one
        if self._rows > self._texts and self._passes.variance < _LEAST_VARIANCE:
            self._token_seconds = 0
        if not self._extra:
            self._draft_seconds = max(self._draft_seconds * _HOPE, plain / 8)

"""What guessing costs and gains at present, as the clock tells it."""

_MEMORY = 0.95
_ROWS_IN_A_PASS = 8  # at first, reading the weights is taken to cost as much as this many rows
_TRUST = 0.03  # in that, as a variance of the rows
_LEAST_VARIANCE = 0.15
_DRAFT_SHARE = 0.3  # at first, of an exact pass
_MOST_SURPRISE = 1.6  # a pass that is slower than foreseen by more was likely disturbed
_HOPE = 0.995  # the cost of a draft that goes unused shrinks, until it is tried again


class Pace:
    """For rounds in which some number of texts each get their next token, and any that they guess right.

    The time of an exact pass and its head is taken as a line in its rows, fitted to the last few.
    """

    def __init__(self, texts: int) -> None:
        self._texts = texts
        self._rounds = 0.0  # that are remembered
        self._mean_rows = self._mean_seconds = self._variance = self._covariance = 0.0
        self._row_seconds = self._draft_seconds = 0.0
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
        return chance * self._token_seconds > self._row_seconds

    def asks_for_draft(self, chance: float) -> bool:
        """The same for a drafted guess, if all the texts shared its pass."""
        gain = chance * self._token_seconds - self._row_seconds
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
            self._extra += self._row_seconds

    def drafted(self, seconds: float) -> None:
        self._gain = 0.0
        self._extra += seconds
        self._draft_seconds += 0.3 * (min(seconds, _MOST_SURPRISE * self._draft_seconds) - self._draft_seconds)

    def _foreseen(self, rows: int) -> float:
        return max(self._mean_seconds + self._row_seconds * (rows - self._mean_rows), self._row_seconds * rows)

    def checked(self, seconds: float) -> None:
        """End the round."""
        if self._rounds:
            seconds = min(seconds, _MOST_SURPRISE * self._foreseen(self._rows))
        else:
            self._draft_seconds = _DRAFT_SHARE * seconds
        self._rounds = self._rounds * _MEMORY + 1
        share = 1 / self._rounds
        more_rows, more_seconds = self._rows - self._mean_rows, seconds - self._mean_seconds
        self._mean_rows += share * more_rows
        self._mean_seconds += share * more_seconds
        self._variance = (1 - share) * (self._variance + share * more_rows**2)
        self._covariance = (1 - share) * (self._covariance + share * more_rows * more_seconds)
        self._mean_extra += share * (self._extra - self._mean_extra)
        self._mean_tokens += share * (self._tokens - self._mean_tokens)

        usual = self._mean_seconds / (self._mean_rows + _ROWS_IN_A_PASS)
        self._row_seconds = max((self._covariance + _TRUST * usual) / (self._variance + _TRUST), usual / 4)
        plain = self._foreseen(self._texts)
        self._token_seconds = min((plain + self._mean_extra) / self._mean_tokens, plain / self._texts)
        self._token_seconds /= self._texts**0.25  # a batch lasts as long as its slowest text, which may not be this one
        if self._rows > self._texts and self._variance < _LEAST_VARIANCE:  # a plain round shows what rows cost
            self._token_seconds = 0
        if not self._extra:
            self._draft_seconds = max(self._draft_seconds * _HOPE, plain / 8)

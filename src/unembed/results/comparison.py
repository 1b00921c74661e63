"""The result of comparing two models on one text."""

from dataclasses import dataclass, field
from typing import Any

from unembed.results.base import Cells, FormatToken, Record, Result, Tables, cells, columns, numbered, token_cells
from unembed.results.candidates import Candidate


@dataclass(slots=True)
class ComparedToken(Record):
    """One token of the text, as both models predict it."""

    id: int
    token: str
    bytes: bytes
    logprobs: list[float]
    kl: float  # KL(first ‖ second) between the distributions that predict the token, in nats
    agree: bool  # whether the models have the same top token
    top_logprobs: list[list[Candidate]]

    def cells(self, format_token: FormatToken) -> Cells:
        top_a, top_b = (format_token(top[0].token, top[0].bytes) if top else None for top in self.top_logprobs)
        row = token_cells(self, format_token) | {"logprob_a": self.logprobs[0], "logprob_b": self.logprobs[1]}
        return row | {"kl": self.kl, "agree": self.agree, "top_a": top_a, "top_b": top_b}


@dataclass(slots=True, repr=False)
class Comparison(Result):
    """How two models' predictions differ over one text, as `Model.compare` returns it.

    `mean_kl` is the mean KL(first ‖ second) in nats, and `agreement` is the fraction of positions with the same top
    token. Each list of two holds the first model's value and then the second's. `rows()` has a row for each token.
    """

    models: list[str]
    quantize: list[str]
    mean_kl: float
    agreement: float
    logprobs: list[float]
    perplexities: list[float]
    tokens: list[ComparedToken]
    start_token: str | None
    window: int
    stride: int
    row: int | None = field(default=None, compare=False)  # its input row in a batch, from 0
    fields: dict[str, Any] | None = field(default=None, compare=False)  # that row's other keys
    context: str = field(default="", repr=False, compare=False)  # the text that views show before the tokens

    def _tables(self, format_token: FormatToken) -> Tables:
        totals = cells(self, "mean_kl", "agreement") | {"logprob_a": self.logprobs[0], "logprob_b": self.logprobs[1]}
        tokens = numbered(token.cells(format_token) for token in self.tokens)
        return {"tokens": tokens, "totals": [totals | {"tokens": len(self.tokens)}]}

    def arrays(self) -> dict[str, Any]:
        return columns(self.tokens, ids="id", logprobs="logprobs", kl="kl")

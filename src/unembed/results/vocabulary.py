"""The results of tokenizing a text and of finding similar tokens."""

from array import array
from dataclasses import dataclass, field
from typing import Any

from unembed.results.base import FormatToken, Record, Result, Tables, columns, numbered, token_cells


@dataclass(slots=True)
class Neighbor(Record):
    """A token whose row of the output embedding is near the query token's."""

    id: int
    token: str
    bytes: bytes
    cosine: float
    rise: float  # its logit's gain when the hidden state moves along the query token's row to raise that logit by 1
    # If a context was given, these say how likely the token is after it.
    logit: float | None = None
    rank: int | None = None
    prob: float | None = None


@dataclass(slots=True, repr=False)
class Similarity(Result):
    """The tokens nearest to one token in the output embedding, as `Model.similar` returns them.

    `itself` is the query token, and `neighbors` are in order of cosine similarity. `rows()` has a row for each.
    """

    model: str
    quantize: str
    itself: Neighbor
    neighbors: list[Neighbor]
    mean_cosine: float  # over all tokens, and far from 0 if the rows share a direction
    tied: bool
    context: str | None = None

    def _tables(self, format_token: FormatToken) -> Tables:
        names = "cosine", "rise", "logit", "rank", "prob"
        return {"neighbors": (token_cells(each, format_token, *names) for each in self.neighbors)}

    def arrays(self) -> dict[str, Any]:
        return columns(self.neighbors, ids="id", cosines="cosine")


@dataclass(slots=True, repr=False)
class Tokenization(Result):
    """A text with the `ids` and `tokens` that a model would read. `rows()` has a row for each token."""

    model: str
    text: str
    ids: list[int]
    tokens: list[str]
    token_bytes: list[bytes] = field(repr=False)

    def _tables(self, format_token: FormatToken) -> Tables:
        tokens = zip(self.ids, self.tokens, self.token_bytes, strict=True)
        return {"tokens": numbered({"id": id, "token": format_token(text, data)} for id, text, data in tokens)}

    def arrays(self) -> dict[str, Any]:
        return {"ids": array("q", self.ids)}  # which is saved as integers even if it is empty

"""Results about the tokens themselves."""

from dataclasses import dataclass, field

from unembed.results.base import OPTIONAL, Record, Result


@dataclass(slots=True)
class Neighbor(Record):
    id: int
    token: str
    bytes: bytes
    cosine: float
    rise: float  # of its logit, when the hidden state moves along the token's row until that one's has risen by 1
    # After the context, if there is one:
    logit: float | None = field(default=None, metadata=OPTIONAL)
    rank: int | None = field(default=None, metadata=OPTIONAL)
    prob: float | None = field(default=None, metadata=OPTIONAL)


@dataclass(slots=True, repr=False)
class Similarity(Result):
    model: str
    quantize: str
    itself: Neighbor
    neighbors: list[Neighbor]
    mean_cosine: float  # over all tokens, which is far from 0 where the rows share a direction
    tied: bool
    context: str | None = field(default=None, metadata=OPTIONAL)


@dataclass(slots=True, repr=False)
class Tokenization(Result):
    model: str
    text: str
    ids: list[int]
    tokens: list[str]
    token_bytes: list[bytes] = field(repr=False)

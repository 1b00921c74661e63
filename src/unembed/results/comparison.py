"""The result of comparing two models on one text. Each pair holds the first model's value, then the second's."""

from dataclasses import dataclass, field
from typing import Any

from unembed.results.base import OPTIONAL, Record, Result
from unembed.results.candidates import Candidate


@dataclass(slots=True)
class ComparedToken(Record):
    id: int
    token: str
    bytes: bytes
    logprobs: list[float]
    kl: float  # of the distributions that predict it: KL(first ‖ second), in nats
    agree: bool  # on the likeliest token
    top_logprobs: list[list[Candidate]]


@dataclass(slots=True, repr=False)
class Comparison(Result):
    models: list[str]
    quantize: list[str]
    mean_kl: float
    agreement: float  # the share of positions
    logprobs: list[float]
    perplexities: list[float]
    tokens: list[ComparedToken]
    start_token: str | None
    window: int
    stride: int
    row: int | None = field(default=None, compare=False, metadata=OPTIONAL)  # of a batch, from 0
    fields: dict[str, Any] | None = field(default=None, compare=False, metadata=OPTIONAL)  # that row's other keys
    context: str = field(default="", repr=False, compare=False)  # as a picture shows it

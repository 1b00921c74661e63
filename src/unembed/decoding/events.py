"""What the generation loop yields."""

from dataclasses import dataclass
from typing import Literal

from unembed.decoding.distribution import Candidate
from unembed.decoding.sampler import Shaped

FinishReason = Literal["eos", "stop", "length", "context"]


@dataclass(slots=True)
class Token(Candidate):
    """A generated token."""

    top_logprobs: list[Candidate]
    entropy: float  # of the model's own distribution, in nats
    sample_logprob: float  # under the distribution it was drawn from


@dataclass(slots=True)
class Step:
    """A token as it is generated. The `text` of all steps joins to the whole continuation."""

    token: Token
    text: str
    drawn_from: Shaped
    tokens_per_second: float | None
    is_last: bool


@dataclass(slots=True)
class Usage:
    prompt_tokens: int
    completion_tokens: int
    total_tokens: int


@dataclass(slots=True)
class Timings:
    """Time spent computing, not waiting for the reader. The prompt's includes the first token."""

    prompt_seconds: float = 0.0
    decode_seconds: float = 0.0
    tokens_per_second: float | None = None
    drafted: int = 0
    accepted: int = 0


@dataclass(slots=True)
class Generation:
    model: str
    quantize: str
    prompt: str
    text: str
    seed: int
    finish_reason: FinishReason
    tokens: list[Token]
    usage: Usage
    timings: Timings
    matched: bool | None = None  # with a constraint: False if a limit cut the text short

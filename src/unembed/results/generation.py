"""What a generation yields."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from unembed.results.base import OPTIONAL, Record, Result
from unembed.results.candidates import Candidate

type FinishReason = Literal["eos", "stop", "length", "context"]


@dataclass(slots=True)
class Token(Candidate):
    """A generated token."""

    top_logprobs: list[Candidate]
    entropy: float  # of the model's own distribution, in nats
    sample_logprob: float  # under the distribution it was drawn from


@dataclass(slots=True)
class Usage(Record):
    prompt_tokens: int
    completion_tokens: int
    total_tokens: int


@dataclass(slots=True)
class Timings(Record):
    """Time spent computing, not waiting for the reader. The prompt's includes the first token."""

    prompt_seconds: float = 0.0
    decode_seconds: float = 0.0
    tokens_per_second: float | None = None
    drafted: int = 0
    accepted: int = 0


@dataclass(slots=True, repr=False)
class Generation(Result):
    model: str
    quantize: str
    prompt: str
    text: str
    seed: int
    finish_reason: FinishReason
    tokens: list[Token]
    usage: Usage
    timings: Timings
    matched: bool | None = field(default=None, metadata=OPTIONAL)  # with a constraint: False if a limit cut it short
    interventions: list[str] | None = field(default=None, metadata=OPTIONAL)
    row: int | None = field(default=None, compare=False, metadata=OPTIONAL)  # of a batch, from 0
    fields: dict[str, Any] | None = field(default=None, compare=False, metadata=OPTIONAL)  # that row's other keys
    is_answer: bool = field(default=False, repr=False)  # to a conversation
    is_choice: bool = field(default=False, repr=False, compare=False)  # one of those given
    sampler_steps: Sequence[str] = field(default=(), repr=False, compare=False)  # in words
    shown_prompt: str = field(default="", repr=False, compare=False)  # without a template's markup

"""The result of generating text."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from unembed.results.base import ALWAYS_IN_JSON, FormatToken, Record, Result, Tables, columns, numbered, token_cells
from unembed.results.candidates import Candidate

type FinishReason = Literal["eos", "stop", "length", "context"]


@dataclass(slots=True)
class Token(Candidate):
    """A generated token, with the likeliest alternatives to it in `top_logprobs`."""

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
    """The time spent computing, which leaves out any wait for a stream's consumer."""

    prompt_seconds: float = 0.0  # prefill, including the first token
    decode_seconds: float = 0.0
    tokens_per_second: float | None = field(default=None, metadata=ALWAYS_IN_JSON)
    drafted: int = 0  # the tokens that speculative decoding proposed
    accepted: int = 0


@dataclass(slots=True, repr=False)
class Generation(Result):
    """A generated text, as `Model.generate` returns it.

    `text` is the continuation alone, and `tokens` has each token's log-probability and alternatives. The same `seed`
    gives the same text again. `finish_reason` is "eos", "stop" (a stop string), "length" (`max_tokens`) or "context"
    (the context is full). `rows()` has a row for each token.
    """

    model: str
    quantize: str
    prompt: str
    text: str
    seed: int
    finish_reason: FinishReason
    tokens: list[Token]
    usage: Usage
    timings: Timings
    matched: bool | None = None  # with a constraint: False if a limit cut it short
    interventions: list[str] | None = None
    row: int | None = field(default=None, compare=False)  # its input row in a batch, from 0
    fields: dict[str, Any] | None = field(default=None, compare=False)  # that row's other keys
    is_answer: bool = field(default=False, repr=False)  # whether the prompt was a conversation
    is_choice: bool = field(default=False, repr=False, compare=False)  # whether `choice` constrained the text
    sampler_steps: Sequence[str] = field(default=(), repr=False, compare=False)  # the sampler's settings, in words
    display_prompt: str = field(default="", repr=False, compare=False)  # the prompt without a template's markup

    def _tables(self, format_token: FormatToken) -> Tables:
        rows = (token_cells(token, format_token, "logprob", "sample_logprob", "entropy") for token in self.tokens)
        return {"tokens": numbered(rows)}

    def arrays(self) -> dict[str, Any]:
        return columns(self.tokens, ids="id", logprobs="logprob", sample_logprobs="sample_logprob", entropies="entropy")

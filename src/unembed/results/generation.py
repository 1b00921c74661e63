"""The result of generating text."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from unembed.results.base import (
    ALWAYS_IN_JSON,
    FormatToken,
    Record,
    Result,
    Tables,
    cells,
    choice_label,
    columns,
    numbered,
    token_cells,
)
from unembed.results.candidates import Candidate
from unembed.results.tool_calls import ToolCall

type FinishReason = Literal["eos", "stop", "length", "context", "tool_calls"]
type Part = Literal["reasoning", "tool_call"]


def assistant_message(text: str, reasoning: str | None, calls: Sequence[ToolCall] | None) -> dict[str, Any]:
    """Return an answer as a message in the form of OpenAI's API."""
    message: dict[str, Any] = {"role": "assistant", "content": text}
    if reasoning:
        message["reasoning_content"] = reasoning
    if calls:
        message["tool_calls"] = [
            {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": call.arguments_text}}
            for call in calls
        ]
    return message


@dataclass(slots=True)
class Token(Candidate):
    """A generated token, with the likeliest alternatives to it in `top_logprobs`."""

    top_logprobs: list[Candidate]
    entropy: float  # of the model's own distribution, in nats
    sample_logprob: float  # under the distribution it was drawn from
    part: Part | None = None  # None for a token of the answer's text; a marker belongs to what it opens or closes


@dataclass(slots=True)
class Usage(Record):
    prompt_tokens: int
    completion_tokens: int
    total_tokens: int
    reasoning_tokens: int | None = None  # the completion's tokens that were thinking, if any were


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
    gives the same text again. `finish_reason` is "eos", "stop" (a stop string), "length" (`max_tokens`), "context"
    (the context is full) or "tool_calls". A chat answer's `reasoning` and `tool_calls` are kept out of its `text`.
    `rows()` has a row for each token.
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
    reasoning: str | None = None  # the thinking before the answer, without its markers
    tool_calls: list[ToolCall] | None = None  # the whole calls, without one that a limit cut short
    matched: bool | None = None  # with a constraint: False if a limit cut it short
    interventions: list[str] | None = None
    row: int | None = field(default=None, compare=False)  # its input row in a batch, from 0
    fields: dict[str, Any] | None = field(default=None, compare=False)  # that row's other keys
    is_answer: bool = field(default=False, repr=False)  # whether the prompt was a conversation
    is_choice: bool = field(default=False, repr=False, compare=False)  # whether `choice` constrained the text
    sampler_steps: Sequence[str] = field(default=(), repr=False, compare=False)  # the sampler's settings, in words
    display_prompt: str = field(default="", repr=False, compare=False)  # the prompt without a template's markup

    @property
    def message(self) -> dict[str, Any]:
        """The answer as an assistant's message, with its reasoning and tool calls, to append to a conversation."""
        return assistant_message(self.text, self.reasoning, self.tool_calls)

    def _tables(self, format_token: FormatToken) -> Tables:
        rows = (token_cells(token, format_token, "logprob", "sample_logprob", "entropy") for token in self.tokens)
        totals = cells(self, "text", "finish_reason", "reasoning", "matched")
        totals |= {"text": choice_label(self.text)} if self.is_choice else {}
        return {"tokens": numbered(rows), "totals": [totals]}

    def arrays(self) -> dict[str, Any]:
        return columns(self.tokens, ids="id", logprobs="logprob", sample_logprobs="sample_logprob", entropies="entropy")

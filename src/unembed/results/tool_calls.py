"""The records of tool calls: whole ones, pieces of one that is being streamed, and how likely one was."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

from unembed.results.base import Record


@dataclass(slots=True)
class ToolCall(Record):
    """The model's request that the caller run a tool. The `id` ties the tool's result to it."""

    id: str
    name: str
    arguments: dict[str, Any]
    arguments_text: str = field(repr=False)  # the arguments as JSON, which a stream's deltas join to


class ToolCallDelta(NamedTuple):
    """A piece of a streamed call. Only a call's first piece has its `id` and `name`."""

    index: int  # type: ignore[assignment]  # which of the answer's calls this is, from 0
    id: str | None
    name: str | None
    arguments: str  # the next piece of JSON text


@dataclass(slots=True)
class ToolChance(Record):
    """The probability that an answer starts with a call of the tool with this name."""

    name: str
    logprob: float
    prob: float


@dataclass(slots=True)
class CallChance(Record):
    """The probability that an answer starts with a tool call. `tools` has each tool's, with the likeliest first."""

    logprob: float
    prob: float
    tools: list[ToolChance]

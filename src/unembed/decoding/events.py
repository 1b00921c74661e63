"""What a generation yields."""

from collections.abc import Callable, Generator, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from unembed.decoding.distribution import Candidate, Distribution
from unembed.decoding.sampler import Shaped
from unembed.engine.job_stream import JobStream
from unembed.records import OPTIONAL, Record
from unembed.results import Result
from unembed.text.prompts import Encoded

type FinishReason = Literal["eos", "stop", "length", "context"]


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
    drawn_from: Shaped = field(repr=False)
    tokens_per_second: float | None
    is_last: bool

    def to_dict(self) -> dict[str, Any]:
        """Its line of the command's `jsonl`."""
        return self.token.to_dict()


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


class Stream(Iterator[Step | Generation]):
    """A generation under way. Closing or dropping it cancels the rest."""

    def __init__(
        self,
        prompt: Encoded,
        events: JobStream | Generator[Step | Generation],
        before: Callable[[list[int]], Distribution] | None,
    ) -> None:
        self.prompt = prompt  # as the model reads it
        self.before = before  # under interventions: what the unchanged model expects after these written tokens
        self._events = events

    def __next__(self) -> Step | Generation:
        event: Step | Generation = next(self._events)
        return event

    def close(self) -> None:
        self._events.close()

"""A streamed generation: the iterator, and the step that it yields for each token."""

from collections.abc import Callable, Generator, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from unembed.decoding.distribution import Distribution
from unembed.decoding.sampler import SamplingDistribution
from unembed.engine.job import JobStream
from unembed.prompts import EncodedPrompt
from unembed.results.generation import Generation, Token
from unembed.results.tool_calls import ToolCallDelta


@dataclass(slots=True)
class Step:
    """A token as it is generated. The `text` of all steps joins to the whole continuation.

    In a chat, `reasoning` and `tool_calls` have what the token adds to those, which `text` leaves out.
    """

    token: Token
    text: str
    drawn_from: SamplingDistribution = field(repr=False)
    tokens_per_second: float | None
    is_last: bool
    reasoning: str = ""
    tool_calls: Sequence[ToolCallDelta] = ()

    def to_dict(self) -> dict[str, Any]:
        """Return the token's record, as `--format jsonl` prints it."""
        return self.token.to_dict()


class Stream(Iterator[Step | Generation]):
    """An iterator of a Step for each token, and then the Generation. Closing or dropping it cancels the rest."""

    def __init__(
        self,
        prompt: EncodedPrompt,
        events: JobStream | Generator[Step | Generation],
        before: Callable[[list[int]], Distribution] | None,
    ) -> None:
        self.prompt = prompt
        # With interventions, this gives the unchanged model's distribution after some generated ids.
        self.before = before
        self._events = events

    def __next__(self) -> Step | Generation:
        event: Step | Generation = next(self._events)
        return event

    def close(self) -> None:
        self._events.close()

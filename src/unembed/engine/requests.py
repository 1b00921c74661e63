"""What work can ask of the engine.

Work is a generator. It yields a request, is resumed with the reply, and returns its result. The functions here
are the typed way to ask, as in `logits = yield from project(hidden)`.
"""

from collections.abc import Callable, Generator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from unembed.arrays import Floats
from unembed.backends.edits import Edit
from unembed.backends.logits import Logits
from unembed.engine.cost_model import SpeculationCostModel

MAX_LOGIT_ROWS = 36  # the most that work should ask for at once, since each is as long as the vocabulary
# It yields its guesses so far whenever it wants the draft model's logits after them, which it may not get.
# Otherwise it returns them.
type Proposing = Generator[list[int], Logits, list[int]]


@dataclass(slots=True)
class ForwardRequest:
    """The hidden states of the last `wanted` of these ids. The engine computes only what it doesn't already have."""

    ids: list[int]
    wanted: int = 1
    sites: tuple[str, ...] = ()  # whose values are wanted too, at the same positions
    edits: tuple[Edit, ...] = ()
    # Called if the pass has room. Its guesses are read as well, and add rows to the reply.
    guess: Callable[[SpeculationCostModel], Proposing] | None = None
    cacheable: bool = True  # False if no later call is likely to start with these ids


@dataclass(slots=True)
class ForwardResult:
    """The reply to a ForwardRequest, with a row a position."""

    hidden: Floats
    sites: dict[str, Floats] = field(default_factory=dict)
    guesses: list[int] = field(default_factory=list)  # that the last rows follow


class LogitsRequest(NamedTuple):
    """The logits of these hidden states."""

    hidden: Floats


class Emit(NamedTuple):
    """Hand something to the caller now, ahead of the result."""

    event: object


class Progress(NamedTuple):
    """What long work emits as it goes."""

    done: int
    total: int


type Work[T] = Generator[list[ForwardRequest] | LogitsRequest | Emit, Any, T]


def forward(request: ForwardRequest) -> Work[ForwardResult]:
    replies: list[ForwardResult] = yield [request]
    return replies[0]


def forward_together(requests: list[ForwardRequest]) -> Work[list[ForwardResult]]:
    replies: list[ForwardResult] = yield requests
    return replies


def project(hidden: Floats) -> Work[list[Logits]]:
    logits: list[Logits] = yield LogitsRequest(hidden)
    return logits


def next_logits(ids: list[int]) -> Work[Logits]:
    states = yield from forward(ForwardRequest(ids))
    [logits] = yield from project(states.hidden)
    return logits.alone()

"""The requests that work can make of the engine.

Work is a generator. It yields a request, is resumed with the reply, and returns its result. The functions here
are the typed way to make a request, as in `logits = yield from project(hidden)`.
"""

from collections.abc import Generator
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Protocol

from unembed.arrays import Floats
from unembed.backends.base import Backend
from unembed.backends.edits import Edit
from unembed.backends.logits import Logits
from unembed.backends.pages import KVSequence

MAX_LOGIT_ROWS = 36  # Work should ask for no more rows at once, since each is as long as the vocabulary.


class Proposals(NamedTuple):
    """More ids to run after a request's own. `branches` has other ids to try in place of some, by their index."""

    ids: list[int]
    branches: dict[int, int]


class DecodeHook(Protocol):
    """The engine calls these methods around a decode step: a forward pass in which no sequence is in prefill."""

    def before_decode(self, backend: Backend, batch: list[tuple[ForwardRequest, KVSequence]]) -> list[Proposals]:
        """Return what to run after each request's own ids, leaving every KV sequence as it was."""

    def after_decode(self, seconds: float) -> None:
        """Receive the time that the forward pass and its logits took."""


@dataclass(slots=True)
class ForwardRequest:
    """A request for the hidden states of the last `wanted` of `ids`. The engine computes only what isn't cached."""

    ids: list[int]
    wanted: int = 1
    sites: tuple[str, ...] = ()  # The backend's sites whose activations are wanted too, at the same positions.
    edits: tuple[Edit, ...] = ()
    cacheable: bool = True  # Set this to False if no later request is likely to start with these ids.
    hook: DecodeHook | None = None  # All of one engine's requests that have a hook must have the same one.


class ForwardResult(NamedTuple):
    """The reply to a ForwardRequest. Each array has a row for every wanted position and proposed id.

    `hidden` then has one for each branch.
    """

    hidden: Floats
    sites: dict[str, Floats]
    proposed: list[tuple[int, ...]]  # For each of those further rows, these are the proposed ids that lead up to it.


class LogitsRequest(NamedTuple):
    """A request for the logits of some hidden states."""

    hidden: Floats


class Emit(NamedTuple):
    """A request to hand an event to the caller at once, ahead of the result."""

    event: object


class Progress(NamedTuple):
    """The event that long work emits to say how far it has got."""

    done: int
    total: int


type Work[T] = Generator[list[ForwardRequest] | LogitsRequest | Emit, Any, T]


def forward(request: ForwardRequest) -> Work[ForwardResult]:
    results: list[ForwardResult] = yield [request]
    return results[0]


def forward_together(requests: list[ForwardRequest]) -> Work[list[ForwardResult]]:
    """Make several requests at once, so that they can share forward passes."""
    results: list[ForwardResult] = yield requests
    return results


def project(hidden: Floats) -> Work[list[Logits]]:
    """Apply the model's output head to each row of `hidden`."""
    logits: list[Logits] = yield LogitsRequest(hidden)
    return logits


def next_logits(ids: list[int]) -> Work[Logits]:
    """Compute the logits of the token that follows `ids`."""
    result = yield from forward(ForwardRequest(ids))
    [logits] = yield from project(result.hidden)
    return logits.copy()


def edited[T](work: Work[T], edits: tuple[Edit, ...]) -> Work[T]:
    """Run the work with these edits added to each of its forward requests."""
    if not edits:
        return (yield from work)

    def changed(request: Any) -> Any:
        if isinstance(request, list):
            return [replace(each, edits=edits + each.edits) for each in request]
        return request

    try:
        request = next(work)
        while True:
            request = work.send((yield changed(request)))
    except StopIteration as end:
        result: T = end.value
        return result

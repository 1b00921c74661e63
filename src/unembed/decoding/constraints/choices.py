"""The constraint to one of a list of texts. Each is written in its usual tokens."""

import heapq
import math
from dataclasses import dataclass, field
from functools import lru_cache
from itertools import count
from typing import NamedTuple

import numpy as np

from unembed.arrays import Mask
from unembed.decoding.distribution import Distribution
from unembed.engine.requests import ForwardRequest, Work, forward_together, project
from unembed.errors import InputError
from unembed.prompts import EncodedPrompt
from unembed.text.tokenizer import Tokenizer

_FORKS_AT_ONCE = 12


@dataclass
class _Fork:
    """A place in the tree of the choices' tokens."""

    branches: dict[int, _Fork] = field(default_factory=dict)
    ends_a_choice: bool = False


class _Start(NamedTuple):
    """Of one or more choices. They sort by cost, and then by the order they were found in."""

    cost: float  # minus its log-probability
    order: int
    ids: list[int]
    fork: _Fork | None  # where it leads, unless it is a whole choice


@lru_cache(8)
def _tree(
    tokenizer: Tokenizer, choices: tuple[str, ...], spaces: tuple[str, ...], ends: tuple[int, ...], previous: int | None
) -> _Fork:
    """`spaces` are what may go before a choice, by preference."""
    root = _Fork()
    for choice in choices:
        spellings = (tokenizer.encode_exactly(space + choice, ends, previous) for space in spaces)
        ids = next(filter(None, spellings), None)
        if ids is None:
            raise InputError(f"This model's tokens can't spell the choice {choice[:60]!r}.")
        fork = root
        for token in ids:
            fork = fork.branches.setdefault(token, _Fork())
        fork.ends_a_choice = True
    return root


class ChoiceConstraint:
    def __init__(self, choices: tuple[str, ...], prompt: EncodedPrompt, tokenizer: Tokenizer) -> None:
        self._prompt = prompt
        self._tokenizer = tokenizer
        spelling = tokenizer.token_bytes
        spaced = [choice.startswith(" ") for choice in choices]
        # Choices that bring a space supply the one that a template owes, but not one that the user wrote.
        owes_space = prompt.owes_space and not (prompt.is_chat and all(spaced))
        self.hides_space = owes_space or (not any(spaced) and (prompt.hides_space or spelling.implies_spaces))
        spaces: tuple[str, ...] = ("",)
        if self.hides_space:
            spaces = (" ",) if owes_space else (" ", "")
        previous = prompt.ids[-1] if spelling.marks_word_ends else None
        self._root = _tree(tokenizer, choices, spaces, tuple(prompt.end_ids), previous)

    def allowed(self, generated: list[int]) -> Mask | None:
        fork = self._root
        for token in generated:
            fork = fork.branches[token]
        if not fork.branches:
            return None
        allowed = np.zeros(self._tokenizer.size, bool)
        allowed[list(fork.branches)] = True
        allowed[self._prompt.end_ids] = fork.ends_a_choice
        return allowed

    def likeliest(self, room: int) -> Work[list[int]]:
        """The tokens of the most likely choice, found by always following the likeliest starts of choices.

        A choice that begins another, as 1 does 10, counts only as far as the text doesn't go on into that one.
        `room` is the tokens that the model's context has left.
        """
        order = count()
        heap = [_Start(0.0, next(order), [], self._root)]
        while heap[0].fork:
            starts: list[_Start] = []
            while heap and heap[0].fork and len(starts) < _FORKS_AT_ONCE:
                starts.append(heapq.heappop(heap))
            states = yield from forward_together([ForwardRequest(self._prompt.ids + start.ids) for start in starts])
            logits = yield from project(np.concatenate([each.hidden for each in states]))
            for (cost, _, ids, fork), row in zip(starts, logits, strict=True):
                assert fork
                distribution = Distribution(row, self._tokenizer)
                logprobs = {token: distribution.logprob(token) for token in fork.branches}
                for token, branch in fork.branches.items():
                    onward = branch if branch.branches and len(ids) + 1 < room else None
                    heapq.heappush(heap, _Start(cost - logprobs[token], next(order), [*ids, token], onward))
                if fork.ends_a_choice:
                    stops = max(1 - math.fsum(map(math.exp, logprobs.values())), 1e-300)
                    heapq.heappush(heap, _Start(cost - math.log(stops), next(order), ids, None))
        return heap[0].ids

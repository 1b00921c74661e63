"""Constrained decoding to one of a list of texts, each in its usual tokenization."""

import heapq
import math
from dataclasses import dataclass, field
from itertools import count
from typing import NamedTuple

import numpy as np

from unembed.arrays import Mask
from unembed.decoding.constraints.base import tokenizer_lru_cache
from unembed.decoding.distribution import Distribution
from unembed.engine.requests import ForwardRequest, Work, forward_together, project
from unembed.errors import InputError
from unembed.prompts import EncodedPrompt
from unembed.text.tokenizer import Tokenizer

_PREFIXES_PER_PASS = 12


@dataclass
class _TrieNode:
    """A node in the trie of the choices' token ids."""

    children: dict[int, _TrieNode] = field(default_factory=dict)
    ends_a_choice: bool = False


class _Prefix(NamedTuple):
    """A prefix of one or more choices. Prefixes sort by cost, and then by the order they were found in."""

    cost: float  # This is the negative log-probability.
    order: int
    ids: list[int]
    node: _TrieNode | None  # This is None for a whole choice.


@tokenizer_lru_cache(8)
def _build_trie(
    tokenizer: Tokenizer, choices: tuple[str, ...], spaces: tuple[str, ...], ends: tuple[int, ...], previous: int | None
) -> _TrieNode:
    """Build the trie of the choices. Each gets the first of `spaces` in front with which it can be tokenized."""
    root = _TrieNode()
    for choice in choices:
        encodings = (tokenizer.encode_exactly(space + choice, ends, previous) for space in spaces)
        ids = next(filter(None, encodings), None)
        if ids is None:
            raise InputError(f"This model's tokens can't spell the choice {choice[:60]!r}.")
        node = root
        for token in ids:
            node = node.children.setdefault(token, _TrieNode())
        node.ends_a_choice = True
    return root


class ChoiceConstraint:
    """The Constraint for the setting `choice`."""

    def __init__(self, choices: tuple[str, ...], prompt: EncodedPrompt, tokenizer: Tokenizer) -> None:
        self._prompt = prompt
        self._tokenizer = tokenizer
        token_bytes = tokenizer.token_bytes
        spaced = [choice.startswith(" ") for choice in choices]
        # Choices that bring a space supply the one that a template owes, but not one that the user wrote.
        requires_space = prompt.requires_space and not (prompt.is_chat and all(spaced))
        self.strips_space = requires_space or (not any(spaced) and (prompt.strips_space or token_bytes.implies_spaces))
        spaces: tuple[str, ...] = ("",)
        if self.strips_space:
            spaces = (" ",) if requires_space else (" ", "")
        previous = prompt.ids[-1] if token_bytes.marks_word_ends else None
        self._root = _build_trie(tokenizer, choices, spaces, tuple(prompt.end_ids), previous)

    def allowed(self, generated: list[int]) -> Mask | None:
        node = self._root
        for token in generated:
            node = node.children[token]
        if not node.children:
            return None
        allowed = np.zeros(self._tokenizer.size, bool)
        allowed[list(node.children)] = True
        allowed[self._prompt.end_ids] = node.ends_a_choice
        return allowed

    def likeliest(self, before: list[int], room: int) -> Work[list[int]]:
        """Find the ids of the likeliest choice after the ids `before` by best-first search, in `room` tokens.

        A choice that begins another, as 1 begins 10, doesn't get the probability of going on into that one.
        """
        order = count()
        heap = [_Prefix(0.0, next(order), [], self._root)]
        while heap[0].node:
            prefixes: list[_Prefix] = []
            while heap and heap[0].node and len(prefixes) < _PREFIXES_PER_PASS:
                prefixes.append(heapq.heappop(heap))
            results = yield from forward_together([ForwardRequest(before + each.ids) for each in prefixes])
            logits = yield from project(np.concatenate([each.hidden for each in results]))
            for (cost, _, ids, node), row in zip(prefixes, logits, strict=True):
                assert node
                distribution = Distribution(row, self._tokenizer)
                logprobs = {token: distribution.logprob(token) for token in node.children}
                for token, child in node.children.items():
                    onward = child if child.children and len(ids) + 1 < room else None
                    heapq.heappush(heap, _Prefix(cost - logprobs[token], next(order), [*ids, token], onward))
                if node.ends_a_choice:
                    stop_prob = max(1 - math.fsum(map(math.exp, logprobs.values())), 1e-300)
                    heapq.heappush(heap, _Prefix(cost - math.log(stop_prob), next(order), ids, None))
        return heap[0].ids

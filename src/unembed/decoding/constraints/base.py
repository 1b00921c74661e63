"""What every kind of constraint provides, and how they keep what they have built for a tokenizer."""

import weakref
from collections.abc import Callable
from functools import lru_cache, wraps
from typing import Any, Protocol, cast

import numpy as np

from unembed.arrays import Mask
from unembed.text.tokenizer import Tokenizer

ANY_TOKEN: Mask = np.ones(0, bool)  # This stands for a mask that allows every token, which needn't be applied.


class Constraint(Protocol):
    """The interface of constrained decoding."""

    strips_space: bool  # If so, the first token may begin with a space that isn't part of the text.

    def allowed(self, generated: list[int]) -> Mask | None:
        """Return the mask of tokens that may follow, or ANY_TOKEN, or None if the text is complete."""


class FreeText:
    """The Constraint that allows any text, for other constraints to wrap."""

    def __init__(self, strips_space: bool) -> None:
        self.strips_space = strips_space

    def allowed(self, generated: list[int]) -> Mask | None:
        return ANY_TOKEN


def accepts(constraint: Constraint, tokens: list[int]) -> bool:
    """Return whether a constraint allows a text to start with these tokens."""
    for count, token in enumerate(tokens):
        mask = constraint.allowed(tokens[:count])
        if mask is None or not (mask is ANY_TOKEN or mask[token]):
            return False
    return True


def tokenizer_lru_cache[Function: Callable[..., Any]](size: int) -> Callable[[Function], Function]:
    """Cache a function whose first argument is a tokenizer, as `lru_cache` does, without keeping that alive."""

    def decorate(function: Function) -> Function:
        caches = weakref.WeakKeyDictionary[Tokenizer, Callable[..., Any]]()

        @wraps(function)
        def cached(tokenizer: Tokenizer, *arguments: Any) -> Any:
            if tokenizer not in caches:
                reference = weakref.ref(tokenizer)
                caches[tokenizer] = lru_cache(size)(lambda *others: function(reference(), *others))
            return caches[tokenizer](*arguments)

        return cast(Function, cached)

    return decorate

"""What every kind of constraint provides."""

from typing import Protocol

import numpy as np

from unembed.arrays import Mask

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

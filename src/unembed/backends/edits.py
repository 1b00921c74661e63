"""Changes to the values at the decoder's sites."""

from dataclasses import dataclass, field
from hashlib import blake2b
from typing import NamedTuple

import numpy as np

from unembed.arrays import Floats


@dataclass(frozen=True)
class Edit:
    """Values to add to some columns of a site, or to put in their place.

    A vector is for every position. A matrix has a row a position, and leaves later positions alone.
    Edits that do the same are equal, so that they can key the prefix cache.
    """

    site: str
    values: Floats = field(compare=False)
    overwrites: bool = False
    first_column: int = 0
    _contents: tuple[tuple[int, ...], bytes] = field(init=False, repr=False)

    def __post_init__(self) -> None:
        values = np.array(self.values, np.float32)  # a copy, which its owner can't change under the cache
        object.__setattr__(self, "values", values)
        object.__setattr__(self, "_contents", (values.shape, blake2b(values.tobytes()).digest()))

    @property
    def columns(self) -> slice:
        return slice(self.first_column, self.first_column + self.values.shape[-1])


class BatchedEdit(NamedTuple):
    """The edits of one site over a whole pass, with a row a token: x becomes x × scale + shift."""

    scale: Floats
    shift: Floats

    @classmethod
    def idle(cls, rows: int, width: int) -> BatchedEdit:
        """x × 1 + -0 has the very bits of x, so rows that no edit is for are untouched."""
        return cls(np.ones((rows, width), np.float32), np.full((rows, width), -0.0, np.float32))

    def include(self, edit: Edit, top: int, positions: range) -> None:
        """The rows from `top` on hold these positions of a sequence that has this edit."""
        values = edit.values
        count = len(positions)
        if values.ndim == 2:
            values = values[positions.start : positions.stop]
            count = len(values)
        cells = slice(top, top + count), edit.columns
        if edit.overwrites:
            self.scale[cells] = 0
            self.shift[cells] = values
        else:
            self.shift[cells] += values

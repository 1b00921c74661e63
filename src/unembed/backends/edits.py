"""Edits of the activations at the decoder's sites, as used for steering, ablation and activation patching."""

from dataclasses import dataclass, field
from hashlib import blake2b
from typing import NamedTuple

import numpy as np

from unembed.arrays import Floats


@dataclass(frozen=True)
class Edit:
    """An edit adds `values` to a site's columns from `first_column` on, or replaces them if it `overwrites`.

    A vector applies to every position. A matrix has a row for each position from `first_position` on, and leaves the
    others alone. Edits with the same effect are equal, so that they can be keys in the prefix cache.
    """

    site: str
    values: Floats = field(compare=False)
    overwrites: bool = False
    first_column: int = 0
    first_position: int = 0
    _contents: tuple[tuple[int, ...], bytes] = field(init=False, repr=False)

    def __post_init__(self) -> None:
        values = np.array(self.values, np.float32)  # a copy, so that the caller can't change a key of the cache
        object.__setattr__(self, "values", values)
        object.__setattr__(self, "_contents", (values.shape, blake2b(values.tobytes()).digest()))

    @property
    def columns(self) -> slice:
        return slice(self.first_column, self.first_column + self.values.shape[-1])

    def reaches(self, position: int) -> bool:
        return self.values.ndim == 1 or 0 <= position - self.first_position < len(self.values)


class BatchedEdit(NamedTuple):
    """All the edits of one site in a forward pass, with a row for each token: x becomes x × scale + shift."""

    scale: Floats
    shift: Floats

    @classmethod
    def identity(cls, rows: int, width: int) -> BatchedEdit:
        """Make an edit that changes nothing, since x × 1 + -0 has exactly the bits of x."""
        return cls(np.ones((rows, width), np.float32), np.full((rows, width), -0.0, np.float32))

    def include(self, edit: Edit, row_start: int, positions: range) -> None:
        """Add one sequence's edit. The batch's rows from `row_start` on hold these `positions` of that sequence."""
        values = edit.values
        count = len(positions)
        if values.ndim == 2:
            offset = positions.start - edit.first_position
            values = values[max(0, offset) : max(0, offset + count)]
            row_start += max(0, -offset)
            count = len(values)
        cells = slice(row_start, row_start + count), edit.columns
        if edit.overwrites:
            self.scale[cells] = 0
            self.shift[cells] = values
        else:
            self.shift[cells] += values

"""The per-row metadata of a forward pass, kept at fixed addresses so that a CUDA graph can be replayed."""

import math
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from unembed.backends.base import MAX_ROWS, AllocatedFeed
from unembed.backends.pages import PAGE_TOKENS
from unembed.backends.torch_backend import BLANK

_BUCKET_ROWS = 32


class PassShape(NamedTuple):
    """Passes of the same shape launch the same kernels, so they can share a CUDA graph."""

    rows: int  # with padding
    is_decoding: bool  # whether every feed has one token

    @classmethod
    def of(cls, feeds: list[AllocatedFeed]) -> PassShape:
        """Round the rows up to a power of two or a multiple of 32, so that a few shapes serve every pass."""
        rows = sum(len(feed.tokens) for feed in feeds)
        padded = min(1 << (rows - 1).bit_length(), math.ceil(rows / _BUCKET_ROWS) * _BUCKET_ROWS)
        return cls(padded, rows == len(feeds))


class Batch(NamedTuple):
    """The metadata of a pass. Each tensor has a number for each row, which is 0 for a padding row."""

    tokens: Tensor
    positions: Tensor
    rows_before: Tensor  # in the same feed
    rows_left: Tensor  # in the same feed, this one included
    first_page: Tensor  # where the sequence's pages start in `page_table`
    initial_state: Tensor  # the recurrent state that the feed goes on from
    new_state: Tensor  # where the state after this row goes, or 0 if it isn't kept
    page_table: Tensor  # the handles of every sequence's pages, one sequence after another
    memory: dict[str, Tensor]  # as in PassState
    is_decoding: bool


_COLUMNS = Batch._fields.index("page_table")
_TABLE_START = _COLUMNS * MAX_ROWS


class BatchBuffer:
    """Holds a Batch in one buffer, so that it reaches the device in one copy."""

    def __init__(self, max_positions: int, device: str) -> None:
        size = MAX_ROWS * (_COLUMNS + math.ceil(max_positions / PAGE_TOKENS))
        self._host = np.zeros(size, np.int64)
        self._rows = self._host[:_TABLE_START].reshape(_COLUMNS, MAX_ROWS).T
        self._device = torch.zeros(size, dtype=torch.int64, device=device)
        self._views: dict[int, tuple[Tensor, Tensor]] = {}  # of the start of both buffers, by its length

    def fill(self, feeds: list[AllocatedFeed], shape: PassShape) -> None:
        """Write the feeds' metadata, padded to the shape's rows, and start copying it to the device."""
        records: list[tuple[int, ...]] = []
        page_table: list[int] = []
        for tokens, start, handles, initial_state, new_states in feeds:
            records += [
                (token, start + i, i, len(tokens) - i, len(page_table), initial_state or BLANK, new_states.get(i, 0))
                for i, token in enumerate(tokens)
            ]
            page_table += handles
        records += [(0,) * _COLUMNS] * (shape.rows - len(records))
        self._rows[: shape.rows] = records
        self._host[_TABLE_START : _TABLE_START + len(page_table)] = page_table
        end = _TABLE_START + (1 << len(page_table).bit_length())
        if end not in self._views:  # making them takes as long as the copy
            self._views[end] = self._device[:end], torch.from_numpy(self._host[:end])
        target, source = self._views[end]
        target.copy_(source, non_blocking=True)

    def batch(self, shape: PassShape, memory: dict[str, Tensor]) -> Batch:
        """Return views of the buffer, which show whatever it was last filled with."""
        columns = self._device[:_TABLE_START].view(_COLUMNS, MAX_ROWS)[:, : shape.rows]
        return Batch._make([*columns, self._device[_TABLE_START:], memory, shape.is_decoding])

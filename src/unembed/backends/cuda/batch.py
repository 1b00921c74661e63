"""The per-row metadata of a forward pass, kept at fixed addresses so that a CUDA graph can be replayed."""

import math
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from unembed.backends.base import MAX_ROWS, AllocatedFeed
from unembed.backends.pages import PAGE_TOKENS
from unembed.backends.torch_backend import BLANK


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


_COLUMNS = Batch._fields.index("page_table")


class BatchBuffer:
    """Holds a Batch in one buffer, so that it reaches the device in one copy."""

    def __init__(self, max_positions: int, device: str) -> None:
        size = MAX_ROWS * (_COLUMNS + math.ceil(max_positions / PAGE_TOKENS))
        self._host = np.zeros(size, np.int64)
        self._device = torch.zeros(size, dtype=torch.int64, device=device)

    def fill(self, feeds: list[AllocatedFeed], rows: int) -> None:
        """Write the feeds' metadata, padded to `rows` rows, and start copying it to the device."""
        records: list[tuple[int, ...]] = []
        page_table: list[int] = []
        for tokens, start, handles, initial_state, new_states, _ in feeds:
            records += [
                (token, start + i, i, len(tokens) - i, len(page_table), initial_state or BLANK, new_states.get(i, 0))
                for i, token in enumerate(tokens)
            ]
            page_table += handles
        records += [(0,) * _COLUMNS] * (rows - len(records))
        table_start = _COLUMNS * MAX_ROWS
        end = table_start + len(page_table)
        self._host[:table_start].reshape(_COLUMNS, MAX_ROWS).T[:rows] = records
        self._host[table_start:end] = page_table
        self._device[:end].copy_(torch.from_numpy(self._host[:end]), non_blocking=True)

    def batch(self, rows: int, memory: dict[str, Tensor]) -> Batch:
        """Return views of the buffer, which show whatever it was last filled with."""
        table_start = _COLUMNS * MAX_ROWS
        columns = self._device[:table_start].view(_COLUMNS, MAX_ROWS)[:, :rows]
        return Batch._make([*columns, self._device[table_start:], memory])

"""Lay out a matrix of a GGUF file's quantised blocks for kernels/blocks.py."""

import math
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np

from unembed.arrays import Array, Ints
from unembed.backends.cpu import ggml, layout, pack
from unembed.checkpoint.gguf.blocks import GgufTensor
from unembed.errors import CheckpointError
from unembed.systems.resources import usable_cores

_THREADS = min(4, usable_cores())  # more would mostly wait for the GIL
type BlockReader = Callable[[GgufTensor], Iterable[Array]]


@dataclass(frozen=True)
class BlockMatrix:
    """Some quantised tensors, stacked. `group_order` is as in layout.OP, or None if the columns are in order."""

    parts: list[GgufTensor]
    group_order: Ints | None
    lanes: int

    @classmethod
    def of(cls, parts: list[GgufTensor], lanes: int) -> BlockMatrix | None:
        """Return None if the kernels can't multiply these parts as they are, which then have to be widened."""
        if not parts or any(part.dtype not in ggml.TYPES or part.columns != parts[0].columns for part in parts):
            return None
        ends = np.cumsum([part.shape[0] for part in parts])
        if any(
            end % lanes and part.dtype != after.dtype for end, part, after in zip(ends, parts, parts[1:], strict=False)
        ):
            return None  # a panel has one type
        if parts[0].columns is None:
            return cls(parts, None, lanes)
        groups = np.argsort(parts[0].columns).reshape(-1, layout.GROUP_SIZE)  # the input that each column multiplies
        order = groups[:, 0] // layout.GROUP_SIZE
        are_whole = np.array_equal(groups, order[:, None] * layout.GROUP_SIZE + np.arange(layout.GROUP_SIZE))
        return cls(parts, order, lanes) if are_whole else None

    def _table(self) -> memoryview:
        """Return the PANEL records, padded to whole cache lines."""
        inputs = self.parts[0].shape[1]
        part_of_panel = np.repeat(range(len(self.parts)), [part.shape[0] for part in self.parts])[:: self.lanes]
        kinds = [ggml.TYPES[self.parts[index].dtype][0] for index in part_of_panel]
        table = np.zeros(layout.round_up(len(kinds), 64 // math.gcd(64, layout.PANEL.itemsize)), layout.PANEL)
        starts = np.cumsum([table.nbytes, *(inputs // kind.block * kind.size * self.lanes for kind in kinds)])
        table[: len(kinds)] = [
            (start, kind.size * self.lanes, *kind) for start, kind in zip(starts, kinds, strict=False)
        ]
        return table.view(np.uint8).data

    def _packed_rows(self, part: GgufTensor, rows: Array) -> memoryview:
        kind, take_apart = ggml.TYPES[part.dtype]
        blocks = take_apart(rows.reshape(len(rows) * part.shape[1] // kind.block, -1))
        if any((half[:, 1] & 0x7C == 0x7C).any() for half in (blocks.scale, blocks.minimum) if half is not None):
            raise CheckpointError(f"Tensor `{part.name}` holds NaN or infinite values. Use an earlier or intact copy.")
        return pack.pack_blocks(blocks, len(rows), kind.bits, self.lanes)

    def _whole_panels(self, read: BlockReader) -> Iterator[tuple[GgufTensor, Array]]:
        left_over: list[Array] = []  # rows that share a panel with those of the next part
        for part in self.parts:
            for chunk in read(part):
                rows = np.concatenate([*left_over, chunk]) if left_over else chunk
                whole = len(rows) // self.lanes * self.lanes
                left_over = [rows[whole:]] if whole < len(rows) else []
                if whole:
                    yield part, rows[:whole]
        for rows in left_over:
            yield self.parts[-1], rows

    def packed(self, read: BlockReader) -> Iterator[memoryview]:
        """Yield the table of panels, and then the panels."""
        yield self._table()
        with ThreadPoolExecutor(_THREADS) as pool:
            yield from pool.map(
                lambda each: self._packed_rows(*each), self._whole_panels(read), buffersize=2 * _THREADS
            )

"""Read a GGUF tensor's rows, either as ggml's blocks or dequantised.

Importing the `gguf` package is slow, so it waits until a tensor is needed, which in a warm start is never.
"""

import math
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from unembed.arrays import Array, Ints
from unembed.checkpoint.gguf.header import TensorRecord, raise_damaged
from unembed.errors import CheckpointError

FLOAT_TYPES = ("F32", "F16", "BF16")


@dataclass(frozen=True)
class GgufTensor:
    """A tensor of a GGUF file, with the reordering that undoes what the converter did to it.

    A row is everything under one index of the first dimension, and is a whole number of ggml's blocks.
    """

    name: str
    file: Path
    shape: tuple[int, ...]
    dtype: str  # This is ggml's name for the type, such as Q4_K.
    offset: int
    row_bytes: int
    rows: tuple[int, ...] | None = None  # If set, row i is the stored row `rows[i]`.
    columns: tuple[int, ...] | None = None  # If set, column i is the stored column `columns[i]`.
    is_minus_exp: bool = False  # If set, the file has -exp(x) in place of each value x.

    @classmethod
    def of(cls, record: TensorRecord) -> GgufTensor:
        """Describe a tensor, after checking that its type can be dequantised and that the file holds all of it."""
        import gguf

        known = gguf.GGMLQuantizationType
        dtype = known(record.type_id).name if record.type_id in known else f"number {record.type_id}"
        if dtype not in FLOAT_TYPES and not hasattr(gguf.quants, dtype):
            raise CheckpointError(
                f"Tensor `{record.name}` has ggml's type {dtype}, which is not implemented. "
                "Use another of the model's files, such as Q4_K_M or Q8_0."
            )
        block_size, block_bytes = gguf.GGML_QUANT_SIZES[known[dtype]]
        if 0 in record.shape or record.shape[-1] % block_size:
            raise_damaged(record.file, f"`{record.name}` has the shape {record.shape}, which {dtype} can't have")
        if len(record.shape) == 1 and dtype not in FLOAT_TYPES:
            raise CheckpointError(f"The vector `{record.name}` is {dtype}, but only matrices may be quantised.")
        row_bytes = math.prod(record.shape[1:]) // block_size * block_bytes
        if record.offset + record.shape[0] * row_bytes > record.file.stat().st_size:
            raise_damaged(record.file, f"`{record.name}` runs past the end of the file")
        return cls(record.name, record.file, record.shape, dtype, record.offset, row_bytes)

    @property
    def size(self) -> int:
        return self.shape[0] * self.row_bytes

    def part(self, start: int, height: int) -> GgufTensor:
        """Return `height` of the stored rows, from `start` on."""
        return replace(self, shape=(height, *self.shape[1:]), offset=self.offset + start * self.row_bytes)

    def with_rows(self, order: Ints) -> GgufTensor:
        return replace(self, shape=(len(order), *self.shape[1:]), rows=tuple(order.tolist()))

    def of_expert(self, expert: int) -> GgufTensor:
        """Return one expert's matrix, from a tensor that holds them all."""
        return replace(self.part(expert, 1), shape=self.shape[1:], row_bytes=self.row_bytes // self.shape[1])

    def read_blocks(self, rows: slice = slice(None)) -> Array:
        """Return a range of rows as uint8, of shape [rows, bytes in a row]. The columns stay in the stored order."""
        wanted = range(self.shape[0])[rows] if self.rows is None else self.rows[rows]
        first, count = min(wanted), max(wanted) + 1 - min(wanted)
        data = np.fromfile(self.file, np.uint8, count * self.row_bytes, offset=self.offset + first * self.row_bytes)
        if len(data) < count * self.row_bytes:
            raise_damaged(self.file, f"`{self.name}` runs past the end of the file")
        stored = data.reshape(count, self.row_bytes)
        return stored if self.rows is None else stored[np.array(wanted) - first]

    def read(self, rows: slice = slice(None)) -> Array:
        """Return a range of rows as float32."""
        import gguf

        data = self.read_blocks(rows)
        with np.errstate(all="ignore"):  # The caller reports values that aren't finite.
            values = gguf.dequantize(data, gguf.GGMLQuantizationType[self.dtype])
            values = np.log(-values) if self.is_minus_exp else values
        values = values.reshape(len(data), *self.shape[1:])
        return values if self.columns is None else values.take(self.columns, -1)

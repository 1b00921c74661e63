"""Write a decoder's tensors to the prepared copy, each once and a chunk at a time."""

from collections.abc import Callable, Iterable, Iterator

import numpy as np
import torch
from torch import Tensor

from unembed.arrays import Array, Ints
from unembed.backends.cpu import pack
from unembed.backends.cpu.block_matrices import BlockMatrix
from unembed.backends.cpu.calibrate import WeightReader
from unembed.backends.cpu.layout import WeightFormat
from unembed.backends.cpu.quantize import Quantized

FORMATS = {
    torch.float32: WeightFormat.FLOAT32,
    torch.float16: WeightFormat.FLOAT16,
    torch.bfloat16: WeightFormat.BFLOAT16,
}


def _array(tensor: Tensor) -> Array:
    return (tensor.view(torch.uint16) if tensor.dtype == torch.bfloat16 else tensor).numpy()


class WeightWriter:
    """Each method packs a tensor, appends it with `write`, and returns its offset in the file."""

    def __init__(self, write: Callable[..., int], reader: WeightReader, lanes: int) -> None:
        self.lanes = lanes
        self._write = write
        self.reader = reader
        self._offsets: dict[Tensor, int] = {}
        self._block_offsets: dict[Tensor, int] = {}
        self._zeros: dict[int, Tensor] = {}
        self.vector(torch.zeros(0))  # so that no real weight has offset 0

    def _write_all(self, parts: Iterable[memoryview]) -> int:
        """Write parts without a gap, and return the offset of the first."""
        offsets = [self._write(part, is_aligned=not index) for index, part in enumerate(parts)]
        return offsets[0]

    def vector(self, tensor: Tensor | None) -> int:
        if tensor is None:
            return 0
        if tensor not in self._offsets:
            self._offsets[tensor] = self._write(pack.pack_vector(_array(tensor.float())))
        return self._offsets[tensor]

    def bias(self, tensor: Tensor | None, size: int) -> int:
        return self.vector(self._zeros.setdefault(size, torch.zeros(size)) if tensor is None else tensor)

    def block_matrix(self, weight: Tensor) -> BlockMatrix | None:
        """Return a matrix's quantised blocks, if the kernels can take it in that form."""
        return BlockMatrix.of(self.reader.gguf_parts(weight), self.lanes)

    def blocks(self, weight: Tensor, matrix: BlockMatrix) -> int:
        if weight not in self._block_offsets:
            self._block_offsets[weight] = self._write_all(matrix.packed(self.reader.blocks))
        return self._block_offsets[weight]

    def table(self, numbers: Ints | None) -> int:
        return 0 if numbers is None else self._write(numbers.astype(np.int32).view(np.uint8).data)

    def matrix(self, weight: Tensor) -> int:
        if weight not in self._offsets:
            packed = (pack.pack_floats(_array(chunk), self.lanes) for chunk in self.reader.chunks(weight))
            self._offsets[weight] = self._write_all(packed)
        return self._offsets[weight]

    def quantized(self, quantized: Quantized, bias: Tensor | None, in_panels: bool = True) -> tuple[int, int]:
        """Write quantized weights and their bias, and return the offsets of both."""
        shifts = []

        def packed() -> Iterator[memoryview]:
            for rows in quantized.rows:
                shifts.append(rows.shifts)
                if in_panels:
                    yield pack.pack_integers(_array(rows.codes), _array(rows.scales), quantized.bits, self.lanes)
                else:
                    yield pack.pack_rows(_array(rows.codes), _array(rows.scales.float()))

        weight = self._write_all(packed())
        return weight, self.vector(torch.cat(shifts) + (0 if bias is None else bias))

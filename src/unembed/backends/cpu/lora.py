"""Add LoRA matrices to a loaded program. The prepared copy isn't touched, so all adapters share it."""

import numpy as np

from unembed.arrays import Array, Floats
from unembed.backends.base import MAX_ROWS
from unembed.backends.cpu import layout, pack
from unembed.backends.cpu.layout import OpCode, WeightFormat
from unembed.backends.cpu.runtime import address, allocate
from unembed.backends.lora import LoraMatrices


def _as_bfloat16(matrix: Floats) -> Array:
    return ((matrix.view(np.uint32) + 0x8000) >> 16).astype(np.uint16)


def _spans(up: Floats, lanes: int) -> Array:
    """Return the first nonzero column of each panel of a block-diagonal matrix, and the count from it to the last."""
    padded = np.pad(up, ((0, -len(up) % lanes), (0, 0)))
    used: Array = np.asarray(padded.reshape(-1, lanes, up.shape[1]).any(axis=1))
    first = used.argmax(axis=1)
    count = np.where(used.any(axis=1), up.shape[1] - used[:, ::-1].argmax(axis=1) - first, 0)
    return np.stack([first, count], axis=1).astype(np.int32)


class LoraProgram:
    """A program with LoRA added, and the memory that it points to. `indexes` has each layer's place in `ops`."""

    def __init__(
        self, ops: Array, indexes: dict[str, int], matrices: dict[str, LoraMatrices], lanes: int, is_draft: bool
    ) -> None:
        stride = layout.round_up(max(len(pair.down) for pair in matrices.values()), 32) + 16
        self._projected = allocate(4 * stride * MAX_ROWS)  # x downᵀ
        self._zeros = allocate(4 * stride)
        layers = sorted(matrices, key=indexes.__getitem__)
        weight_format = WeightFormat.BFLOAT16 if is_draft else WeightFormat.FLOAT32
        parts = []
        for layer in layers:
            down, up = map(_as_bfloat16, matrices[layer]) if is_draft else matrices[layer]
            parts.append(pack.pack_floats(down, lanes))
            parts.append(pack.pack_floats(up, lanes, split=False))  # since a panel reads only its span of inputs
            parts.append(_spans(matrices[layer].up, lanes).data)
        addresses = iter(self._copy_weights(parts))

        ops = ops.copy()
        down_ops = np.zeros(len(layers), layout.OP)
        insert_at = []
        for layer, down_op in zip(layers, down_ops, strict=True):
            linear = ops[indexes[layer]]
            is_quantized = linear["format"] >= WeightFormat.INTEGER  # in which case a QUANTIZE or SLICE precedes it
            insert_at.append(indexes[layer] - 1 if is_quantized else indexes[layer])
            rank, inputs = matrices[layer].down.shape
            down_op["opcode"] = OpCode.LINEAR
            down_op["x"] = ops[insert_at[-1]]["x"]
            down_op["out"] = linear["y"] = address(self._projected), stride
            down_op["inputs"] = inputs
            down_op["outputs"] = linear["lora_rank"] = rank
            down_op["format"] = linear["lora_format"] = weight_format
            down_op["bias"] = address(self._zeros)
            down_op["weight"] = next(addresses)
            linear["lora_weight"] = next(addresses)
            linear["lora_spans"] = next(addresses)
        self.ops: Array = np.insert(ops, insert_at, down_ops)

    def _copy_weights(self, parts: list[memoryview]) -> list[int]:
        """Copy arrays into one block, each at the start of a cache line, and return their addresses."""
        starts = np.cumsum([0, *(layout.round_up(part.nbytes, 64) for part in parts)]).tolist()
        self._weights = allocate(starts[-1], huge_pages=True)
        for start, part in zip(starts, parts, strict=False):
            self._weights[start : start + part.nbytes] = np.frombuffer(part, np.uint8)
        return [address(self._weights) + start for start in starts[:-1]]

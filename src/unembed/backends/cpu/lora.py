"""Adds an adapter's side paths to a linked program. The prepared copy isn't touched, so all adapters share it."""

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
    """For each panel, the first of the columns that aren't all zeros, and how many there are from that to the last."""
    padded = np.pad(up, ((0, -len(up) % lanes), (0, 0)))
    used: Array = np.asarray(padded.reshape(-1, lanes, up.shape[1]).any(axis=1))
    first = used.argmax(axis=1)
    count = np.where(used.any(axis=1), up.shape[1] - used[:, ::-1].argmax(axis=1) - first, 0)
    return np.stack([first, count], axis=1).astype(np.int32)


class LoraProgram:
    """It owns the memory that its `ops` point to. `places` has the index of each layer's operation."""

    def __init__(
        self, ops: Array, places: dict[str, int], paths: dict[str, LoraMatrices], lanes: int, is_draft: bool
    ) -> None:
        stride = layout.round_up(max(len(path.down) for path in paths.values()), 32) + 16
        self._reduced = allocate(4 * stride * MAX_ROWS)  # x downᵀ
        self._zeros = allocate(4 * stride)
        layers = sorted(paths, key=places.__getitem__)
        form = WeightFormat.BFLOAT16 if is_draft else WeightFormat.FLOAT32
        parts = []
        for layer in layers:
            matrices = map(_as_bfloat16, paths[layer]) if is_draft else paths[layer]
            parts += [*(pack.pack_floats(each, lanes) for each in matrices), _spans(paths[layer].up, lanes).data]
        addresses = iter(self._keep(parts))

        ops = ops.copy()
        reductions = np.zeros(len(layers), layout.OP)
        befores = []
        for layer, reduction in zip(layers, reductions, strict=True):
            linear = ops[places[layer]]
            befores.append(
                places[layer] - 1 if linear["format"] == WeightFormat.INTEGER else places[layer]
            )  # its QUANTIZE
            rank, inputs = paths[layer].down.shape
            reduction["kind"] = OpCode.LINEAR
            reduction["x"] = ops[befores[-1]]["x"]
            reduction["out"] = linear["y"] = address(self._reduced), stride
            reduction["inputs"] = inputs
            reduction["outputs"] = linear["side_rank"] = rank
            reduction["format"] = linear["side_format"] = form
            reduction["bias"] = address(self._zeros)
            reduction["weight"] = next(addresses)
            linear["side_weight"] = next(addresses)
            linear["side_spans"] = next(addresses)
        self.ops: Array = np.insert(ops, befores, reductions)

    def _keep(self, parts: list[memoryview]) -> list[int]:
        """Copy them into one block, each at the start of a cache line, and return their addresses."""
        starts = np.cumsum([0, *(layout.round_up(part.nbytes, 64) for part in parts)]).tolist()
        self._weights = allocate(starts[-1], huge_pages=True)
        for start, part in zip(starts, parts, strict=False):
            self._weights[start : start + part.nbytes] = np.frombuffer(part, np.uint8)
        return [address(self._weights) + start for start in starts[:-1]]

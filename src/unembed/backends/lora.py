"""An adapter's LoRA matrices, arranged for the decoder's linear layers: y = x Wᵀ + (x downᵀ) upᵀ.

Where one layer fuses several of the checkpoint's projections, their `down` are stacked and `up` is block diagonal.
"""

from typing import NamedTuple

import numpy as np

from unembed.arrays import Floats
from unembed.checkpoint.adapters import Adapter
from unembed.checkpoint.numpy_arrays import read_arrays
from unembed.checkpoint.tensors import ProjectionSlot, deinterleave_heads, raise_adapter_mismatch
from unembed.errors import CheckpointError


class LoraMatrices(NamedTuple):
    down: Floats
    up: Floats


def lora_matrices(adapter: Adapter, projections: dict[str, ProjectionSlot]) -> dict[str, LoraMatrices]:
    """Return the LoRA matrices by layer name. `projections` says where each stored matrix lies in the decoder."""
    values = dict(read_arrays(adapter.file)) if adapter.block_lora else {}
    parts: dict[str, list[LoraMatrices]] = {}
    for name, pair in adapter.block_lora.items():
        slot = projections.get(name)
        down, up = values[pair.down.name], values[pair.up.name]
        assert down is not None and up is not None
        if slot is None or down.shape[1] != slot.inputs or len(up) * slot.repeats != slot.outputs:
            raise_adapter_mismatch(pair.down)
        if not (np.isfinite(down).all() and np.isfinite(up).all()):
            raise CheckpointError(f"The adapter's `{name}` holds NaN or infinite values. Use an earlier copy.")
        if slot.interleaving:
            up = deinterleave_heads(up, *slot.interleaving)
        padded = np.zeros((slot.layer_outputs, up.shape[1]), np.float32)
        padded[slot.first_output : slot.first_output + slot.outputs] = (up.astype(np.float32) * pair.scale).repeat(
            slot.repeats, 0
        )
        parts.setdefault(slot.layer, []).append(LoraMatrices(down.astype(np.float32), padded))
    return {
        layer: LoraMatrices(np.vstack([each.down for each in matrices]), np.hstack([each.up for each in matrices]))
        for layer, matrices in parts.items()
    }

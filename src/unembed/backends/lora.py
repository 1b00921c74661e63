"""An adapter's LoRA matrices, arranged for the decoder's linear layers: y = x Wᵀ + (x downᵀ) upᵀ.

Where several of the checkpoint's projections are one layer here, their `down` are stacked and `up` has a block each.
"""

from typing import NamedTuple

import numpy as np

from unembed.arrays import Floats
from unembed.checkpoint.adapters import Adapter
from unembed.checkpoint.numpy_arrays import read_arrays
from unembed.checkpoint.tensors import ProjectionSlot, fits_nothing, regrouped
from unembed.errors import CheckpointError


class LoraMatrices(NamedTuple):
    down: Floats
    up: Floats


def lora_matrices(adapter: Adapter, projections: dict[str, ProjectionSlot]) -> dict[str, LoraMatrices]:
    """By the names of our layers. `projections` are by the checkpoint's plain names."""
    values = dict(read_arrays(adapter.file)) if adapter.side_paths else {}
    parts: dict[str, list[LoraMatrices]] = {}
    for name, low_rank in adapter.side_paths.items():
        place = projections.get(name)
        down, up = values[low_rank.down.name], values[low_rank.up.name]
        assert down is not None and up is not None
        if place is None or down.shape[1] != place.inputs or len(up) != place.outputs:
            fits_nothing(low_rank.down)
        if not (np.isfinite(down).all() and np.isfinite(up).all()):
            raise CheckpointError(f"The adapter's `{name}` holds NaN or infinite values. Use an earlier copy.")
        if place.interleaving:
            up = regrouped(up, *place.interleaving)
        placed = np.zeros((place.layer_outputs, up.shape[1]), np.float32)
        placed[place.first_output : place.first_output + place.outputs] = up.astype(np.float32) * low_rank.scale
        parts.setdefault(place.layer, []).append(LoraMatrices(down.astype(np.float32), placed))
    return {
        layer: LoraMatrices(np.vstack([each.down for each in paths]), np.hstack([each.up for each in paths]))
        for layer, paths in parts.items()
    }

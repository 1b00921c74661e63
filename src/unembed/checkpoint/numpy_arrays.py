"""Read a small safetensors file without importing torch. `safetensors.numpy` can't, if the file has bfloat16."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np
import safetensors

from unembed.arrays import Floats

_TYPES = {"F64": "<f8", "F32": "<f4", "F16": "<f2"}


def read_arrays(path: Path) -> Iterator[tuple[str, Floats | None]]:
    """Yield each tensor's name and values. The values are None unless they are floats."""
    for name, tensor in safetensors.deserialize(path.read_bytes()):
        if tensor["dtype"] == "BF16":  # A bfloat16 is the upper half of a float32.
            values = (np.frombuffer(tensor["data"], "<u2").astype(np.uint32) << 16).view(np.float32)
            yield name, values.reshape(tensor["shape"])
        elif tensor["dtype"] in _TYPES:
            yield name, np.frombuffer(tensor["data"], _TYPES[tensor["dtype"]]).reshape(tensor["shape"])
        else:
            yield name, None

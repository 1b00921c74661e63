"""A linear layer, in whichever format its weights have."""

import numpy as np

from unembed.backends.cpu.kernels.blocks import block_product
from unembed.backends.cpu.kernels.matmul import (
    Matrix,
    float_product,
    in_order,
    panel_bytes,
    panel_shape,
    product5,
    product8,
)
from unembed.backends.cpu.kernels.vector import LANES, TARGET, Pointer, Struct, bfloats, floats, halves, kernel, words
from unembed.backends.cpu.layout import GROUP_SIZE, WeightFormat

HAS_BLOCKS = TARGET.has_blocks  # Numba compiles nothing that a false constant guards
# Prefetching leads reading by these bytes: in each half of a float panel, and in a quantized one.
_FLOAT_LEAD, _INTEGER_LEAD = 128 * LANES, 8192


@kernel
def _add_lora(op: Struct, rows: int, panel: int, out: Matrix) -> None:
    first, depth = np.int64(words(op.lora_spans)[2 * panel]), np.int64(words(op.lora_spans)[2 * panel + 1])
    y = floats(op.y.address) + first, op.y.stride
    start = (panel * op.lora_rank + first) * LANES
    following = start + op.lora_rank * LANES
    if op.lora_format == WeightFormat.BFLOAT16:
        narrow = bfloats(op.lora_weight)
        float_product(rows, out, out, y, narrow + start, in_order(depth), narrow + following, narrow + following)
    else:
        wide = floats(op.lora_weight)
        float_product(rows, out, out, y, wide + start, in_order(depth), wide + following, wide + following)


@kernel
def linear(op: Struct, rows: int, panel: int, scratch: Pointer) -> None:
    """Compute one panel of out = x · w + bias, with any LoRA term."""
    size = panel_bytes(op)
    groups = -(-op.inputs // GROUP_SIZE)
    w = op.weight + panel * size
    near, far = w + (_INTEGER_LEAD if op.format == WeightFormat.INTEGER else _FLOAT_LEAD), w + size
    shape = panel_shape(op)
    out = floats(op.out.address) + panel * LANES, op.out.stride
    bias = floats(op.bias) + panel * LANES, np.int64(0)  # the same for every row
    x = floats(op.x.address), op.x.stride
    if op.format == WeightFormat.BFLOAT16:
        float_product(rows, out, bias, x, bfloats(w), shape, bfloats(near), bfloats(far))
    elif op.format == WeightFormat.FLOAT16:
        float_product(rows, out, bias, x, halves(w), shape, halves(near), halves(far))
    elif op.format == WeightFormat.FLOAT32:
        float_product(rows, out, bias, x, floats(w), shape, floats(near), floats(far))
    elif HAS_BLOCKS and op.format == WeightFormat.BLOCKS:
        block_product(op, rows, panel, out, bias[0], scratch)
    elif op.bits == 5:
        product5(rows, out, bias, x, words(w), groups, words(near), words(far))
    else:
        product8(rows, out, bias, x, words(w), groups, words(near), words(far))
    if op.lora_weight:
        _add_lora(op, rows, panel, out)

"""Cut activations into the int8 slices that multiply a GGUF file's quantised weights.

The first slice is the row rounded to int8, the next is what that left over in steps 128 times as fine, and so on.
Three slices hold 22 bits, which is about float32's precision, and one is `quantize` int8.

Each group of a sliced row has a header of floats, and then the bytes of each slice.
"""

import numpy as np

from unembed.backends.cpu.kernels.block_unpacking import HALF_GROUP
from unembed.backends.cpu.kernels.matmul import QUADS
from unembed.backends.cpu.kernels.rowwise import mask_tail, row_of
from unembed.backends.cpu.kernels.vector import (
    LANES,
    TARGET,
    Pointer,
    Struct,
    absolute,
    fma,
    int8s,
    kernel,
    lane_max,
    lane_sum,
    load,
    maximum,
    round_even,
    store,
    to_int,
    words,
)
from unembed.backends.cpu.layout import EXACT_SLICES, GROUP_SIZE, SLICED_HEADER_WORDS

SLICE_BITS = 7  # each slice's steps are finer than the last one's by this many bits
STEP, _SUMS = 0, 1  # the header has the last slice's step, then the sum of the group and of each of its halves
KEEPS_FLOATS = not TARGET.has_dot_product  # see block_floats.py
_LAST_VECTOR = GROUP_SIZE - LANES  # of a group, which is also its first if one vector holds it all


@kernel
def group_words(slices: int) -> int:
    return SLICED_HEADER_WORDS + slices * QUADS


@kernel
def input_sum(group: Pointer, parts: int, part: int) -> Pointer:
    """Return where a group has the sum of one of its `parts`, of which there are one or two."""
    return group + (_SUMS + parts - 1 + part)


@kernel
def floats_of(row: Pointer, op: Struct) -> Pointer:
    """Return the copy of an exact row as floats, which follows its slices."""
    return row + op.inputs // GROUP_SIZE * group_words(EXACT_SLICES)


@kernel
def slice_row(op: Struct, row: int) -> None:
    for group in range(op.inputs // GROUP_SIZE):
        x = row_of(op.x, row) + GROUP_SIZE * (np.int64(words(op.group_order)[group]) if op.group_order else group)
        out = row_of(op.out, row) + group * group_words(op.slices)
        first, last = load(x), load(x + _LAST_VECTOR)
        if KEEPS_FLOATS and op.slices > 1:
            values = floats_of(row_of(op.out, row), op) + group * GROUP_SIZE
            store(values, first * 2.0**-24)
            store(values + _LAST_VECTOR, last * 2.0**-24)
        step = lane_max(maximum(absolute(first), absolute(last))) * np.float32(1 / 127)
        inverse = np.float32(1) / (step + np.float32(1e-30))
        for index in range(op.slices):
            first_steps, last_steps = round_even(first * inverse), round_even(last * inverse)
            codes = int8s(out + group_words(index))
            store(codes, to_int(first_steps))
            store(codes + _LAST_VECTOR, to_int(last_steps))
            first, last = fma(first_steps, -step, first), fma(last_steps, -step, last)
            out[STEP] = step
            step, inverse = step * np.float32(1 / (1 << SLICE_BITS)), inverse * np.float32(1 << SLICE_BITS)
        first, last = load(x) - first, load(x + _LAST_VECTOR) - last  # as they were rounded
        low = lane_sum(mask_tail(np.int64(HALF_GROUP), first))  # which keeps a NaN
        high = lane_sum(last - mask_tail(np.int64(LANES - HALF_GROUP), last))
        out[_SUMS], out[_SUMS + 1], out[_SUMS + 2] = low + high, low, high

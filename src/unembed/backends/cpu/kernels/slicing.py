"""Cut activations into the int8 slices that multiply a GGUF file's quantised weights.

Each group of a row is rounded to integers, and a slice holds one of their bytes, starting with the highest. Three
slices hold 24 bits, which is about float32's precision, and one is `quantize` int8.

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
    add_words,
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
    finest = np.float32(1 << 8 * (op.slices - 1))  # the last slice's steps in one of the first's
    for group in range(op.inputs // GROUP_SIZE):
        x = row_of(op.x, row) + GROUP_SIZE * (np.int64(words(op.group_order)[group]) if op.group_order else group)
        out = row_of(op.out, row) + group * group_words(op.slices)
        first, last = load(x), load(x + _LAST_VECTOR)
        if KEEPS_FLOATS and op.slices > 1:
            values = floats_of(row_of(op.out, row), op) + group * GROUP_SIZE
            store(values, first * 2.0**-24)
            store(values + _LAST_VECTOR, last * 2.0**-24)
        step = lane_max(maximum(absolute(first), absolute(last))) * np.float32(1 / 127) / finest
        inverse = np.float32(1) / (step + np.float32(1e-30))
        first, last = round_even(first * inverse), round_even(last * inverse)
        first_digits, last_digits = to_int(first), to_int(last)
        for index in range(op.slices - 1, -1, -1):
            codes = int8s(out + group_words(index))
            store(codes, first_digits)
            store(codes + _LAST_VECTOR, last_digits)
            # A byte of 128 or more is read as negative, so it carries one into the next.
            first_digits, last_digits = add_words(128, first_digits) >> 8, add_words(128, last_digits) >> 8
        low = lane_sum(mask_tail(np.int64(HALF_GROUP), first))  # which keeps a NaN
        high = lane_sum(last - mask_tail(np.int64(LANES - HALF_GROUP), last))
        out[STEP], out[_SUMS], out[_SUMS + 1], out[_SUMS + 2] = step, (low + high) * step, low * step, high * step

"""Products with a GGUF file's quantised weights, by integer dot products.

Those take 8-bit activations, so a row is cut into slices: the row rounded to int8, then what that left over in steps
128 times as fine, and so on. Three slices hold 22 bits, which is about float32's precision, and one is `quantize` int8.
"""

from collections.abc import Callable

import numpy as np

from unembed.backends.cpu.kernels.block_bytes import float_chunk_product, scale_inputs
from unembed.backends.cpu.kernels.block_unpacking import (
    CHUNK,
    HALF_GROUP,
    MORE_SCRATCH,
    SCALES,
    SHIFTS,
    code_bits,
    codes_of,
    prefetch_bytes,
    unpack_chunk,
)
from unembed.backends.cpu.kernels.matmul import (
    QUADS,
    Kernel,
    Matrix,
    code_reader,
    dispatch_by_height,
    from_row,
    integer_dots,
)
from unembed.backends.cpu.kernels.rowwise import mask_tail, row_of
from unembed.backends.cpu.kernels.vector import (
    BYTE_BIAS,
    LANES,
    TARGET,
    Pointer,
    Struct,
    Tile,
    absolute,
    add_words,
    broadcast,
    every_row,
    floats,
    fma,
    int8s,
    kernel,
    lane_max,
    lane_sum,
    load,
    load_rows,
    maximum,
    panel_at,
    round_even,
    store,
    store_rows,
    to_float,
    to_int,
    words,
)
from unembed.backends.cpu.layout import EXACT_SLICES, GROUP_SIZE, SLICE_WORDS

_SLICE_BITS = 7  # each slice's steps are finer than the last one's by this many bits
_BYTES_TAKE_FLOATS = not TARGET.has_dot_product  # see block_bytes.py
_PREFETCH_LEAD = 2048  # bytes by which prefetching starts beyond the next chunk's start
_LAST_VECTOR = GROUP_SIZE - LANES  # of a group, which is also its first if one vector holds it all


@kernel
def _after_slice(row: Pointer, op: Struct) -> Pointer:
    return row + op.inputs // GROUP_SIZE * SLICE_WORDS


@kernel
def slice_row(op: Struct, row: int) -> None:
    """Cut a row into slices, which are spaced evenly over its row of `out`.

    The first has each group's step and sums too, and is followed by the row as floats where those may be needed.
    """
    for group in range(op.inputs // GROUP_SIZE):
        x = row_of(op.x, row) + GROUP_SIZE * (np.int64(words(op.group_order)[group]) if op.group_order else group)
        out = row_of(op.out, row) + group * SLICE_WORDS
        first, last = load(x), load(x + _LAST_VECTOR)
        step = lane_max(maximum(absolute(first), absolute(last))) * np.float32(1 / 127)
        inverse = np.float32(1) / (step + np.float32(1e-30))
        for index in range(op.slices):
            first_steps, last_steps = round_even(first * inverse), round_even(last * inverse)
            codes = int8s(out + index * (op.out.stride // op.slices))
            store(codes, to_int(first_steps))
            store(codes + _LAST_VECTOR, to_int(last_steps))
            first, last = fma(first_steps, -step, first), fma(last_steps, -step, last)
            out[QUADS] = step
            step, inverse = step * np.float32(1 / (1 << _SLICE_BITS)), inverse * np.float32(1 << _SLICE_BITS)
        first, last = load(x) - first, load(x + _LAST_VECTOR) - last  # as they were rounded
        if _BYTES_TAKE_FLOATS and op.slices > 1:
            values = _after_slice(row_of(op.out, row), op) + group * GROUP_SIZE
            store(values, scale_inputs(first))
            store(values + _LAST_VECTOR, scale_inputs(last))
        low = lane_sum(mask_tail(np.int64(HALF_GROUP), first))  # which keeps a NaN
        high = lane_sum(last - mask_tail(np.int64(LANES - HALF_GROUP), last))
        out[QUADS + 1], out[QUADS + 2], out[QUADS + 3] = low + high, low, high


def _slice_joiner(bits: int) -> Kernel:
    """Make a kernel that adds up the dot products of each row's three slices, in steps of the last."""

    @kernel
    def join(dots: Tile) -> Tile:
        first = every_row(dots, 0, EXACT_SLICES)
        rest = add_words(every_row(dots, 1, EXACT_SLICES) << _SLICE_BITS, every_row(dots, 2, EXACT_SLICES))
        if bits == 8:  # the sum might not fit in 32 bits
            return fma(to_float(first), 1 << 2 * _SLICE_BITS, to_float(rest))
        return to_float(add_words(first << 2 * _SLICE_BITS, rest))

    return join


def _block_tile(bits: int, parts: int) -> Callable[[int], Kernel]:
    """Return a maker of microkernels for codes of at most `bits`, with `parts` scales to a group.

    A tile's rows are slices, and it adds to the sums of each row's first one. `ahead` is what each should prefetch.
    """
    quads, read, join = QUADS // parts, code_reader(4 if bits == 4 else 8), _slice_joiner(bits)

    def make(height: int) -> Kernel:
        add_dots = integer_dots(read, bits, quads, height)
        add_rounded, add_exact = _accumulator(1, height), _accumulator(EXACT_SLICES, max(1, height // EXACT_SLICES))

        @kernel
        def tile(sums: Pointer, x: Matrix, scratch: Pointer, groups: int, slices: int, ahead: Matrix) -> None:
            group_bytes = ahead[1] * height // groups + 1
            for group in range(groups):
                prefetch_bytes(ahead[0] + group * group_bytes, group_bytes)
                inputs, codes = (x[0] + group * SLICE_WORDS, x[1]), codes_of(scratch, group)
                nothing = broadcast(words(inputs[0]), x[1], height) & 0
                for part in range(parts):
                    dots = add_dots(nothing, codes, part * quads, (words(inputs[0]), x[1]))
                    scales = scratch + (group * parts + part) * LANES
                    if slices > 1 and height > 1:
                        add_exact(sums, join(dots), scales, inputs, parts + part)
                    else:
                        add_rounded(sums, to_float(dots), scales, inputs, parts + part)

        return tile

    return make


def _accumulator(slices: int, rows: int) -> Kernel:
    """Make a kernel that scales the dot products of some `rows`, and adds them and the shift's part to their sums."""

    @kernel
    def add(sums: Pointer, dots: Tile, scales: Pointer, inputs: Matrix, which_sum: int) -> None:
        steps = broadcast(inputs[0] + QUADS, slices * inputs[1], rows)
        input_sums = broadcast(inputs[0] + (QUADS + which_sum), slices * inputs[1], rows)
        shifted = fma(load(scales + SHIFTS), input_sums, load_rows(sums, slices * LANES, rows))
        store_rows(sums, slices * LANES, fma(dots, load(scales + SCALES) * steps, shifted))

    return add


def _chunk_product(bits: int, parts: int) -> Kernel:
    run_tile = dispatch_by_height(_block_tile(bits, parts), TARGET.slice_heights)

    @kernel
    def product(count: int, x: Matrix, scratch: Pointer, groups: int, slices: int, ahead: Matrix) -> None:
        row = 0
        while row < count:
            sums = scratch + (MORE_SCRATCH + row * LANES)
            row += run_tile(count - row, (sums, from_row(x, row), scratch, groups, slices, from_row(ahead, row)))

    return product


_product4, _product5, _product6, _product8 = (_chunk_product(*kind) for kind in ((4, 1), (5, 1), (6, 2), (8, 1)))


@kernel
def block_product(op: Struct, rows: int, index: int, out: Matrix, bias: Pointer, scratch: Pointer) -> None:
    """Compute the panel `index` of out = x · w + bias, where x has been cut into slices."""
    panel = panel_at(op.weight, index)
    has_bytes = panel.bits == 8 or panel.is_iq4 > 0
    count, sums = rows * op.slices, (scratch + MORE_SCRATCH, op.slices * LANES)
    for row in range(rows):
        store(from_row(sums, row)[0], load(bias))
    w, stride = op.weight + panel.start, op.x.stride // op.slices
    for first in range(0, op.inputs, CHUNK):
        groups = min(CHUNK, op.inputs - first) // GROUP_SIZE
        end = unpack_chunk(panel, w, groups * GROUP_SIZE, panel.offset - has_bytes * BYTE_BIAS, scratch)
        x = floats(op.x.address) + first // GROUP_SIZE * SLICE_WORDS, stride
        ahead = int8s(end + _PREFETCH_LEAD), (end - w) // count + 1  # each slice has a share, so memory is never idle
        if code_bits(panel) == 4:
            _product4(count, x, scratch, groups, op.slices, ahead)
        elif has_bytes and _BYTES_TAKE_FLOATS and op.slices > 1:
            values, input_sums = _after_slice(floats(op.x.address), op) + first, x[0] + (QUADS + 1)
            shares = ahead[0], ahead[1] * op.slices
            float_chunk_product(rows, sums, (values, op.x.stride), (input_sums, op.x.stride), scratch, groups, shares)
        elif has_bytes:
            _product8(count, x, scratch, groups, op.slices, ahead)
        elif panel.bits == 5:
            _product5(count, x, scratch, groups, op.slices, ahead)
        else:
            _product6(count, x, scratch, groups, op.slices, ahead)
        w = end
    for row in range(rows):
        store(from_row(out, row)[0], load(from_row(sums, row)[0]))

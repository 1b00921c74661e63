"""Products with a GGUF file's quantised weights, which stay packed and keep their exact values.

A thread unpacks a chunk of a panel into its scratch space, as a byte for each code and floats for each group's scale
and shift, and multiplies every row by that with integer dot products. Those take 8-bit activations, so a row is cut
into slices: the row rounded to int8, then what that left over rounded to int8, and so on. Three slices are as precise
as float32, and one is `quantize` int8.
"""

from collections.abc import Callable

import numpy as np

from unembed.backends.cpu.kernels.matmul import QUADS, Kernel, Matrix, code_reader, integer_dots, tiled_product
from unembed.backends.cpu.kernels.rowwise import mask_tail, row_of
from unembed.backends.cpu.kernels.vector import (
    BYTE_BIAS,
    LANES,
    TARGET,
    Pointer,
    Struct,
    absolute,
    broadcast,
    floats,
    fma,
    halves,
    int8s,
    iq4_values,
    kernel,
    lane,
    lane_max,
    lane_sum,
    load,
    load_rows,
    maximum,
    panel_at,
    prefetch,
    round_even,
    store,
    store_rows,
    to_float,
    to_int,
    token_at,
    words,
    zeros,
)
from unembed.backends.cpu.layout import GROUP_SIZE, SLICE_WORDS, UNPACKED_BYTES

_CHUNK = UNPACKED_BYTES // LANES  # inputs, which make a whole number of blocks
_HALF_GROUP = GROUP_SIZE // 2  # the fewest inputs that share a scale
# These are offsets in the scratch space, in 32-bit words.
_SCALES = UNPACKED_BYTES // 4
_ZEROS = _SCALES + 2 * LANES * _CHUNK // _HALF_GROUP  # a loop that zeroed the sums could become a call to memset
_SUMS = _ZEROS + LANES
_PREFETCH_LEAD = 2048  # bytes by which prefetching starts beyond the next chunk's start
_LAST_VECTOR = GROUP_SIZE - LANES  # of a group, which is also its first if one vector holds it all


@kernel
def slice_row(op: Struct, row: int) -> None:
    """Cut a row into slices, which are spaced evenly over its row of `out`."""
    for group in range(op.inputs // GROUP_SIZE):
        x = row_of(op.x, row) + GROUP_SIZE * (np.int64(words(op.group_order)[group]) if op.group_order else group)
        first, last = load(x), load(x + _LAST_VECTOR)
        for index in range(op.slices):
            out = row_of(op.out, row) + (index * (op.out.stride // op.slices) + group * SLICE_WORDS)
            scale = lane_max(maximum(absolute(first), absolute(last))) * np.float32(1 / 127)
            inverse = np.float32(1) / (scale + np.float32(1e-30))
            first_steps, last_steps = round_even(first * inverse), round_even(last * inverse)
            store(int8s(out), to_int(first_steps))
            store(int8s(out) + _LAST_VECTOR, to_int(last_steps))
            low = lane_sum(mask_tail(np.int64(_HALF_GROUP), first_steps))  # which keeps a NaN
            high = lane_sum(last_steps - mask_tail(np.int64(LANES - _HALF_GROUP), last_steps))
            out[QUADS], out[QUADS + 1] = scale, (low + high) * scale
            out[QUADS + 2], out[QUADS + 3] = low * scale, high * scale
            first, last = fma(first_steps, -scale, first), fma(last_steps, -scale, last)


def _unpacker(bits: int, is_iq4: bool = False) -> Kernel:
    read = code_reader(bits)

    @kernel
    def unpack(w: Pointer, codes: Pointer) -> None:
        for quad in range(QUADS):
            store(codes + quad * LANES, iq4_values(read(w, quad)) if is_iq4 else read(w, quad))

    return unpack


_unpack2, _unpack3, _unpack4, _unpack5, _unpack6, _unpack8 = map(_unpacker, (2, 3, 4, 5, 6, 8))
_unpack_iq4 = _unpacker(4, is_iq4=True)
_read_byte_codes = code_reader(8)


@kernel
def _unpack_chunk(panel: Struct, w: int, inputs: int, offset: int, scratch: Pointer) -> int:
    """Unpack the weights at the address `w` so that each is code × scale + shift, and return the next address."""
    bits, block, groups = panel.bits, panel.block, panel.groups
    has_minimum, is_iq4 = panel.has_minimum, panel.is_iq4
    codes, scales = words(scratch), scratch + _SCALES
    while inputs:
        block_scale = load(halves(w))
        block_minimum = load(halves(w) + LANES) if has_minimum else zeros()
        w += 2 * LANES * (1 + has_minimum)
        for _ in range(groups):
            scale, minimum = block_scale, block_minimum
            if groups > 1:
                scale = scale * load(int8s(w))
                if has_minimum:
                    minimum = minimum * load(int8s(w) + LANES)
                w += LANES * (1 + has_minimum)
            store(scales, scale)
            store(scales + LANES, fma(scale, -offset, minimum))
            scales = scales + 2 * LANES
        for _ in range(block // GROUP_SIZE):
            if is_iq4:
                _unpack_iq4(words(w), codes)
            elif bits == 4:
                _unpack4(words(w), codes)
            elif bits == 6:
                _unpack6(words(w), codes)
            elif bits == 8:
                _unpack8(words(w), codes)
            elif bits == 5:
                _unpack5(words(w), codes)
            elif bits == 3:
                _unpack3(words(w), codes)
            else:
                _unpack2(words(w), codes)
            w += 4 * LANES * bits
            codes = codes + QUADS * LANES
        inputs -= block
    return w


def _block_tile(bits: int, parts: int) -> Callable[[int], Kernel]:
    """Return a maker of microkernels for unpacked codes of at most `bits`, with `parts` scales to a group."""
    quads = QUADS // parts

    def make(height: int) -> Kernel:
        add_dots = integer_dots(_read_byte_codes, bits, quads, height)

        @kernel
        def tile(out: Matrix, start: Matrix, x: Matrix, w: Pointer, groups: int, ahead: Pointer) -> None:
            sums = load_rows(start[0], start[1], height)
            for group in range(groups):
                inputs = x[0] + group * SLICE_WORDS
                codes, scales = w + group * QUADS * LANES, floats(w) + (_SCALES + group * parts * 2 * LANES)
                for plane in range(bits + 1):
                    prefetch(ahead + (group * (bits + 1) + plane) * LANES)
                nothing = broadcast(words(inputs), x[1], height) & 0
                for part in range(parts):
                    dots = add_dots(nothing, codes, part * quads, (words(inputs), x[1]))
                    scale, shift = load(scales + 2 * part * LANES), load(scales + (2 * part + 1) * LANES)
                    sums = fma(to_float(dots) * scale, broadcast(inputs + QUADS, x[1], height), sums)
                    sums = fma(shift, broadcast(inputs + (QUADS + parts + part), x[1], height), sums)
            store_rows(out[0], out[1], sums)

        return tile

    return make


_product4, _product6, _product8 = (
    tiled_product(_block_tile(bits, parts), TARGET.slice_heights) for bits, parts in ((4, 1), (6, 2), (8, 1))
)
_product5 = _product4 if TARGET.has_dot_product else tiled_product(_block_tile(5, 1), TARGET.slice_heights)


@kernel
def block_product(op: Struct, rows: int, index: int, out: Matrix, bias: Pointer, scratch: Pointer) -> None:
    """Compute the panel `index` of out = x · w + bias, where x has been cut into slices."""
    panel = panel_at(op.weight, index)
    has_bytes = panel.bits == 8 or panel.is_iq4 > 0
    count, codes, sums = rows * op.slices, words(scratch), (scratch + _SUMS, np.int64(LANES))
    start = scratch + _ZEROS, np.int64(0)
    store(start[0], zeros())
    w, stride = op.weight + panel.start, op.x.stride // op.slices
    for first in range(0, op.inputs, _CHUNK):
        inputs = min(_CHUNK, op.inputs - first)
        w = _unpack_chunk(panel, w, inputs, panel.offset - has_bytes * BYTE_BIAS, scratch)
        x = floats(op.x.address) + first // GROUP_SIZE * SLICE_WORDS, stride
        groups, ahead = inputs // GROUP_SIZE, words(w + _PREFETCH_LEAD)
        if has_bytes:
            _product8(count, sums, start, x, codes, groups, ahead, ahead)
        elif panel.block == panel.groups * _HALF_GROUP:
            _product6(count, sums, start, x, codes, groups, ahead, ahead)
        elif panel.bits == 5:
            _product5(count, sums, start, x, codes, groups, ahead, ahead)
        else:
            _product4(count, sums, start, x, codes, groups, ahead, ahead)
        start = sums
    for row in range(rows):
        total = zeros()
        for each in range(op.slices):  # the smallest first
            total = total + load(sums[0] + ((row + 1) * op.slices - 1 - each) * LANES)
        store(out[0] + row * out[1], total + load(bias))


@kernel
def embed_blocks(op: Struct, call: Struct, row: int, scratch: Pointer) -> None:
    """Look a row up, as `rowwise.embed` does."""
    token = token_at(call.tokens, row)
    index = token.position if op.by_position else token.id
    panel, out = panel_at(op.weight, index // LANES), row_of(op.out, row)
    w = op.weight + panel.start
    for first in range(0, op.inputs, _CHUNK):
        inputs = min(_CHUNK, op.inputs - first)
        w = _unpack_chunk(panel, w, inputs, np.int64(panel.offset), scratch)
        for k in range(inputs):
            codes = (load(words(scratch) + k // 4 * LANES) >> (k % 4 * 8)) & 255
            scales = scratch + (_SCALES + k * panel.groups // panel.block * 2 * LANES)
            out[first + k] = lane(fma(to_float(codes), load(scales), load(scales + LANES)), index % LANES) * op.factor

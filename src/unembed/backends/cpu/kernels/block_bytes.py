"""Exact products with a GGUF file's 8-bit codes, for a CPU that has no dot product of bytes.

There, each int8 slice would have to multiply the codes a nibble at a time, so float32 is twice as fast.
"""

from unembed.backends.cpu.kernels.block_unpacking import SCALES, SHIFTS, codes_of, prefetch_bytes
from unembed.backends.cpu.kernels.matmul import QUADS, Kernel, Matrix, dispatch_by_height, from_row
from unembed.backends.cpu.kernels.vector import (
    LANES,
    TARGET,
    Pointer,
    Tile,
    bits_as_float,
    broadcast,
    fma,
    kernel,
    lane_numbers,
    load,
    load_rows,
    store_rows,
    to_float,
    to_int,
    where,
    words,
    zeros,
)
from unembed.backends.cpu.layout import GROUP_SIZE, SLICE_WORDS

_HEIGHTS = TARGET.float_heights[1:]  # codes take two more registers than float weights do
_SHORT = _HEIGHTS[0] // 2  # the tallest tile that has the registers to sum both halves of a group at once
_HALF_QUADS = QUADS // 2


@kernel
def scale_inputs(values: Tile) -> Tile:
    """Make up for a quad's second and third codes being masked in place, and so 2⁸ and 2¹⁶ times as large."""
    byte = to_float(to_int(lane_numbers()) & 3)
    return values * where(byte < 3, bits_as_float(to_int(byte * -8 + 127) << 23), zeros() + 1)


def _tile(height: int) -> Kernel:
    @kernel
    def add_quad(sums: Tile, x: Matrix, w: Pointer, quad: int) -> Tile:
        inputs, codes = x[0] + 4 * quad, load(w + quad * LANES)
        sums = fma(broadcast(inputs, x[1], height), to_float(codes & 0xFF), sums)
        sums = fma(broadcast(inputs + 1, x[1], height), to_float(codes & 0xFF00), sums)
        sums = fma(broadcast(inputs + 2, x[1], height), to_float(codes & 0xFF0000), sums)
        return fma(broadcast(inputs + 3, x[1], height), to_float(codes >> 24), sums)

    @kernel
    def tile(out: Matrix, x: Matrix, input_sums: Matrix, scratch: Pointer, groups: int, ahead: Matrix) -> None:
        group_bytes = ahead[1] * height // groups + 1
        for group in range(groups):
            prefetch_bytes(ahead[0] + group * group_bytes, group_bytes)
            inputs, w, scales = (x[0] + group * GROUP_SIZE, x[1]), codes_of(scratch, group), scratch + group * LANES
            low = high = to_float(broadcast(words(x[0]), x[1], height) & 0)
            for quad in range(_HALF_QUADS):
                low = add_quad(low, inputs, w, quad)
                if height <= _SHORT:  # or each addition would wait for the last
                    high = add_quad(high, inputs, w, _HALF_QUADS + quad)
            totals = broadcast(input_sums[0] + group * SLICE_WORDS, input_sums[1], height)
            shifted = fma(load(scales + SHIFTS), totals, load_rows(out[0], out[1], height))
            store_rows(out[0], out[1], fma(low, load(scales + SCALES), shifted))
            if height > _SHORT:
                for quad in range(_HALF_QUADS):
                    high = add_quad(high, inputs, w, _HALF_QUADS + quad)
            store_rows(out[0], out[1], fma(high, load(scales + SCALES), load_rows(out[0], out[1], height)))

    return tile


_run_tile = dispatch_by_height(_tile, _HEIGHTS)


@kernel
def float_chunk_product(
    rows: int, out: Matrix, x: Matrix, input_sums: Matrix, scratch: Pointer, groups: int, ahead: Matrix
) -> None:
    """Add to `out` the product of an unpacked chunk and `x`, which went through `scale_inputs`."""
    row = 0
    while row < rows:
        matrices = from_row(out, row), from_row(x, row), from_row(input_sums, row)
        row += _run_tile(rows - row, (*matrices, scratch, groups, from_row(ahead, row)))

"""Multiply an unpacked chunk of a GGUF file's weights exactly, in float32, on a CPU that has no dot product of bytes.

There, slices are quicker only for small codes. A larger one overflows a 16-bit sum after a product or two, and
`dot_bytes` can't take the -128 that a lower slice may hold. The codes of 8 bits are all offset by 128, which is taken
off first: as a shift, it would cancel most of a sum, and its precision.
"""

import numpy as np

from unembed.backends.cpu.kernels.block_prefetching import Ahead, for_row, prefetcher
from unembed.backends.cpu.kernels.block_unpacking import SCALES, SUMS, codes_of
from unembed.backends.cpu.kernels.matmul import QUADS, Kernel, Matrix, dispatch_by_height, from_row
from unembed.backends.cpu.kernels.vector import (
    LANES,
    TARGET,
    Pointer,
    Tile,
    broadcast,
    fma,
    kernel,
    load,
    load_rows,
    opaque,
    store_rows,
    to_float,
    words,
)
from unembed.backends.cpu.layout import GROUP_SIZE

_HEIGHTS = TARGET.float_heights[1:]  # codes take two more registers than float weights do


def _tile(height: int) -> Kernel:
    span = {1: 4, 2: 2}.get(height, 1)  # the groups summed at once, or each addition would wait for the last
    prefetch_bytes = prefetcher({1: 3, 2: 2}.get(height, 1))

    @kernel
    def add_quad(dots: Tile, x: Matrix, scratch: Pointer, group: int, quad: int) -> Tile:
        """Each code goes to a word's top byte, with its sign. `slicing` makes up for its being 2²⁴ times as large."""
        inputs = x[0] + group * GROUP_SIZE + 4 * quad
        codes = load(codes_of(scratch, group) + quad * LANES) ^ 0x80808080
        for byte in range(4):
            weights = to_float((codes << 8 * (3 - byte)) & 0xFF000000)
            dots = fma(broadcast(inputs + byte, x[1], height), weights, dots)
        return dots

    @kernel
    def add_group(out: Pointer, dots: Tile, scratch: Pointer, group: int) -> None:
        store_rows(out, LANES, fma(dots, load(scratch + (SCALES + group * LANES)), load_rows(out, LANES, height)))

    @kernel
    def tile(out: Pointer, x: Matrix, scratch: Pointer, groups: int, ahead: Ahead) -> None:
        share = -(-span * height * ahead[2] // QUADS)
        for group in range(0, groups, span):
            first = second = third = fourth = to_float(broadcast(words(x[0]), x[1], height) & 0)
            for quad in range(opaque(np.int64(QUADS))):  # unrolled, it would spill
                prefetch_bytes(ahead, group * height * ahead[2] + quad * share, share)
                first = add_quad(first, x, scratch, group, quad)
                if span > 1:
                    second = add_quad(second, x, scratch, min(group + 1, groups - 1), quad)
                if span > 2:
                    third = add_quad(third, x, scratch, min(group + 2, groups - 1), quad)
                    fourth = add_quad(fourth, x, scratch, min(group + 3, groups - 1), quad)
            for index, dots in enumerate((first, second, third, fourth)):
                if index < span and group + index < groups:
                    add_group(out, dots, scratch, group + index)

    return tile


_run_tile = dispatch_by_height(_tile, _HEIGHTS)


@kernel
def float_chunk_product(rows: int, x: Matrix, scratch: Pointer, groups: int, ahead: Ahead) -> None:
    """Add a chunk's product with the rows `x` to the sums in the scratch space."""
    row = 0
    while row < rows:
        matrices = scratch + (SUMS + row * LANES), from_row(x, row)
        row += _run_tile(rows - row, (*matrices, scratch, groups, for_row(ahead, row, groups)))

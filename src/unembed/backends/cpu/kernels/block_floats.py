"""Multiply an unpacked chunk of a GGUF file's weights exactly, in float32, on a CPU that has no dot product of bytes.

There, slices are quicker only for small codes. A larger one overflows a 16-bit sum after a product or two.
"""

import numpy as np

from unembed.backends.cpu.kernels.block_prefetching import Ahead, for_row, prefetcher
from unembed.backends.cpu.kernels.block_unpacking import SCALES, SHIFTS, SUMS, codes_of
from unembed.backends.cpu.kernels.matmul import QUADS, Kernel, Matrix, dispatch_by_height, from_row
from unembed.backends.cpu.kernels.slicing import group_words, input_sum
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
from unembed.backends.cpu.layout import EXACT_SLICES, GROUP_SIZE

_HEIGHTS = TARGET.float_heights[1:]  # codes take two more registers than float weights do


def _tile(height: int) -> Kernel:
    span = {1: 4, 2: 2}.get(height, 1)  # the groups summed at once, or each addition would wait for the last
    prefetch_bytes = prefetcher({1: 3, 2: 2}.get(height, 1))

    @kernel
    def add_quad(dots: Tile, x: Matrix, scratch: Pointer, group: int, quad: int) -> Tile:
        """The second and third codes stay in place, which `slicing` makes up for."""
        inputs, codes = x[0] + group * GROUP_SIZE + 4 * quad, load(codes_of(scratch, group) + quad * LANES)
        dots = fma(broadcast(inputs, x[1], height), to_float(codes & 0xFF), dots)
        dots = fma(broadcast(inputs + 1, x[1], height), to_float(codes & 0xFF00), dots)
        dots = fma(broadcast(inputs + 2, x[1], height), to_float(codes & 0xFF0000), dots)
        return fma(broadcast(inputs + 3, x[1], height), to_float(codes >> 24), dots)

    @kernel
    def add_group(out: Pointer, dots: Tile, sliced: Matrix, scratch: Pointer, group: int) -> None:
        scales = scratch + group * LANES
        input_sums = broadcast(input_sum(sliced[0] + group * group_words(EXACT_SLICES), 1, 0), sliced[1], height)
        shifted = fma(load(scales + SHIFTS), input_sums, load_rows(out, LANES, height))
        store_rows(out, LANES, fma(dots, load(scales + SCALES), shifted))

    @kernel
    def tile(out: Pointer, x: Matrix, sliced: Matrix, scratch: Pointer, groups: int, ahead: Ahead) -> None:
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
                    add_group(out, dots, sliced, scratch, group + index)

    return tile


_run_tile = dispatch_by_height(_tile, _HEIGHTS)


@kernel
def float_chunk_product(rows: int, x: Matrix, sliced: Matrix, scratch: Pointer, groups: int, ahead: Ahead) -> None:
    """Add a chunk's product with `x`, the floats of the `sliced` rows, to the sums in the scratch space."""
    row = 0
    while row < rows:
        matrices = scratch + (SUMS + row * LANES), from_row(x, row), from_row(sliced, row)
        row += _run_tile(rows - row, (*matrices, scratch, groups, for_row(ahead, row, groups)))

"""Matrix products with weights packed in panels, as in BLIS: [outputs / LANES][inputs][LANES].

A microkernel keeps a tile of some rows by LANES sums in registers. Each output is one sum in input order, so its bits
don't depend on the batch, the tile or the thread.

A linear layer's panels are split: the even inputs come first, and then the odd ones. A core reads two streams from
memory about 15% faster than it reads one.
"""

from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np

from unembed.backends.cpu.kernels.vector import (
    LANES,
    TARGET,
    Pointer,
    Struct,
    Tile,
    add_pairs,
    address_of,
    bfloats,
    broadcast,
    dot_bytes,
    dot_pairs,
    dot_small,
    floats,
    fma,
    inlined_kernel,
    kernel,
    load,
    load_rows,
    opaque,
    pinned,
    prefetch,
    store_rows,
    to_float,
    words,
)
from unembed.backends.cpu.layout import GROUP_SIZE, GROUP_WORDS, WeightFormat, low_bits

QUADS = GROUP_SIZE // 4  # a quad is four inputs, a byte each, which one integer dot product takes
type Kernel = Callable[..., Any]
type Matrix = tuple[Pointer, int]  # the first row, and the floats from one row to the next
# A tile's share of prefetching a panel: the panel, then where the share starts and how much it is, both out of LANES.
type Share = tuple[Pointer, int, int]
type PanelShape = tuple[int, np.bool_]  # a float panel's inputs, and whether it is split
_WHOLE_ITEM = 256  # shares are worked out in fixed point
_WHOLE = LANES * _WHOLE_ITEM


@kernel
def from_row(matrix: Matrix, row: int) -> Matrix:
    return matrix[0] + row * matrix[1], matrix[1]


@kernel
def in_order(depth: int) -> PanelShape:
    return depth, np.bool_(False)


@kernel
def panel_shape(op: Struct) -> PanelShape:
    """Return the shape of a linear layer's float panels. An odd number of inputs isn't split."""
    return op.inputs, op.inputs % 2 == 0


@kernel
def _walk(w: Pointer, shape: PanelShape, share: Share) -> tuple[Pointer, int, np.int64, np.int64]:
    """Plan a tile's way through a panel, a pair of inputs at a time.

    Return where prefetching starts, the pair from which it is in the next panel, and the vectors from an even input
    to the next even one and to the odd one.
    """
    depth, is_split = shape
    ahead, pairs = share[0] + share[1] * depth, depth >> 1
    if not is_split:
        return ahead, pairs, np.int64(2), np.int64(1)
    lead = (address_of(ahead) - address_of(w)) // (address_of(w + LANES) - address_of(w))
    return ahead, pairs - lead if lead < pairs else pairs, np.int64(1), np.int64(pairs)


def _float_tile(height: int) -> Kernel:
    """Make the microkernel for float weights and a tile of `height` rows."""

    @kernel
    def tile(out: Matrix, start: Matrix, x: Matrix, w: Pointer, shape: PanelShape, share: Share) -> None:
        sums = load_rows(start[0], start[1], height)
        ahead, count, step, gap = _walk(w, shape, share)
        inputs, left = x[0], shape[0] >> 1
        while left:
            left -= count
            while count:
                prefetch(ahead)
                sums = pinned(fma(broadcast(inputs, x[1], height), load(w), sums))
                prefetch(ahead + gap * share[2])
                sums = fma(broadcast(inputs + 1, x[1], height), load(w + gap * LANES), sums)
                inputs, w, ahead, count = inputs + 2, w + step * LANES, ahead + step * share[2], count - 1
            ahead, count = ahead + gap * LANES, opaque(left)  # or LLVM would make two loops
        if shape[0] & 1:
            sums = fma(broadcast(inputs, x[1], height), load(w), sums)
        store_rows(out[0], out[1], sums)

    return tile


@cache
def code_reader(bits: int) -> Kernel:
    """Make a kernel that returns one quad of a group's codes, a byte each (see pack._code_panels)."""
    low = low_bits(bits)
    high = bits - low
    low_mask, high_mask = (np.uint32(0x01010101 * ((1 << width) - 1)) for width in (low, high))

    @kernel
    def read(w: Pointer, quad: int) -> Tile:
        codes = (load(w + (quad * low >> 3) * LANES) >> (quad * low & 7)) & low_mask
        if high:
            codes = codes | ((load(w + (low + (quad * high >> 3)) * LANES) >> (quad * high & 7)) & high_mask) << low
        return codes

    return read


@cache
def integer_dots(read: Kernel, bits: int, quads: int, height: int) -> Kernel:
    """Make a kernel that adds to a tile the dot products of some `quads` of codes, from `first` on, with rows of int8.

    `read` returns a quad of codes, which have at most these `bits`.
    """
    if bits == 8 or TARGET.has_dot_product:
        dot = dot_bytes if bits == 8 else dot_small

        @inlined_kernel
        def directly(sums: Tile, w: Pointer, first: int, x: Matrix) -> Tile:
            for quad in range(quads):
                sums = dot(sums, read(w, first + quad), broadcast(words(x[0]) + (first + quad), x[1], height))
            return sums

        return directly
    run = min(quads, QUADS >> (bits - 4))  # after which sums of 16 bits would overflow

    @inlined_kernel
    def through_pairs(sums: Tile, w: Pointer, first: int, x: Matrix) -> Tile:
        for step in range(quads // run):
            pairs = sums & 0
            for index in range(run):
                quad = first + step * run + index
                pairs = dot_pairs(pairs, read(w, quad), broadcast(words(x[0]) + quad, x[1], height))
            sums = add_pairs(sums, pairs)
        return sums

    return through_pairs


def _integer_tile(bits: int) -> Callable[[int], Kernel]:
    """Return a maker of microkernels for quantized weights. A group is `bits` vectors of words, then its scales."""
    read = code_reader(bits)
    step = bits * LANES + LANES // 2

    def make(height: int) -> Kernel:
        add_dots = integer_dots(read, bits, QUADS, height)

        @kernel
        def tile(out: Matrix, start: Matrix, x: Matrix, w: Pointer, groups: int, share: Share) -> None:
            sums = load_rows(start[0], start[1], height)
            ahead = share[0] + share[1] * groups * step // LANES
            for group in range(groups):
                inputs = words(x[0]) + group * GROUP_WORDS
                weights = w + group * step
                for plane in range(bits + 1):
                    prefetch(ahead + (group * step * share[2] // LANES + plane * share[2]))
                dots = broadcast(inputs + QUADS, x[1], height)  # takes back the offset that made the weights unsigned
                dots = add_dots(dots, weights, np.int64(0), (inputs, x[1]))
                scales = broadcast(floats(inputs + (QUADS + 1)), x[1], height) * load(bfloats(weights + bits * LANES))
                sums = fma(to_float(dots), scales, sums)
            store_rows(out[0], out[1], sums)

        return tile

    return make


def dispatch_by_height(make: Callable[[int], Kernel], heights: tuple[int, ...]) -> Kernel:
    """Make a kernel that runs the tallest tile that fits the rows, and returns that tile's height."""
    height = heights[0]
    tile = make(height)
    if height == 1:

        @kernel
        def run_one(rows: int, operands: tuple[Any, ...]) -> int:
            tile(*operands)
            return 1

        return run_one
    shorter = dispatch_by_height(make, heights[1:])

    @kernel
    def run(rows: int, operands: tuple[Any, ...]) -> Any:
        if rows < height:
            return shorter(rows, operands)
        tile(*operands)
        return height

    return run


def tiled_product(make: Callable[[int], Kernel], heights: tuple[int, ...]) -> Kernel:
    run_tile = dispatch_by_height(make, heights)

    @kernel
    def product(
        rows: int, out: Matrix, start: Matrix, x: Matrix, w: Pointer, shape: Any, near: Pointer, far: Pointer
    ) -> None:
        """Compute out = start + x · w for one panel, whose `shape` is as the tile takes it.

        A single tile prefetches from `near`. Several share the panel at `far` between them, so that memory stays busy.
        """
        tallest = heights[0]
        ahead, row_share = (near, _WHOLE) if rows <= tallest else (far, _WHOLE // rows + 1)
        row = 0
        while row < rows:
            left = rows - row
            # A very short tile is as slow as one of half the height, since each of its additions waits for the last.
            height = (left + 1) // 2 if tallest < left < 2 * tallest else min(left, tallest)
            share = ahead, row * row_share // _WHOLE_ITEM, min(LANES, height * row_share // _WHOLE_ITEM + 1)
            row += run_tile(height, (from_row(out, row), from_row(start, row), from_row(x, row), w, shape, share))

    return product


float_product = tiled_product(_float_tile, TARGET.float_heights)
product5 = tiled_product(_integer_tile(5), TARGET.integer_heights)
product8 = tiled_product(_integer_tile(8), TARGET.integer_heights)


@kernel
def panel_bytes(op: Struct) -> int:
    if op.format == WeightFormat.INTEGER:
        return int(-(-op.inputs // GROUP_SIZE) * (4 * op.bits + 2) * LANES)
    return int(op.inputs * LANES * (4 if op.format == WeightFormat.FLOAT32 else 2))

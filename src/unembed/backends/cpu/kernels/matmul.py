"""Products with weights packed in panels: [outputs / LANES][inputs][LANES].

Each output is one sum in input order, so its bits don't depend on the rows, tiles or threads around it.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from unembed.backends.cpu.kernels.vector import (
    LANES,
    TARGET,
    Pointer,
    Record,
    Tile,
    bfloats,
    column,
    dot_bytes,
    dot_small,
    floats,
    fma,
    halves,
    kernel,
    load,
    load_rows,
    prefetch,
    store_rows,
    to_float,
    words,
)
from unembed.backends.cpu.layout import GROUP, GROUP_WORDS, WeightFormat

AHEAD = 8192  # bytes by which prefetching leads reading
QUADS = GROUP // 4
type Kernel = Callable[..., Any]
type Matrix = tuple[Pointer, int]  # the first row, and the floats from one row to the next


@kernel
def matrix(operand: Record) -> Matrix:
    return floats(operand.address), operand.stride


@kernel
def below(rows: Matrix, count: int) -> Matrix:
    return rows[0] + count * rows[1], rows[1]


def _float_tile(height: int) -> Kernel:
    @kernel
    def tile(out: Matrix, start: Matrix, x: Matrix, w: Pointer, depth: int, ahead: Pointer) -> None:
        sums = load_rows(start[0], start[1], height)
        for k in range(depth):
            prefetch(ahead + k * LANES)
            sums = fma(column(x[0] + k, x[1], height), load(w + k * LANES), sums)
        store_rows(out[0], out[1], sums)

    return tile


@kernel
def _unpack8(w: Pointer, quad: int) -> Tile:
    return load(w + quad * LANES)


@kernel
def _unpack5(w: Pointer, quad: int) -> Tile:
    """Four vectors hold the low nibbles of two quads each, and a fifth holds all the top bits."""
    nibbles = (load(w + (quad >> 1) * LANES) >> (4 * (quad & 1))) & 0x0F0F0F0F
    top_bits = (load(w + 4 * LANES) >> quad) & 0x01010101
    return nibbles | (top_bits << 4)


def _integer_tile(bits: int) -> Callable[[int], Kernel]:
    """A group's weights are `bits` vectors of words, then its scales. A quad is four inputs, a byte each."""
    unpack, dot = (_unpack8, dot_bytes) if bits == 8 else (_unpack5, dot_small)
    step = bits * LANES + LANES // 2

    def make(height: int) -> Kernel:
        @kernel
        def tile(out: Matrix, start: Matrix, x: Matrix, w: Pointer, groups: int, ahead: Pointer) -> None:
            sums = load_rows(start[0], start[1], height)
            for group in range(groups):
                inputs = words(x[0]) + group * GROUP_WORDS
                weights = w + group * step
                for plane in range(bits + 1):
                    prefetch(ahead + (group * step + plane * LANES))
                dots = column(inputs + QUADS, x[1], height)  # takes back the offset that made the weights unsigned
                for quad in range(QUADS):
                    dots = dot(dots, unpack(weights, quad), column(inputs + quad, x[1], height))
                scales = column(floats(inputs + (QUADS + 1)), x[1], height) * load(bfloats(weights + bits * LANES))
                sums = fma(to_float(dots), scales, sums)
            store_rows(out[0], out[1], sums)

        return tile

    return make


def _tallest(make: Callable[[int], Kernel], heights: tuple[int, ...]) -> Kernel:
    """A kernel that runs the tallest tile that fits the rows, and returns its height."""
    height = heights[0]
    tile = make(height)
    if height == 1:

        @kernel
        def run_one(rows: int, out: Matrix, start: Matrix, x: Matrix, w: Pointer, depth: int, ahead: Pointer) -> int:
            tile(out, start, x, w, depth, ahead)
            return 1

        return run_one
    shorter = _tallest(make, heights[1:])

    @kernel
    def run(rows: int, out: Matrix, start: Matrix, x: Matrix, w: Pointer, depth: int, ahead: Pointer) -> Any:
        if rows < height:
            return shorter(rows, out, start, x, w, depth, ahead)
        tile(out, start, x, w, depth, ahead)
        return height

    return run


def _product(make: Callable[[int], Kernel], heights: tuple[int, ...]) -> Kernel:
    tallest = _tallest(make, heights)

    @kernel
    def product(
        rows: int, out: Matrix, start: Matrix, x: Matrix, w: Pointer, depth: int, near: Pointer, far: Pointer
    ) -> None:
        """out = start + x · w for one panel. Tiles prefetch from `far`, but the first from `near`.

        Unless there is only a short second tile, which would be left to wait for all the memory.
        """
        has_short_tail = rows < 2 * heights[0] and rows not in heights
        row = 0
        while row < rows:
            coming = far if row or has_short_tail else near
            row += tallest(rows - row, below(out, row), below(start, row), below(x, row), w, depth, coming)

    return product


float_product = _product(_float_tile, TARGET.float_heights)
_product5 = _product(_integer_tile(5), TARGET.integer_heights)
_product8 = _product(_integer_tile(8), TARGET.integer_heights)


@kernel
def panel_bytes(op: Record) -> int:
    if op.format == WeightFormat.INTEGER:
        return int(-(-op.inputs // GROUP) * (4 * op.bits + 2) * LANES)
    return int(op.inputs * LANES * (4 if op.format == WeightFormat.FLOAT32 else 2))


@kernel
def _add_side_path(op: Record, rows: int, panel: int, out: Matrix) -> None:
    first, depth = np.int64(words(op.side_spans)[2 * panel]), np.int64(words(op.side_spans)[2 * panel + 1])
    y = floats(op.y.address) + first, op.y.stride
    start = (panel * op.side_rank + first) * LANES
    following = start + op.side_rank * LANES
    if op.side_format == WeightFormat.BFLOAT16:
        short = bfloats(op.side_weight)
        float_product(rows, out, out, y, short + start, depth, short + following, short + following)
    else:
        wide = floats(op.side_weight)
        float_product(rows, out, out, y, wide + start, depth, wide + following, wide + following)


@kernel
def linear(op: Record, rows: int, panel: int) -> None:
    """One panel of out = x · w + bias."""
    size = panel_bytes(op)
    groups = -(-op.inputs // GROUP)
    w = op.weight + panel * size
    near, far = w + AHEAD, w + size
    out = floats(op.out.address) + panel * LANES, op.out.stride
    bias = floats(op.bias) + panel * LANES, np.int64(0)  # the same for every row
    x = matrix(op.x)
    if op.format == WeightFormat.BFLOAT16:
        float_product(rows, out, bias, x, bfloats(w), op.inputs, bfloats(near), bfloats(far))
    elif op.format == WeightFormat.FLOAT16:
        float_product(rows, out, bias, x, halves(w), op.inputs, halves(near), halves(far))
    elif op.format == WeightFormat.FLOAT32:
        float_product(rows, out, bias, x, floats(w), op.inputs, floats(near), floats(far))
    elif op.bits == 5:
        _product5(rows, out, bias, x, words(w), groups, words(near), words(far))
    else:
        _product8(rows, out, bias, x, words(w), groups, words(near), words(far))
    if op.side_weight:
        _add_side_path(op, rows, panel, out)

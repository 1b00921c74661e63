"""Operations that carry a state from position to position.

A sequence's rows start from one snapshot, which is never written, and some rows leave a new one. Every sum runs in a
fixed order, so a row's bits don't depend on where a text is cut into passes.
"""

import numpy as np

from unembed.backends.cpu.kernels.rowwise import exp_negative, row_of, sigmoid
from unembed.backends.cpu.kernels.vector import (
    LANES,
    Pointer,
    Record,
    Tile,
    absolute,
    carry_at,
    floats,
    fma,
    kernel,
    load,
    longs,
    maximum,
    store,
    zeros,
)

_ATANH_SERIES = tuple(1 / n for n in range(13, 0, -2))


@kernel
def _input_at(op: Record, carry: Record, row: int, padded: int) -> Pointer:
    """A row before the sequence's first in this pass is in its snapshot."""
    if row >= carry.top:
        return row_of(op.x, row)
    return floats(carry.source) + (op.memory + (row - carry.top + op.taps - 1) * padded)


@kernel
def convolve(op: Record, call: Record, row: int) -> None:
    """The weights have a row for each tap, and a snapshot a row for each input but the newest."""
    carry = carry_at(call.carries, row)
    width = op.outputs
    padded = -(-width // LANES) * LANES
    out = row_of(op.out, row)
    for tap in range(op.taps):
        x = _input_at(op, carry, row + 1 + tap - op.taps, padded)
        weights = floats(op.weight) + tap * width
        so_far = out if tap else floats(op.bias)
        for i in range(0, width, LANES):
            store(out + i, fma(load(x + i), load(weights + i), load(so_far + i)))
        if tap and carry.target:
            kept = floats(carry.target) + (op.memory + (tap - 1) * padded)
            for i in range(0, width, LANES):
                store(kept + i, load(x + i))


@kernel
def _softplus(x: Tile) -> Tile:
    """log(1 + e^x), by log(1 + u) = 2 atanh(u / (2 + u))."""
    small = exp_negative(0.0 - absolute(x))
    z = small / (small + 2.0)
    series = zeros() + 1 / 15
    for coefficient in _ATANH_SERIES:
        series = fma(series, z * z, zeros() + coefficient)
    return maximum(zeros(), x) + z * series * 2.0


@kernel
def _recall(matrix: Pointer, key: Pointer, depth: int) -> Tile:
    """In two sums, since one would leave the multipliers waiting for it."""
    even, odd = zeros(), zeros()
    for i in range(0, depth - 1, 2):
        even = fma(load(matrix + i * LANES), key[i], even)
        odd = fma(load(matrix + (i + 1) * LANES), key[i + 1], odd)
    if depth % 2:
        even = fma(load(matrix + (depth - 1) * LANES), key[depth - 1], even)
    return even + odd


@kernel
def delta_rule(op: Record, call: Record, task: int, thread: int) -> None:
    """One head of one sequence. Its matrix is in independent panels: [head_dim / LANES][key_dim][LANES]."""
    heads = op.outputs // op.head_dim
    head, feed = task % heads, task // heads
    top, bottom = longs(call.feed_tops)[feed], longs(call.feed_tops)[feed + 1]
    depth = op.inputs // op.kv_heads
    key_column = head // (heads // op.kv_heads) * depth
    result = row_of(call.scratch, thread)
    scratch = result + LANES
    for column in range(0, op.head_dim, LANES):
        place = op.memory + (head * -(-op.head_dim // LANES) * LANES + column) * depth
        old = floats(carry_at(call.carries, top).source) + place
        for row in range(top, bottom):
            target = carry_at(call.carries, row).target
            new = floats(target) + place if target else scratch
            query, key = row_of(op.x, row) + key_column, row_of(op.y, row) + key_column
            value = load(row_of(op.z, row) + (head * op.head_dim + column))
            rates = row_of(op.rates, row)
            strength = sigmoid(zeros() + rates[head])
            step = _softplus(zeros() + (rates[heads + head] + floats(op.bias)[head]))
            fade = exp_negative(step * floats(op.weight)[head])

            correction = (value - _recall(old, key, depth) * fade) * strength
            for i in range(np.int64(depth)):
                store(new + i * LANES, fma(correction, key[i], load(old + i * LANES) * fade))
            store(result, _recall(new, query, depth))
            out = row_of(op.out, row) + (head * op.head_dim + column)
            for i in range(min(LANES, op.head_dim - column)):  # the next head's columns are another task's
                out[i] = result[i]
            old = new

"""The kernels for recurrent layers, which carry a state from position to position.

A sequence's rows start from one saved state, which is never written, and some rows save a new one. Every sum runs in a
fixed order, so a row's bits don't depend on how the sequence is cut into forward passes.
"""

import numpy as np

from unembed.backends.cpu.kernels.rowwise import exp_nonpositive, row_of, sigmoid
from unembed.backends.cpu.kernels.vector import (
    LANES,
    Pointer,
    Struct,
    Tile,
    absolute,
    floats,
    fma,
    kernel,
    load,
    longs,
    maximum,
    row_state_at,
    store,
    zeros,
)

_ATANH_SERIES = tuple(1 / n for n in range(13, 0, -2))


@kernel
def _input_at(op: Struct, row_state: Struct, row: int, padded: int) -> Pointer:
    """Return a row of the input. Rows from before this forward pass are in the recurrent state."""
    if row >= row_state.row_start:
        return row_of(op.x, row)
    return floats(row_state.initial_state) + (op.cache_offset + (row - row_state.row_start + op.taps - 1) * padded)


@kernel
def convolve(op: Struct, call: Struct, row: int) -> None:
    """Convolve one row. The weights have a row for each tap, and the state a row for each input but the newest."""
    row_state = row_state_at(call.row_states, row)
    width = op.outputs
    padded = -(-width // LANES) * LANES
    out = row_of(op.out, row)
    for tap in range(op.taps):
        x = _input_at(op, row_state, row + 1 + tap - op.taps, padded)
        weights = floats(op.weight) + tap * width
        sums = out if tap else floats(op.bias)
        for i in range(0, width, LANES):
            store(out + i, fma(load(x + i), load(weights + i), load(sums + i)))
        if tap and row_state.new_state:
            saved = floats(row_state.new_state) + (op.cache_offset + (tap - 1) * padded)
            for i in range(0, width, LANES):
                store(saved + i, load(x + i))


@kernel
def _softplus(x: Tile) -> Tile:
    """Compute log(1 + e^x), using log(1 + u) = 2 atanh(u / (2 + u))."""
    small = exp_nonpositive(0.0 - absolute(x))
    z = small / (small + 2.0)
    series = zeros() + 1 / 15
    for coefficient in _ATANH_SERIES:
        series = fma(series, z * z, zeros() + coefficient)
    return maximum(zeros(), x) + z * series * 2.0


@kernel
def _matvec(matrix: Pointer, key: Pointer, depth: int) -> Tile:
    """Multiply a panel by a vector. Two accumulators hide the latency of the multiply-add."""
    even, odd = zeros(), zeros()
    for i in range(0, depth - 1, 2):
        even = fma(load(matrix + i * LANES), key[i], even)
        odd = fma(load(matrix + (i + 1) * LANES), key[i + 1], odd)
    if depth % 2:
        even = fma(load(matrix + (depth - 1) * LANES), key[depth - 1], even)
    return even + odd


@kernel
def delta_rule(op: Struct, call: Struct, task: int, thread: int) -> None:
    """Run the delta rule for one head of one sequence. The state is in panels: [head_dim / LANES][key_dim][LANES]."""
    heads = op.outputs // op.head_dim
    head, feed = task % heads, task // heads
    row_start, row_end = longs(call.feed_starts)[feed], longs(call.feed_starts)[feed + 1]
    depth = op.inputs // op.kv_heads
    key_column = head // (heads // op.kv_heads) * depth
    result = row_of(call.scratch, thread)
    scratch = result + LANES
    for column in range(0, op.head_dim, LANES):
        offset = op.cache_offset + (head * -(-op.head_dim // LANES) * LANES + column) * depth
        old = floats(row_state_at(call.row_states, row_start).initial_state) + offset
        for row in range(row_start, row_end):
            new_state = row_state_at(call.row_states, row).new_state
            new = floats(new_state) + offset if new_state else scratch
            query, key = row_of(op.x, row) + key_column, row_of(op.y, row) + key_column
            value = load(row_of(op.z, row) + (head * op.head_dim + column))
            rates = row_of(op.rates, row)
            beta = sigmoid(zeros() + rates[head])
            dt = _softplus(zeros() + (rates[heads + head] + floats(op.bias)[head]))
            decay = exp_nonpositive(dt * floats(op.weight)[head])

            delta = (value - _matvec(old, key, depth) * decay) * beta
            for i in range(np.int64(depth)):
                store(new + i * LANES, fma(delta, key[i], load(old + i * LANES) * decay))
            store(result, _matvec(new, query, depth))
            out = row_of(op.out, row) + (head * op.head_dim + column)
            for i in range(min(LANES, op.head_dim - column)):  # the next head's columns are another task's
                out[i] = result[i]
            old = new

"""Attention over the paged KV cache.

In a page, each head of each layer has its keys as panels [PAGE / LANES][head_dim][LANES], then its values as
panels [head_dim / LANES][PAGE][LANES], so both products are the one that linear layers use. The softmax runs
over segments that start at fixed positions, so a row's bits don't depend on the rows it is computed with.
"""

import numpy as np

from unembed.backends.cpu import layout
from unembed.backends.cpu.kernels.matmul import Matrix, float_product
from unembed.backends.cpu.kernels.rowwise import exp_negative, first, row_of
from unembed.backends.cpu.kernels.vector import (
    LANES,
    Pointer,
    Record,
    floats,
    kernel,
    lane,
    lane_max,
    lane_numbers,
    lane_sum,
    load,
    longs,
    maximum,
    row_at,
    store,
    where,
    zeros,
)
from unembed.backends.cpu.layout import SEGMENT
from unembed.backends.pages import PAGE

head_floats = kernel(layout.head_floats)
_NOTHING = -1e30  # the score of a position that can't be seen
Span = tuple[int, int]


@kernel
def _keys(op: Record, call: Record, row: Record, head: int, position: int) -> Pointer:
    """The start of a head's part of the page that holds this position of a row's sequence."""
    page = floats(longs(call.page_table)[row.pages + position // PAGE])
    return page + (op.index * (op.inputs // op.size) + head) * head_floats(op.size, LANES) * PAGE


@kernel
def store_kv(op: Record, call: Record, index: int) -> None:
    row, size = row_at(call.rows, index), op.size
    slot = row.position % PAGE
    for head in range(op.inputs // size):
        k, v = row_of(op.x, index) + head * size, row_of(op.y, index) + head * size
        keys = _keys(op, call, row, head, row.position)
        place = keys + (slot // LANES * size * LANES + slot % LANES)
        for i in range(size):
            place[i * LANES] = k[i]
        for i in range(0, size, LANES):
            store(keys + ((size + i) * PAGE + slot * LANES), first(size - i, load(v + i)))


@kernel
def _soften(scores: Pointer, count: int, begin: int, end: int, state: Pointer, width: int) -> None:
    """Turn `count` scores, visible from `begin` to `end`, into weights, and rescale the sums made so far.

    `state` holds `width` weighted sums of values, then the largest score and the sum of the weights.
    """
    largest = zeros() + state[width]
    for i in range(0, count, LANES):
        score = load(scores + i)
        if i < begin or i + LANES > end:
            nothing = zeros() + _NOTHING
            score = where(lane_numbers() < begin - i, nothing, where(lane_numbers() < end - i, score, nothing))
            store(scores + i, score)
        largest = maximum(largest, score)
    peak = max(lane_max(largest), np.float32(_NOTHING / 2))
    weights = zeros()
    for i in range(0, count, LANES):
        weight = exp_negative(load(scores + i) - peak)
        store(scores + i, weight)
        weights = weights + weight
    shrink = exp_negative(zeros() + (state[width] - peak))
    for i in range(0, width, LANES):
        store(state + i, load(state + i) * shrink)
    state[width], state[width + 1] = peak, state[width + 1] * lane(shrink, 0) + lane_sum(weights)


@kernel
def _score(op: Record, call: Record, row: Record, head: int, span: Span, count: int, *matrices: Matrix) -> None:
    """scores = queries · keys, for the positions of the span."""
    (begin, stop), (scores, blank, queries), size = span, matrices, op.size
    for page in range(begin, stop, PAGE):
        keys, ahead = _keys(op, call, row, head, page), _keys(op, call, row, head, begin) + size * PAGE
        if page + PAGE < stop:
            ahead = _keys(op, call, row, head, page + PAGE)
        for i in range(0, PAGE, LANES):
            out, coming = (scores[0] + (page - begin + i), scores[1]), ahead + i * size
            float_product(count, out, blank, queries, keys + i * size, size, coming, coming)


@kernel
def _mix(op: Record, call: Record, row: Record, head: int, span: Span, count: int, *matrices: Matrix) -> None:
    """sums += weights · values, for the positions of the span."""
    (begin, stop), (sums, weights), size = span, matrices, op.size
    for page in range(begin, stop, PAGE):
        values = _keys(op, call, row, head, page) + size * PAGE
        ahead = _keys(op, call, row, head, min(page + PAGE, stop - 1)) + size * PAGE
        x, depth = (weights[0] + (page - begin), weights[1]), min(PAGE, stop - page)
        for i in range(0, size, LANES):
            out, coming = (sums[0] + i, sums[1]), ahead + i * PAGE
            float_product(count, out, out, x, values + i * PAGE, depth, coming, coming)


@kernel
def attend(op: Record, call: Record, task: int, thread: int) -> None:
    """One block of consecutive rows of a sequence, for the query heads that share one KV head."""
    head, block = task // call.block_count, task % call.block_count
    top, bottom = longs(call.blocks)[block], longs(call.blocks)[block + 1]
    row, size, group = row_at(call.rows, top), op.size, op.outputs // op.inputs
    count, width = (bottom - top) * group, head_floats(size, LANES) - size
    stride = width + 16
    blank = row_of(call.scratch, thread)
    queries = blank + LANES
    states = queries + count * stride
    scores = states + count * stride
    weights = (scores, np.int64(SEGMENT + 16))

    store(blank, zeros())
    for j in range(count):
        q = row_of(op.x, top + j // group) + (head * group + j % group) * size
        for i in range(0, width, LANES):
            store(queries + (j * stride + i), load(q + i) * op.scale)
            store(states + (j * stride + i), zeros())
        states[j * stride + width], states[j * stride + width + 1] = _NOTHING, 0

    end = row.position + bottom - top
    window = op.span if op.span else end
    begin = max(0, row.position + 1 - window) // PAGE * PAGE
    while begin < end:
        stop = min(end, begin // SEGMENT * SEGMENT + SEGMENT)
        _score(op, call, row, head, (begin, stop), count, weights, (blank, np.int64(0)), (queries, stride))
        for j in range(count):
            seen, state = row.position + j // group + 1 - begin, states + j * stride
            _soften(scores + j * weights[1], stop - begin, seen - window, min(seen, stop - begin), state, width)
        _mix(op, call, row, head, (begin, stop), count, (states, stride), weights)
        begin = stop

    for j in range(count):
        state, out = states + j * stride, row_of(op.out, top + j // group) + (head * group + j % group) * size
        inverse = np.float32(1) / state[width + 1]
        for i in range(size):
            out[i] = state[i] * inverse

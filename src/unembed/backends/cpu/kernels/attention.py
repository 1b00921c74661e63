"""Attention over the paged KV cache.

In a page, each head of each layer has its keys as panels [PAGE / LANES][head_dim][LANES], then its values as
panels [head_dim / LANES][PAGE][LANES], so both products are the one that linear layers use. The softmax runs
over segments that start at fixed positions, so a row's bits don't depend on the rows it is computed with.
"""

import numpy as np

from unembed.backends.cpu import layout
from unembed.backends.cpu.kernels.matmul import Matrix, float_product
from unembed.backends.cpu.kernels.rowwise import exp_negative, first, row_of, soft_cap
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
    store,
    token_at,
    where,
    zeros,
)
from unembed.backends.cpu.layout import SEGMENT
from unembed.backends.pages import PAGE

head_floats = kernel(layout.head_floats)
_NOTHING = -1e30  # the score of a position that can't be seen
# A sequence's part of the page table, and the floats before one head's part of a page.
type History = tuple[Pointer, int]
type Segment = tuple[int, int]  # the first position, and the one after the last


@kernel
def _history(op: Record, call: Record, token: Record, kv_head: int) -> History:
    offset = op.memory + kv_head * head_floats(op.head_dim, LANES) * PAGE
    return longs(call.page_table) + token.first_page, offset


@kernel
def _keys(history: History, position: int) -> Pointer:
    """The start of the head's part of the page that holds this position. Its values follow its keys."""
    pages, offset = history
    return floats(pages[position // PAGE]) + offset


@kernel
def store_kv(op: Record, call: Record, row: int) -> None:
    token = token_at(call.tokens, row)
    head_dim = op.head_dim
    place = token.position % PAGE
    for kv_head in range(op.kv_heads):
        k, v = row_of(op.x, row) + kv_head * head_dim, row_of(op.y, row) + kv_head * head_dim
        keys = _keys(_history(op, call, token, kv_head), token.position)
        key = keys + (place // LANES * head_dim * LANES + place % LANES)
        for i in range(head_dim):
            key[i * LANES] = k[i]
        for i in range(0, head_dim, LANES):
            store(keys + ((head_dim + i) * PAGE + place * LANES), first(head_dim - i, load(v + i)))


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
    state[width] = peak
    state[width + 1] = state[width + 1] * lane(shrink, 0) + lane_sum(weights)


@kernel
def _score(
    history: History, segment: Segment, head_dim: int, count: int, scores: Matrix, blank: Matrix, queries: Matrix
) -> None:
    """scores = queries · keys, for `count` queries. `blank` is zeros to start the sums from."""
    begin, stop = segment
    for position in range(begin, stop, PAGE):
        keys = _keys(history, position)
        ahead = _keys(history, position + PAGE) if position + PAGE < stop else _keys(history, begin) + head_dim * PAGE
        for i in range(0, PAGE, LANES):
            out = scores[0] + (position - begin + i), scores[1]
            coming = ahead + i * head_dim
            float_product(count, out, blank, queries, keys + i * head_dim, head_dim, coming, coming)


@kernel
def _mix(history: History, segment: Segment, head_dim: int, count: int, sums: Matrix, weights: Matrix) -> None:
    """sums += weights · values, for `count` queries."""
    begin, stop = segment
    for position in range(begin, stop, PAGE):
        values = _keys(history, position) + head_dim * PAGE
        ahead = _keys(history, min(position + PAGE, stop - 1)) + head_dim * PAGE
        x = weights[0] + (position - begin), weights[1]
        depth = min(PAGE, stop - position)
        for i in range(0, head_dim, LANES):
            out = sums[0] + i, sums[1]
            coming = ahead + i * PAGE
            float_product(count, out, out, x, values + i * PAGE, depth, coming, coming)


@kernel
def attend(op: Record, call: Record, task: int, thread: int) -> None:
    """One band of consecutive rows of a sequence, for the group of query heads that share one KV head."""
    kv_head, band = task // call.band_count, task % call.band_count
    top, bottom = longs(call.bands)[band], longs(call.bands)[band + 1]
    token = token_at(call.tokens, top)
    history = _history(op, call, token, kv_head)
    head_dim = op.head_dim
    group = op.inputs // head_dim // op.kv_heads
    count = (bottom - top) * group  # of queries
    width = head_floats(head_dim, LANES) - head_dim  # of a value, padded to whole vectors

    stride = width + 16
    score_stride = np.int64(SEGMENT + 16)
    blank = row_of(call.scratch, thread)
    queries = blank + LANES
    states = queries + count * stride
    scores = states + count * stride

    store(blank, zeros())
    for j in range(count):
        q = row_of(op.x, top + j // group) + (kv_head * group + j % group) * head_dim
        for i in range(0, width, LANES):
            store(queries + (j * stride + i), load(q + i) * op.factor)
            store(states + (j * stride + i), zeros())
        states[j * stride + width] = _NOTHING
        states[j * stride + width + 1] = 0

    end = token.position + bottom - top
    window = op.window if op.window else end
    begin = max(0, token.position + 1 - window) // PAGE * PAGE
    while begin < end:
        stop = min(end, begin // SEGMENT * SEGMENT + SEGMENT)
        segment = begin, stop
        _score(history, segment, head_dim, count, (scores, score_stride), (blank, np.int64(0)), (queries, stride))
        for j in range(count):
            seen = token.position + j // group + 1 - begin
            state = states + j * stride
            if op.cap:
                for i in range(j * score_stride, j * score_stride + stop - begin, LANES):
                    store(scores + i, soft_cap(load(scores + i), op.cap))
            _soften(scores + j * score_stride, stop - begin, seen - window, min(seen, stop - begin), state, width)
        _mix(history, segment, head_dim, count, (states, stride), (scores, score_stride))
        begin = stop

    for j in range(count):
        state = states + j * stride
        out = row_of(op.out, top + j // group) + (kv_head * group + j % group) * head_dim
        inverse = np.float32(1) / state[width + 1]
        for i in range(head_dim):
            out[i] = state[i] * inverse

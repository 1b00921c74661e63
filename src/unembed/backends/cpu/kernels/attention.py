"""Attention over the paged KV cache.

In a page, each head of each layer has its keys as panels [PAGE / LANES][head_dim][LANES], then its values as
panels [head_dim / LANES][PAGE][LANES], so both products are the one that linear layers use. Each segment of
positions gets a softmax of its own, and these are merged in order. The segments start at fixed positions, so a row's
bits depend neither on the rows that it is computed with, nor on whether threads share its segments out.
"""

import numpy as np

from unembed.backends.cpu import layout
from unembed.backends.cpu.kernels.matmul import Matrix, float_product
from unembed.backends.cpu.kernels.rowwise import exp_negative, first, row_of, soft_cap
from unembed.backends.cpu.kernels.vector import (
    LANES,
    Pointer,
    Record,
    atomic_add,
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
from unembed.backends.pages import PAGE_TOKENS

head_floats = kernel(layout.head_floats)
_NOTHING = -1e30  # the score of a position that can't be seen
# A sequence's part of the page table, and the floats before one head's part of a page.
type History = tuple[Pointer, int]
type Segment = tuple[int, int]  # the first position, and the one after the last


@kernel
def _history(op: Record, call: Record, token: Record, kv_head: int) -> History:
    offset = op.memory + kv_head * head_floats(op.head_dim, LANES) * PAGE_TOKENS
    return longs(call.page_table) + token.first_page, offset


@kernel
def _keys(history: History, position: int) -> Pointer:
    """The start of the head's part of the page that holds this position. Its values follow its keys."""
    pages, offset = history
    return floats(pages[position // PAGE_TOKENS]) + offset


@kernel
def store_kv(op: Record, call: Record, row: int) -> None:
    token = token_at(call.tokens, row)
    head_dim = op.head_dim
    place = token.position % PAGE_TOKENS
    for kv_head in range(op.kv_heads):
        k, v = row_of(op.x, row) + kv_head * head_dim, row_of(op.y, row) + kv_head * head_dim
        keys = _keys(_history(op, call, token, kv_head), token.position)
        key = keys + (place // LANES * head_dim * LANES + place % LANES)
        for i in range(head_dim):
            key[i * LANES] = k[i]
        for i in range(0, head_dim, LANES):
            store(keys + ((head_dim + i) * PAGE_TOKENS + place * LANES), first(head_dim - i, load(v + i)))


@kernel
def _online_softmax(scores: Pointer, count: int, begin: int, end: int, state: Pointer, width: int) -> None:
    """Turn `count` scores, visible from `begin` to `end`, into weights, and note those in their state.

    A state holds `width` weighted sums of values, then the largest score and the sum of the weights.
    """
    largest = zeros() + _NOTHING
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
    state[width] = peak
    state[width + 1] = lane_sum(weights)


@kernel
def _merge(state: Pointer, later: Pointer, width: int) -> None:
    """Take the state of a later segment into this one."""
    peak = max(state[width], later[width])
    own, theirs = exp_negative(zeros() + (state[width] - peak)), exp_negative(zeros() + (later[width] - peak))
    for i in range(0, width, LANES):
        store(state + i, load(state + i) * own + load(later + i) * theirs)
    state[width] = peak
    state[width + 1] = state[width + 1] * lane(own, 0) + later[width + 1] * lane(theirs, 0)


@kernel
def _score(
    history: History, segment: Segment, head_dim: int, count: int, scores: Matrix, blank: Matrix, queries: Matrix
) -> None:
    """scores = queries · keys, for `count` queries. `blank` is zeros to start the sums from."""
    begin, stop = segment
    for position in range(begin, stop, PAGE_TOKENS):
        keys = _keys(history, position)
        ahead = (
            _keys(history, position + PAGE_TOKENS)
            if position + PAGE_TOKENS < stop
            else _keys(history, begin) + head_dim * PAGE_TOKENS
        )
        for i in range(0, PAGE_TOKENS, LANES):
            out = scores[0] + (position - begin + i), scores[1]
            coming = ahead + i * head_dim
            float_product(count, out, blank, queries, keys + i * head_dim, head_dim, coming, coming)


@kernel
def _mix(
    history: History, segment: Segment, head_dim: int, count: int, sums: Matrix, blank: Matrix, weights: Matrix
) -> None:
    """sums = weights · values, for `count` queries."""
    begin, stop = segment
    for position in range(begin, stop, PAGE_TOKENS):
        values = _keys(history, position) + head_dim * PAGE_TOKENS
        ahead = _keys(history, min(position + PAGE_TOKENS, stop - 1)) + head_dim * PAGE_TOKENS
        x = weights[0] + (position - begin), weights[1]
        depth = min(PAGE_TOKENS, stop - position)
        for i in range(0, head_dim, LANES):
            out = sums[0] + i, sums[1]
            coming = ahead + i * PAGE_TOKENS
            float_product(
                count, out, blank if position == begin else out, x, values + i * PAGE_TOKENS, depth, coming, coming
            )


@kernel
def attend(op: Record, call: Record, task: int, thread: int) -> None:
    """One band of consecutive rows of a sequence, for the group of query heads that share one KV head.

    If the call has more than one split, a task does only one segment of that, and the last to finish merges them.
    """
    unit, split = task // call.splits, task % call.splits
    kv_head, band = unit // call.band_count, unit % call.band_count
    top, bottom = longs(call.bands)[band], longs(call.bands)[band + 1]
    token = token_at(call.tokens, top)
    history = _history(op, call, token, kv_head)
    head_dim = op.head_dim
    group = op.inputs // head_dim // op.kv_heads
    count = (bottom - top) * group  # of queries
    width = head_floats(head_dim, LANES) - head_dim  # of a value, padded to whole vectors
    end = token.position + bottom - top
    window = op.window if op.window else end
    oldest = max(0, token.position + 1 - window) // PAGE_TOKENS * PAGE_TOKENS
    first_segment, segment_end = oldest // SEGMENT, (end - 1) // SEGMENT + 1
    is_split = call.splits > 1
    if is_split and not first_segment <= split < segment_end:
        return

    stride = width + 16
    score_stride = np.int64(SEGMENT + 16)
    blank = row_of(call.scratch, thread)
    queries = blank + LANES
    merged = queries + count * stride
    scores = merged + 2 * count * stride

    store(blank, zeros())
    for j in range(count):
        q = row_of(op.x, top + j // group) + (kv_head * group + j % group) * head_dim
        for i in range(0, width, LANES):
            store(queries + (j * stride + i), load(q + i) * op.factor)

    for index in range(first_segment, segment_end):
        states = merged + (count * stride if index > first_segment else 0)
        if is_split:
            states = row_of(call.partials, task)
            if index != split:
                continue
        begin, stop = max(oldest, index * SEGMENT), min(end, (index + 1) * SEGMENT)
        segment = begin, stop
        _score(history, segment, head_dim, count, (scores, score_stride), (blank, np.int64(0)), (queries, stride))
        for j in range(count):
            seen = token.position + j // group + 1 - begin
            state = states + j * stride
            if op.cap:
                for i in range(j * score_stride, j * score_stride + stop - begin, LANES):
                    store(scores + i, soft_cap(load(scores + i), op.cap))
            _online_softmax(
                scores + j * score_stride, stop - begin, seen - window, min(seen, stop - begin), state, width
            )
        _mix(history, segment, head_dim, count, (states, stride), (blank, np.int64(0)), (scores, score_stride))
        if not is_split and index > first_segment:
            for j in range(count):
                _merge(merged + j * stride, states + j * stride, width)

    if is_split:
        finished = longs(call.finished) + unit
        if atomic_add(finished, 1) < segment_end - first_segment - 1:
            return
        finished[0] = 0  # for the next layer
        merged = row_of(call.partials, unit * call.splits + first_segment)
        for index in range(first_segment + 1, segment_end):
            for j in range(count):
                _merge(merged + j * stride, row_of(call.partials, unit * call.splits + index) + j * stride, width)

    for j in range(count):
        state = merged + j * stride
        out = row_of(op.out, top + j // group) + (kv_head * group + j % group) * head_dim
        inverse = np.float32(1) / state[width + 1]
        for i in range(head_dim):
            out[i] = state[i] * inverse

"""Attention over the paged KV cache, tiled with an online softmax as in FlashAttention.

In a page, each head of each layer has its keys as panels [PAGE_TOKENS / LANES][head_dim][LANES], then its values as
panels [head_dim / LANES][PAGE_TOKENS][LANES], so both products use the linear layers' kernel. Each segment of positions
gets its own softmax, and these are merged in order. Segments start at fixed positions, which makes the result batch
invariant, and the same whether or not threads split the segments between them.

A branch's own key and value lie in a spare slot, since another token's are at its position. Its score and its term of
the weighted sum are worked out apart, in the same order as any token's, so that its bits are those that it would have
at that position.
"""

import numpy as np

from unembed.backends.cpu import layout
from unembed.backends.cpu.kernels.matmul import Matrix, float_product, from_row, in_order
from unembed.backends.cpu.kernels.rowwise import exp_nonpositive, mask_tail, row_of, soft_cap
from unembed.backends.cpu.kernels.vector import (
    LANES,
    Pointer,
    Struct,
    atomic_add,
    floats,
    fma,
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
from unembed.backends.cpu.layout import SEGMENT_TOKENS
from unembed.backends.pages import PAGE_TOKENS

head_floats = kernel(layout.head_floats)
_ACCUMULATOR_TAIL = 16  # floats after the sums, for the largest score, the sum of the weights and a branch's own weight
_MASKED = -1e30  # the score of a position that can't be seen
# A sequence's part of the page table, and the floats before one head's part of a page.
type HeadPages = tuple[Pointer, int]
type Segment = tuple[int, int]  # the first position, and the one after the last


@kernel
def _head_pages(op: Struct, call: Struct, token: Struct, kv_head: int) -> HeadPages:
    offset = op.cache_offset + kv_head * head_floats(op.head_dim, LANES) * PAGE_TOKENS
    return longs(call.page_table) + token.first_page, offset


@kernel
def _keys(pages: HeadPages, position: int) -> Pointer:
    """Return where one head's keys start in the page that holds `position`. The head's values follow its keys."""
    page_table, offset = pages
    return floats(page_table[position // PAGE_TOKENS]) + offset


@kernel
def store_kv(op: Struct, call: Struct, row: int) -> None:
    token = token_at(call.tokens, row)
    head_dim = op.head_dim
    offset = token.slot % PAGE_TOKENS
    for kv_head in range(op.kv_heads):
        k, v = row_of(op.x, row) + kv_head * head_dim, row_of(op.y, row) + kv_head * head_dim
        keys = _keys(_head_pages(op, call, token, kv_head), token.slot)
        key = keys + (offset // LANES * head_dim * LANES + offset % LANES)
        for i in range(head_dim):
            key[i * LANES] = k[i]
        for i in range(0, head_dim, LANES):
            store(keys + ((head_dim + i) * PAGE_TOKENS + offset * LANES), mask_tail(head_dim - i, load(v + i)))


@kernel
def _online_softmax(scores: Pointer, count: int, begin: int, end: int, acc: Pointer, width: int) -> None:
    """Mask `count` scores outside `begin` to `end`, and replace them by e^(score - max), updating the accumulator.

    An accumulator holds `width` weighted sums of values, then the largest score, then the sum of the weights.
    """
    largest = zeros() + _MASKED
    for i in range(0, count, LANES):
        score = load(scores + i)
        if i < begin or i + LANES > end:
            masked = zeros() + _MASKED
            score = where(lane_numbers() < begin - i, masked, where(lane_numbers() < end - i, score, masked))
            store(scores + i, score)
        largest = maximum(largest, score)
    max_score = max(lane_max(largest), np.float32(_MASKED / 2))
    weights = zeros()
    for i in range(0, count, LANES):
        weight = exp_nonpositive(load(scores + i) - max_score)
        store(scores + i, weight)
        weights = weights + weight
    acc[width] = max_score
    acc[width + 1] = lane_sum(weights)


@kernel
def _merge(acc: Pointer, other: Pointer, width: int) -> None:
    """Merge a later segment's accumulator into `acc`, rescaling both to their common maximum."""
    max_score = max(acc[width], other[width])
    rescale = exp_nonpositive(zeros() + (acc[width] - max_score))
    other_rescale = exp_nonpositive(zeros() + (other[width] - max_score))
    for i in range(0, width, LANES):
        store(acc + i, load(acc + i) * rescale + load(other + i) * other_rescale)
    acc[width] = max_score
    acc[width + 1] = acc[width + 1] * lane(rescale, 0) + other[width + 1] * lane(other_rescale, 0)


@kernel
def _qk_product(
    pages: HeadPages, segment: Segment, head_dim: int, count: int, scores: Matrix, zero: Matrix, queries: Matrix
) -> None:
    """Compute scores = queries · keys for `count` queries. The sums start from the row `zero`."""
    begin, stop = segment
    for position in range(begin, stop, PAGE_TOKENS):
        keys = _keys(pages, position)
        following = position + PAGE_TOKENS  # after the last keys, the first values are prefetched
        next_page = _keys(pages, following) if following < stop else _keys(pages, begin) + head_dim * PAGE_TOKENS
        for i in range(0, PAGE_TOKENS, LANES):
            out = scores[0] + (position - begin + i), scores[1]
            upcoming = next_page + i * head_dim
            float_product(count, out, zero, queries, keys + i * head_dim, in_order(head_dim), upcoming, upcoming)


@kernel
def _pv_product(
    pages: HeadPages, segment: Segment, head_dim: int, count: int, sums: Matrix, zero: Matrix, weights: Matrix
) -> None:
    """Compute sums = weights · values for `count` queries."""
    begin, stop = segment
    for position in range(begin, stop, PAGE_TOKENS):
        values = _keys(pages, position) + head_dim * PAGE_TOKENS
        next_page = _keys(pages, min(position + PAGE_TOKENS, stop - 1)) + head_dim * PAGE_TOKENS
        x = weights[0] + (position - begin), weights[1]
        depth = min(PAGE_TOKENS, stop - position)
        for i in range(0, head_dim, LANES):
            out = sums[0] + i, sums[1]
            upcoming = next_page + i * PAGE_TOKENS
            start = zero if position == begin else out
            float_product(count, out, start, x, values + i * PAGE_TOKENS, in_order(depth), upcoming, upcoming)


@kernel
def _is_branch_in(token: Struct, segment: Segment) -> bool:
    return bool(token.slot != token.position and segment[0] <= token.position < segment[1])


@kernel
def _score_at(pages: HeadPages, slot: int, head_dim: int, query: Pointer) -> float:
    keys, scores = _keys(pages, slot) + slot % PAGE_TOKENS // LANES * head_dim * LANES, zeros()
    for i in range(head_dim):
        scores = fma(query[i], load(keys + i * LANES), scores)
    score: float = lane(scores, slot % LANES)
    return score


@kernel
def _add_value_at(pages: HeadPages, slot: int, head_dim: int, weight: float, sums: Pointer) -> None:
    value = _keys(pages, slot) + (head_dim * PAGE_TOKENS + slot % PAGE_TOKENS * LANES)
    for i in range(0, head_dim, LANES):
        store(sums + i, fma(weight, load(value + i * PAGE_TOKENS), load(sums + i)))


@kernel
def _positions(call: Struct, row_start: int, row_end: int) -> Segment:
    """Return the lowest position of these rows, and the one after the highest."""
    lowest = highest = token_at(call.tokens, row_start).position
    for row in range(row_start + 1, row_end):
        position = token_at(call.tokens, row).position
        lowest, highest = min(lowest, position), max(highest, position)
    return lowest, highest + 1


@kernel
def _attend_segment(
    op: Struct, call: Struct, pages: HeadPages, rows: tuple[int, int], segment: Segment, queries: Matrix, accs: Pointer
) -> None:
    """Fill an accumulator for each query of these rows. The scratch space around `queries` is as `attend` plans it."""
    (row_start, row_end), (begin, stop), head_dim, stride = rows, segment, op.head_dim, queries[1]
    group, width = op.inputs // head_dim // op.kv_heads, stride - _ACCUMULATOR_TAIL
    count = (row_end - row_start) * group
    zero, scores = (queries[0] + -LANES, np.int64(0)), (queries[0] + 3 * count * stride, np.int64(SEGMENT_TOKENS + 16))
    _qk_product(pages, segment, head_dim, count, scores, zero, queries)
    for j in range(count):
        token, acc = token_at(call.tokens, row_start + j // group), accs + j * stride
        own_scores = from_row(scores, j)[0]
        own, is_branch = token.position - begin, _is_branch_in(token, segment)
        if is_branch:
            own_scores[own] = _score_at(pages, token.slot, head_dim, from_row(queries, j)[0])
        if op.cap:
            for i in range(0, stop - begin, LANES):
                store(own_scores + i, soft_cap(load(own_scores + i), op.cap))
        oldest = own + 1 - op.window if op.window else 0
        _online_softmax(own_scores, stop - begin, oldest, min(own + 1, stop - begin), acc, width)
        if is_branch:
            acc[width + 2], own_scores[own] = own_scores[own], 0
    _pv_product(pages, segment, head_dim, count, (accs, stride), zero, scores)
    for j in range(count):
        token, acc = token_at(call.tokens, row_start + j // group), accs + j * stride
        if _is_branch_in(token, segment):
            _add_value_at(pages, token.slot, head_dim, acc[width + 2], acc)


@kernel
def attend(op: Struct, call: Struct, task: int, thread: int) -> None:
    """Attend for one tile of a sequence's rows, and for the group of query heads that share one KV head.

    If the call has several splits, a task does only one segment, and the last task to finish merges them.
    """
    head_tile, split = task // call.splits, task % call.splits
    kv_head, q_tile = head_tile // call.q_tile_count, head_tile % call.q_tile_count
    row_start, row_end = longs(call.q_tile_starts)[q_tile], longs(call.q_tile_starts)[q_tile + 1]
    pages = _head_pages(op, call, token_at(call.tokens, row_start), kv_head)
    head_dim = op.head_dim
    group = op.inputs // head_dim // op.kv_heads
    count = (row_end - row_start) * group  # the number of queries
    width = head_floats(head_dim, LANES) - head_dim  # the size of a value, padded to whole vectors
    lowest, end = _positions(call, row_start, row_end)
    oldest = max(0, lowest + 1 - op.window) // PAGE_TOKENS * PAGE_TOKENS if op.window else 0
    first_segment, segment_end = oldest // SEGMENT_TOKENS, (end - 1) // SEGMENT_TOKENS + 1
    is_split = call.splits > 1
    if is_split and not first_segment <= split < segment_end:
        return

    # The scratch space has a vector of zeros, and then for each query: itself, two accumulators and its scores.
    stride = width + _ACCUMULATOR_TAIL
    zero = row_of(call.scratch, thread)
    queries = zero + LANES
    merged = queries + count * stride

    store(zero, zeros())
    for j in range(count):
        q = row_of(op.x, row_start + j // group) + (kv_head * group + j % group) * head_dim
        for i in range(0, width, LANES):
            store(queries + (j * stride + i), load(q + i) * op.factor)

    for index in range(first_segment, segment_end):
        if call.recent_segments and first_segment < index < segment_end - call.recent_segments:
            continue
        accs = merged + (count * stride if index > first_segment else 0)
        if is_split:
            accs = row_of(call.partials, task)
            if index != split:
                continue
        segment = max(oldest, index * SEGMENT_TOKENS), min(end, (index + 1) * SEGMENT_TOKENS)
        _attend_segment(op, call, pages, (row_start, row_end), segment, (queries, stride), accs)
        if not is_split and index > first_segment:
            for j in range(count):
                _merge(merged + j * stride, accs + j * stride, width)

    if is_split:
        splits_done = longs(call.splits_done) + head_tile
        if atomic_add(splits_done, 1) < segment_end - first_segment - 1:
            return
        splits_done[0] = 0  # for the next layer
        merged = row_of(call.partials, head_tile * call.splits + first_segment)
        for index in range(first_segment + 1, segment_end):
            for j in range(count):
                _merge(merged + j * stride, row_of(call.partials, head_tile * call.splits + index) + j * stride, width)

    for j in range(count):
        acc = merged + j * stride
        out = row_of(op.out, row_start + j // group) + (kv_head * group + j % group) * head_dim
        inverse = np.float32(1) / acc[width + 1]
        for i in range(head_dim):
            out[i] = acc[i] * inverse

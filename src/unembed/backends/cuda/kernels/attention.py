"""Attention over the paged KV cache, with RoPE, as in FlashAttention and Flash-Decoding.

The positions that a query sees are split among several programs, so that even one row keeps the GPU busy.
"""

import triton
import triton.language as tl
from torch import Tensor

from unembed.backends import pages
from unembed.backends.cuda.batch import Batch
from unembed.backends.cuda.kernels.launch import kernel, launch_options, let_next_start, wait_for_inputs
from unembed.backends.cuda.kernels.rope import load_rotated, rotation
from unembed.model.cached_layers import Attend
from unembed.model.layers import Rotary

PAGE = tl.constexpr(pages.PAGE_TOKENS)
QUERY_TILE = tl.constexpr(16)  # rows of one feed that share each read of the keys and values
MAX_SPLITS = tl.constexpr(32)
_KEY_TILE_FLOATS = 4096
_DECODING_TILE_FLOATS = 2048
_WARPS = 4
_PROGRAMS_TO_FILL_GPU = 256


@kernel
def _cached_keys(
    cache: tl.tensor, table: tl.tensor, p: tl.tensor, mask: tl.tensor, KV_WIDTH: tl.constexpr
) -> tl.tensor:
    """Return where the keys of the positions `p` start. Their values start KV_WIDTH further on."""
    return cache + (tl.load(table + p // PAGE, mask, 0) * PAGE + p % PAGE) * (2 * KV_WIDTH)


@kernel
def _soft_cap(scores: tl.tensor, CAP: tl.constexpr) -> tl.tensor:
    if CAP > 0:
        scores = CAP * (2 * tl.sigmoid(scores * (2 / CAP)) - 1)  # CAP × tanh(scores / CAP)
    return scores


@kernel
def _rotate_and_store(
    q: tl.tensor,
    k: tl.tensor,
    v: tl.tensor,
    cache: tl.tensor,
    frequencies: tl.tensor,
    positions: tl.tensor,
    rows_left: tl.tensor,
    first_page: tl.tensor,
    page_table: tl.tensor,
    rotated_q: tl.tensor,
    Q_STRIDE: tl.constexpr,
    K_STRIDE: tl.constexpr,
    V_STRIDE: tl.constexpr,
    PAIRS: tl.constexpr,
    AMPLITUDE: tl.constexpr,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    BLOCK_D: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    row, head = tl.program_id(0), tl.program_id(1)
    d = tl.arange(0, BLOCK_D)
    position = tl.load(positions + row)
    is_stored = (tl.load(rows_left + row) > 0) & (head < KV_HEADS)
    place = _cached_keys(cache, page_table + tl.load(first_page + row), position, is_stored, KV_HEADS * HEAD_DIM)
    cos, sin = rotation(position, frequencies, d, PAIRS, AMPLITUDE)
    wait_for_inputs(PDL)
    query = load_rotated(q + row * Q_STRIDE + head * HEAD_DIM, d, cos, sin, HEAD_DIM, PAIRS)
    if k is not None and is_stored:
        column = head * HEAD_DIM
        key = load_rotated(k + row * K_STRIDE + column, d, cos, sin, HEAD_DIM, PAIRS)
        value = tl.load(v + row * V_STRIDE + column + d, d < HEAD_DIM)
        tl.store(place + column + d, key, d < HEAD_DIM)
        tl.store(place + KV_HEADS * HEAD_DIM + column + d, value, d < HEAD_DIM)
    tl.store(rotated_q + (row * HEADS + head) * HEAD_DIM + d, query, d < HEAD_DIM)


@kernel
def _attend(
    q: tl.tensor,
    cache: tl.tensor,
    partials: tl.tensor,
    log_totals: tl.tensor,
    positions: tl.tensor,
    rows_before: tl.tensor,
    rows_left: tl.tensor,
    first_page: tl.tensor,
    page_table: tl.tensor,
    scale: tl.tensor,
    WINDOW: tl.constexpr,
    CAP: tl.constexpr,
    BLOCK_P: tl.constexpr,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    BLOCK_D: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """Attend from a tile of one head's queries to one split of the positions. Only a tile's first row does work."""
    row, head, split = tl.program_id(0), tl.program_id(1), tl.program_id(2)
    splits = tl.num_programs(2)
    count = tl.minimum(tl.load(rows_left + row), QUERY_TILE).to(tl.int32)
    is_first = tl.load(rows_before + row) % QUERY_TILE == 0
    position = tl.load(positions + row).to(tl.int32)
    table = page_table + tl.load(first_page + row)
    wait_for_inputs(PDL)
    if is_first & (count > 0):
        oldest = tl.maximum(position + 1 - WINDOW, 0)
        share = tl.cdiv(position + count - oldest, splits * BLOCK_P) * BLOCK_P
        begin = oldest + split * share
        end = tl.minimum(begin + share, position + count)

        m, d = tl.arange(0, QUERY_TILE), tl.arange(0, BLOCK_D)[None, :]
        heads = (row + m) * HEADS + head
        in_tile = (m[:, None] < count) & (d < HEAD_DIM)
        queries = tl.load(q + heads[:, None] * HEAD_DIM + d, in_tile, 0.0) * scale
        peak = tl.full((QUERY_TILE,), -1e30, tl.float32)
        total = tl.zeros((QUERY_TILE,), tl.float32)
        mixed = tl.zeros((QUERY_TILE, BLOCK_D), tl.float32)
        for start in range(begin, end, BLOCK_P):
            p = start + tl.arange(0, BLOCK_P)
            place = _cached_keys(cache, table, p, p < end, KV_HEADS * HEAD_DIM)[:, None]
            place += head // (HEADS // KV_HEADS) * HEAD_DIM + d
            is_written = (p[:, None] < end) & (d < HEAD_DIM)
            keys = tl.load(place, is_written, 0.0)
            values = tl.load(place + KV_HEADS * HEAD_DIM, is_written, 0.0)
            scores = _soft_cap(tl.dot(queries, tl.trans(keys), input_precision="tf32x3"), CAP)
            distance = (position + m)[:, None] - p[None, :]
            scores = tl.where((distance >= 0) & (distance < WINDOW), scores, float("-inf"))
            new_peak = tl.maximum(peak, tl.max(scores, 1))
            weights = tl.exp(scores - new_peak[:, None])
            rescale = tl.exp(peak - new_peak)
            total = total * rescale + tl.sum(weights, 1)
            mixed = mixed * rescale[:, None] + tl.dot(weights, values, input_precision="tf32x3")
            peak = new_peak
        total = tl.maximum(total, 1e-30)  # where the split holds nothing that the query sees
        slots = heads * splits + split
        tl.store(partials + slots[:, None] * HEAD_DIM + d, mixed / total[:, None], in_tile)
        tl.store(log_totals + slots, peak + tl.log(total), m < count)


@kernel
def _attend_decoding(
    q: tl.tensor,
    k: tl.tensor,
    v: tl.tensor,
    cache: tl.tensor,
    frequencies: tl.tensor,
    positions: tl.tensor,
    rows_left: tl.tensor,
    first_page: tl.tensor,
    page_table: tl.tensor,
    partials: tl.tensor,
    log_totals: tl.tensor,
    Q_STRIDE: tl.constexpr,
    K_STRIDE: tl.constexpr,
    V_STRIDE: tl.constexpr,
    PAIRS: tl.constexpr,
    AMPLITUDE: tl.constexpr,
    scale: tl.tensor,
    WINDOW: tl.constexpr,
    CAP: tl.constexpr,
    BLOCK_P: tl.constexpr,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    BLOCK_D: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """Do the work of both kernels above for a feed of one token, whose past can be read before its query is ready.

    Each of the BLOCK_P rows of the tile keeps an online softmax of its own, so warps meet only at the end.
    """
    let_next_start(PDL)
    row, head, split = tl.program_id(0), tl.program_id(1), tl.program_id(2)
    splits = tl.num_programs(2)
    KV_WIDTH: tl.constexpr = KV_HEADS * HEAD_DIM
    column = head // (HEADS // KV_HEADS) * HEAD_DIM
    position = tl.load(positions + row).to(tl.int32)
    is_token = tl.load(rows_left + row) > 0
    table = page_table + tl.load(first_page + row)
    oldest = tl.maximum(position + 1 - WINDOW, 0)
    share = tl.cdiv(position - oldest, splits * BLOCK_P) * BLOCK_P
    begin = oldest + split * share
    end = tl.minimum(begin + share, position)

    lane, d = tl.arange(0, BLOCK_P)[:, None], tl.arange(0, BLOCK_D)[None, :]
    place = _cached_keys(cache, table, begin + lane, begin + lane < end, KV_WIDTH) + column + d
    keys = tl.load(place, (begin + lane < end) & (d < HEAD_DIM), 0.0)
    values = tl.load(place + KV_WIDTH, (begin + lane < end) & (d < HEAD_DIM), 0.0)
    own_place = _cached_keys(cache, table, position, is_token, KV_WIDTH) + column + d
    cos, sin = rotation(position, frequencies, d, PAIRS, AMPLITUDE)
    wait_for_inputs(PDL)
    query = load_rotated(q + row * Q_STRIDE + head * HEAD_DIM, d, cos, sin, HEAD_DIM, PAIRS) * scale
    if k is None:  # an earlier layer has stored them
        key, value = tl.load(own_place, d < HEAD_DIM, 0.0), tl.load(own_place + KV_WIDTH, d < HEAD_DIM, 0.0)
    else:
        key = load_rotated(k + row * K_STRIDE + column, d, cos, sin, HEAD_DIM, PAIRS)
        value = tl.load(v + row * V_STRIDE + column + d, d < HEAD_DIM, 0.0)
        if is_token & (split == 0) & (head % (HEADS // KV_HEADS) == 0):
            tl.store(own_place, key, d < HEAD_DIM)
            tl.store(own_place + KV_WIDTH, value, d < HEAD_DIM)

    has_own = (lane == 0) & (split == 0)  # the softmax that starts with the token's own position
    peak = tl.where(has_own, _soft_cap(tl.sum(query * key, 1, keep_dims=True), CAP), -1e30)
    total = tl.where(has_own, 1.0, 0.0)
    mixed = total * value
    for start in range(begin, end, BLOCK_P):
        p = start + BLOCK_P + lane
        place = _cached_keys(cache, table, p, p < end, KV_WIDTH) + column + d
        next_keys = tl.load(place, (p < end) & (d < HEAD_DIM), 0.0)
        next_values = tl.load(place + KV_WIDTH, (p < end) & (d < HEAD_DIM), 0.0)
        scores = _soft_cap(tl.sum(query * keys, 1, keep_dims=True), CAP)
        scores = tl.where(start + lane < end, scores, float("-inf"))
        new_peak = tl.maximum(peak, scores)
        weights, rescale = tl.exp(scores - new_peak), tl.exp(peak - new_peak)
        total = total * rescale + weights
        mixed = mixed * rescale + weights * values
        peak, keys, values = new_peak, next_keys, next_values
    highest = tl.max(peak)
    rescale = tl.exp(peak - highest)
    grand_total = tl.maximum(tl.sum(total * rescale), 1e-30)
    slot = (row * HEADS + head) * splits + split
    tl.store(partials + slot * HEAD_DIM + d, tl.sum(mixed * rescale, 0, keep_dims=True) / grand_total, d < HEAD_DIM)
    tl.store(log_totals + slot, highest + tl.log(grand_total))


@kernel
def _merge_splits(
    partials: tl.tensor,
    log_totals: tl.tensor,
    out: tl.tensor,
    splits: tl.tensor,
    HEAD_DIM: tl.constexpr,
    BLOCK_D: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    head = tl.program_id(0)  # counted through all rows
    s, d = tl.arange(0, MAX_SPLITS)[:, None], tl.arange(0, BLOCK_D)[None, :]
    wait_for_inputs(PDL)
    logs = tl.load(log_totals + head * splits + s, s < splits, float("-inf"))
    parts = tl.load(partials + (head * splits + s) * HEAD_DIM + d, (s < splits) & (d < HEAD_DIM), 0.0)
    weights = tl.exp(logs - tl.max(logs, 0, keep_dims=True))
    mixed = tl.sum(weights * parts, 0, keep_dims=True) / tl.sum(weights, 0, keep_dims=True)
    tl.store(out + head * HEAD_DIM + d, mixed, d < HEAD_DIM)


def attend(
    module: Attend, rotary: Rotary | None, q: Tensor, k: Tensor | None, v: Tensor | None, batch: Batch
) -> Tensor:
    """Apply `rotary` to the queries and keys, store the keys and values, and return the attention output."""
    layer = module.layer
    rows = len(q)
    cache = batch.memory[module.key]
    block_d = max(16, triton.next_power_of_2(layer.head_dim))
    shape = layer.heads, layer.kv_heads, layer.head_dim, block_d
    pages_of_rows = batch.rows_left, batch.first_page, batch.page_table
    options = launch_options(q.device)

    strides = [0 if x is None else x.stride(0) for x in (q, k, v)]
    rope = (rotary.rope.dims // 2, rotary.rope.amplitude) if rotary else (0, 1.0)
    new_tokens = q, k, v, cache, rotary and rotary.frequencies, batch.positions, *pages_of_rows
    splits = min(MAX_SPLITS.value, triton.cdiv(_PROGRAMS_TO_FILL_GPU, rows * layer.heads))
    partials, log_totals = q.new_empty(rows, q.shape[1] * splits), q.new_empty(rows, layer.heads, splits)
    grid = rows, layer.heads, splits
    scoring = layer.scale, layer.window or 2**30, layer.cap
    if batch.is_decoding:
        settings = *strides, *rope, *scoring, max(1, _DECODING_TILE_FLOATS // block_d), *shape
        _attend_decoding[grid](*new_tokens, partials, log_totals, *settings, num_warps=_WARPS, num_stages=1, **options)
    else:
        rotated = q.new_empty(q.shape)
        _rotate_and_store[grid[:2]](*new_tokens, rotated, *strides, *rope, *shape, num_warps=1, **options)
        block_p = min(64, max(16, _KEY_TILE_FLOATS // block_d))
        operands = rotated, cache, partials, log_totals, batch.positions, batch.rows_before, *pages_of_rows
        _attend[grid](*operands, *scoring, block_p, *shape, num_stages=2, **options)
    if splits == 1:
        return partials
    out = q.new_empty(q.shape)
    _merge_splits[rows * layer.heads,](partials, log_totals, out, splits, *shape[2:], num_warps=1, **options)
    return out

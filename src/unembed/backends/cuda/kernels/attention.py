"""Attention over the paged KV cache, with RoPE, as in FlashAttention and Flash-Decoding.

The positions that a query sees are split among several programs, so that even one row keeps the GPU busy.
"""

import triton
import triton.language as tl
from torch import Tensor

from unembed.backends import pages
from unembed.backends.cuda.batch import Batch
from unembed.backends.cuda.kernels.launch import kernel, launch_options, wait_for_inputs
from unembed.model.cached_layers import Attend
from unembed.model.layers import Rotary

PAGE = tl.constexpr(pages.PAGE_TOKENS)
QUERY_TILE = tl.constexpr(16)  # rows of one feed that share each read of the keys and values
MAX_SPLITS = tl.constexpr(16)
_KEY_TILE_FLOATS = 4096
_PROGRAMS_TO_FILL_GPU = 128


@kernel
def _rotated(
    head: tl.tensor, d: tl.tensor, cos: tl.tensor, sin: tl.tensor, HEAD_DIM: tl.constexpr, PAIRS: tl.constexpr
) -> tl.tensor:
    x = tl.load(head + d, d < HEAD_DIM)
    if PAIRS:
        partner = tl.load(head + tl.where(d < PAIRS, d + PAIRS, d - PAIRS), d < 2 * PAIRS)
        x = tl.where(d < 2 * PAIRS, x * cos + tl.where(d < PAIRS, -partner, partner) * sin, x)
    return x


@kernel
def _rotate_and_store(
    q: tl.tensor,
    k: tl.tensor,
    v: tl.tensor,
    rotated_q: tl.tensor,
    cache: tl.tensor,
    frequencies: tl.tensor,
    positions: tl.tensor,
    rows_left: tl.tensor,
    first_page: tl.tensor,
    page_table: tl.tensor,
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
    cell = tl.load(page_table + tl.load(first_page + row) + position // PAGE) * PAGE + position % PAGE
    is_stored = (tl.load(rows_left + row) > 0) & (head < KV_HEADS)
    angles = tl.zeros((BLOCK_D,), tl.float32)
    if PAIRS:
        angles = position.to(tl.float32) * tl.load(frequencies + d % PAIRS)
    cos, sin = tl.cos(angles) * AMPLITUDE, tl.sin(angles) * AMPLITUDE
    wait_for_inputs(PDL)
    query = _rotated(q + row * Q_STRIDE + head * HEAD_DIM, d, cos, sin, HEAD_DIM, PAIRS)
    if k is not None and is_stored:
        column = head * HEAD_DIM
        key = _rotated(k + row * K_STRIDE + column, d, cos, sin, HEAD_DIM, PAIRS)
        value = tl.load(v + row * V_STRIDE + column + d, d < HEAD_DIM)
        place = cache + cell * (2 * KV_HEADS * HEAD_DIM) + column + d
        tl.store(place, key, d < HEAD_DIM)
        tl.store(place + KV_HEADS * HEAD_DIM, value, d < HEAD_DIM)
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
            cells = tl.load(table + p // PAGE, p < end, 0) * PAGE + p % PAGE
            place = cache + cells[:, None] * (2 * KV_HEADS * HEAD_DIM) + head // (HEADS // KV_HEADS) * HEAD_DIM + d
            is_written = (p[:, None] < end) & (d < HEAD_DIM)
            keys = tl.load(place, is_written, 0.0)
            values = tl.load(place + KV_HEADS * HEAD_DIM, is_written, 0.0)
            scores = tl.dot(queries, tl.trans(keys), input_precision="tf32x3")
            if CAP > 0:
                scores = CAP * (2 * tl.sigmoid(scores * (2 / CAP)) - 1)  # CAP × tanh(scores / CAP)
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

    rotated = q.new_empty(q.shape)
    strides = [0 if x is None else x.stride(0) for x in (q, k, v)]
    rope = (rotary.rope.dims // 2, rotary.rope.amplitude) if rotary else (0, 1.0)
    tensors = q, k, v, rotated, cache, rotary and rotary.frequencies, batch.positions, *pages_of_rows
    _rotate_and_store[rows, layer.heads](*tensors, *strides, *rope, *shape, num_warps=1, **options)

    splits = min(MAX_SPLITS.value, triton.cdiv(_PROGRAMS_TO_FILL_GPU, rows * layer.heads))
    partials, log_totals = q.new_empty(*q.shape, splits), q.new_empty(rows, layer.heads, splits)
    block_p = min(64, max(16, _KEY_TILE_FLOATS // block_d))
    settings = layer.scale, layer.window or 2**30, layer.cap, block_p
    operands = rotated, cache, partials, log_totals, batch.positions, batch.rows_before, *pages_of_rows
    _attend[rows, layer.heads, splits](*operands, *settings, *shape, num_stages=2, **options)

    out = q.new_empty(q.shape)
    _merge_splits[rows * layer.heads,](partials, log_totals, out, splits, *shape[2:], num_warps=1, **options)
    return out

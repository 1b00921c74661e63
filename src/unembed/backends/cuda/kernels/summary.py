"""Reduces each row of logits to what `Logits` holds: the sums for its softmax, and its top k with their ids."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from unembed.backends import logits
from unembed.backends.cuda.kernels.launch import kernel, launch_options, wait_for_inputs

TOP_K = tl.constexpr(logits.TOP_IDS)
SUMS = tl.constexpr(3)  # the peak, the total and the weighted sum
_MAX_CHUNKS = 32
_KEYS_PER_WARP = 256


@kernel
def _in_order(bits: tl.tensor) -> tl.tensor:
    """Turn a float's bits into an integer that sorts as the float does, and back."""
    return bits ^ ((bits >> 31) & 0x7FFFFFFF)


@kernel
def _summarize_chunk(
    x: tl.tensor, keys: tl.tensor, sums: tl.tensor, VOCAB: tl.constexpr, CHUNK: tl.constexpr, PDL: tl.constexpr
) -> None:
    """A sort key has the logit in its upper half. Its lower half puts the lower of two ids first."""
    row = tl.program_id(0)
    chunk = row * tl.num_programs(1) + tl.program_id(1)
    ids = tl.program_id(1) * CHUNK + tl.arange(0, CHUNK)
    wait_for_inputs(PDL)
    values = tl.load(x + row * VOCAB + ids, ids < VOCAB, float("-inf"))
    peak = tl.max(values)
    shifted = tl.where(ids < VOCAB, values - peak, -1e30)
    weights = tl.exp(shifted)
    tl.store(sums + chunk * SUMS, peak)
    tl.store(sums + chunk * SUMS + 1, tl.sum(weights))
    tl.store(sums + chunk * SUMS + 2, tl.sum(weights * shifted))
    bits = tl.where(values == 0, 0, values.to(tl.int32, bitcast=True))  # -0 ties with 0
    own_keys = (_in_order(bits).to(tl.int64) << 32) | (0x7FFFFFFF - ids)
    tl.store(keys + chunk * TOP_K + tl.arange(0, TOP_K), tl.topk(own_keys, TOP_K))


@kernel
def _merge_chunks(
    keys: tl.tensor, sums: tl.tensor, out: tl.tensor, CHUNKS: tl.constexpr, BLOCK_C: tl.constexpr, PDL: tl.constexpr
) -> None:
    row = tl.program_id(0)
    c, k = tl.arange(0, BLOCK_C), tl.arange(0, BLOCK_C * TOP_K)
    out += row * (SUMS + 2 * TOP_K)
    sums += (row * CHUNKS + c) * SUMS
    wait_for_inputs(PDL)
    peaks = tl.load(sums, c < CHUNKS, -1e30)
    totals, weighted = tl.load(sums + 1, c < CHUNKS, 0.0), tl.load(sums + 2, c < CHUNKS, 0.0)
    best = tl.topk(tl.load(keys + row * CHUNKS * TOP_K + k, k < CHUNKS * TOP_K, -(2**63)), TOP_K)
    peak = tl.max(peaks)
    rescale = tl.exp(peaks - peak)
    tl.store(out, peak)
    tl.store(out + 1, tl.sum(rescale * totals))
    tl.store(out + 2, tl.sum(rescale * (weighted + totals * (peaks - peak))))
    tl.store(out + SUMS + tl.arange(0, TOP_K), _in_order((best >> 32).to(tl.int32)).to(tl.float32, bitcast=True))
    tl.store(out + SUMS + TOP_K + tl.arange(0, TOP_K), (0x7FFFFFFF - (best & 0x7FFFFFFF)).to(tl.float32))


def summarize(x: Tensor) -> Tensor:
    """Return, for each row of logits, its SUMS sums, its TOP_K highest values, and then their ids."""
    rows, vocab = x.shape
    chunk = max(TOP_K.value, triton.next_power_of_2(triton.cdiv(vocab, _MAX_CHUNKS)))
    chunks = triton.cdiv(vocab, chunk)
    block_c = triton.next_power_of_2(chunks)
    keys = x.new_empty(rows, chunks, TOP_K.value, dtype=torch.int64)
    sums = x.new_empty(rows, chunks, SUMS.value)
    out = x.new_empty(rows, SUMS.value + 2 * TOP_K.value)
    options = launch_options(x.device)
    _summarize_chunk[rows, chunks](x, keys, sums, vocab, chunk, num_warps=_warps(chunk), **options)
    _merge_chunks[rows,](keys, sums, out, chunks, block_c, num_warps=_warps(block_c * TOP_K.value), **options)
    return out


def _warps(keys: int) -> int:
    return min(32, max(1, keys // _KEYS_PER_WARP))

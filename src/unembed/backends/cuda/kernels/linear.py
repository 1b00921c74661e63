"""A linear layer, fused with the RMSNorm before it and the activation and residual addition after it.

Weights are read in their stored precision, and activations keep all the bits of a float32. One row is bound by memory,
and takes a single kernel. More go through cuBLAS, between a kernel that prepares them and one that finishes them.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from unembed.backends.cuda.kernels.launch import kernel, launch_options, wait_for_inputs
from unembed.model.experts import Experts
from unembed.model.layers import Activation, Norm

_WEIGHTS_PER_WARP = 2048  # that it holds in its registers
_LARGE_MATRIX = 1 << 22  # weights, from which reading it takes longer than starting a kernel
_WARPS_IF_LARGE = 8
FINISH_COLUMNS = tl.constexpr(512)  # for one program
SLICE_PEAK = tl.constexpr(2.0**14)  # what a row's largest value is scaled to, so that float16 can hold its slices
_PREFETCH_BYTES = 16 << 20  # which the L2 cache of a GPU with PDL can spare
# Triton has no word for it. A program's first thread asks for $2 bytes from the address $1.
PREFETCH_PTX = tl.constexpr(
    "{ .reg .pred first; mov.u32 $0, %tid.x; setp.eq.u32 first, $0, 0;"
    "@first cp.async.bulk.prefetch.L2.global [$1], $2; }"
)


@kernel
def _activate(x: tl.tensor, NAME: tl.constexpr) -> tl.tensor:
    if NAME == "silu":
        x = x * tl.sigmoid(x)
    elif NAME == "gelu":
        x = 0.5 * x * (1 + tl.erf(x * 0.7071067811865476))
    elif NAME == "gelu_tanh":  # (1 + tanh(u)) / 2 is sigmoid(2u)
        x = x * tl.sigmoid(1.5957691216057308 * (x + 0.044715 * x * x * x))
    elif NAME == "relu":
        x = tl.where(x < 0, 0.0, x)
    elif NAME == "sigmoid":
        x = tl.sigmoid(x)
    else:
        tl.static_assert(NAME is None)
    return x


@kernel
def _finish(
    sums: tl.tensor,
    value_sums: tl.tensor,
    row: tl.tensor,
    columns: tl.tensor,
    bias: tl.tensor,
    residual: tl.tensor,
    out: tl.tensor,
    OUTPUTS: tl.constexpr,
    ACTIVATION: tl.constexpr,
    GATED: tl.constexpr,
) -> None:
    """In a gated layer, `sums` are the gate's, and `value_sums` are those of the second half of the weights."""
    if bias is not None:
        sums += tl.load(bias + columns, columns < OUTPUTS)
        if GATED:
            value_sums += tl.load(bias + OUTPUTS + columns, columns < OUTPUTS)
    y = _activate(sums, ACTIVATION)
    if GATED:
        y *= value_sums
    if residual is not None:
        y += tl.load(residual + row * OUTPUTS + columns, columns < OUTPUTS)
    tl.store(out + row * OUTPUTS + columns, y, columns < OUTPUTS)


@kernel
def _prefetch(address: tl.tensor, BYTES: tl.constexpr) -> None:
    size = tl.full((), BYTES, tl.int32)
    tl.inline_asm_elementwise(PREFETCH_PTX, "=r,l,r", [address, size], tl.int32, is_pure=False, pack=1)


@kernel
def _matvec(
    x: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    norm_weight: tl.tensor,
    residual: tl.tensor,
    out: tl.tensor,
    expert_ids: tl.tensor,
    next_weight: tl.tensor,
    OUTPUTS_PER_ROW: tl.constexpr,
    AHEAD: tl.constexpr,
    EPS: tl.constexpr,
    INPUTS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    ACTIVATION: tl.constexpr,
    GATED: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """For one row. A program asks for all of its weights at once, before its input is even ready.

    With `expert_ids`, each output row has a matrix of its own, and OUTPUTS_PER_ROW of them share an input row.
    """
    row = tl.program_id(1)
    if expert_ids is not None:
        wait_for_inputs(PDL)
        weight += tl.load(expert_ids + row) * (OUTPUTS * INPUTS * (2 if GATED else 1))
        x += row // OUTPUTS_PER_ROW * INPUTS
    n = tl.program_id(0) * BLOCK_N + tl.arange(0, BLOCK_N)
    # With the tile's own shape, the inputs are spread over the threads as the weights are, and need no shuffling.
    k = tl.broadcast_to(tl.arange(0, BLOCK_K)[None, :], (BLOCK_N, BLOCK_K))
    tile = weight + n[:, None].to(tl.int64) * INPUTS + k
    in_tile = (n[:, None] < OUTPUTS) & (k < INPUTS)
    w = tl.load(tile, in_tile, 0.0, eviction_policy="evict_first")
    if GATED:
        value_w = tl.load(tile + OUTPUTS * INPUTS, in_tile, 0.0, eviction_policy="evict_first")
    if norm_weight is not None:
        gains = tl.load(norm_weight + k, k < INPUTS, 0.0)
    if next_weight is not None:
        _prefetch(next_weight.to(tl.int64) + tl.program_id(0) * AHEAD, AHEAD)
    wait_for_inputs(PDL)
    inputs = tl.load(x + k, k < INPUTS, 0.0)
    inverse_rms = 1.0
    if norm_weight is not None:
        inverse_rms = tl.rsqrt(tl.sum(inputs * inputs, 1) / INPUTS + EPS)
        inputs *= gains
    sums = tl.sum(w.to(tl.float32) * inputs, 1) * inverse_rms
    value_sums = tl.sum(value_w.to(tl.float32) * inputs, 1) * inverse_rms if GATED else sums
    _finish(sums, value_sums, row, n, bias, residual, out, OUTPUTS, ACTIVATION, GATED)


@kernel
def _slice_rows(
    x: tl.tensor,
    norm_weight: tl.tensor,
    slices: tl.tensor,
    factors: tl.tensor,
    EPS: tl.constexpr,
    INPUTS: tl.constexpr,
    SLICES: tl.constexpr,
    BLOCK_K: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """Tensor cores take 16 bits a number. So a row becomes a few such rows, whose sum times a factor is the row."""
    row = tl.program_id(0)
    k = tl.arange(0, BLOCK_K)
    wait_for_inputs(PDL)
    rest = tl.load(x + row * INPUTS + k, k < INPUTS, 0.0)
    if norm_weight is not None:
        rest *= tl.rsqrt(tl.sum(rest * rest) / INPUTS + EPS) * tl.load(norm_weight + k, k < INPUTS, 0.0)
    factor = tl.maximum(tl.max(tl.abs(rest)), 1e-20) / SLICE_PEAK
    tl.store(factors + row, factor)
    rest /= factor
    for i in tl.static_range(SLICES):
        rounded = rest.to(slices.dtype.element_ty)
        tl.store(slices + (row * SLICES + i) * INPUTS + k, rounded, k < INPUTS)
        rest -= rounded.to(tl.float32)


@kernel
def _add_slices(
    products: tl.tensor,
    factors: tl.tensor,
    bias: tl.tensor,
    residual: tl.tensor,
    out: tl.tensor,
    SLICES: tl.constexpr,
    OUTPUTS: tl.constexpr,
    ACTIVATION: tl.constexpr,
    GATED: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    row = tl.program_id(0)
    n = tl.program_id(1) * FINISH_COLUMNS + tl.arange(0, FINISH_COLUMNS)
    sums = tl.zeros((FINISH_COLUMNS,), tl.float32)
    value_sums = tl.zeros((FINISH_COLUMNS,), tl.float32)
    wait_for_inputs(PDL)
    for i in tl.static_range(SLICES):
        place = products + (row * SLICES + i) * (2 * OUTPUTS if GATED else OUTPUTS) + n
        sums += tl.load(place, n < OUTPUTS)
        if GATED:
            value_sums += tl.load(place + OUTPUTS, n < OUTPUTS)
    factor = tl.load(factors + row)
    _finish(sums * factor, value_sums * factor, row, n, bias, residual, out, OUTPUTS, ACTIVATION, GATED)


def _matvec_tile(weight: Tensor, matrices: int) -> tuple[int, int, int]:
    """Return the outputs and the inputs that one program of `_matvec` covers, and its number of warps."""
    block_k = triton.next_power_of_2(weight.shape[-1])
    warps = _WARPS_IF_LARGE if weight.numel() >= _LARGE_MATRIX else 1
    block_n = max(1, warps * _WEIGHTS_PER_WARP // (block_k * matrices))
    return block_n, block_k, min(32, block_n * block_k * matrices // _WEIGHTS_PER_WARP)


def _expert_linear(x: Tensor, weight: Tensor, ids: Tensor, activation: Activation | None = None) -> Tensor:
    matrices = 2 if activation else 1
    outputs = weight.shape[1] // matrices
    out = x.new_empty(ids.numel(), outputs)
    *tile, warps = _matvec_tile(weight, matrices)
    tensors = x.contiguous(), weight, None, None, None, out, ids, None
    layer = None, x.shape[1], outputs, activation and activation.name, bool(activation)
    grid = triton.cdiv(outputs, tile[0]), len(out)
    _matvec[grid](*tensors, len(out) // len(x), 0, *layer, *tile, num_warps=warps, **launch_options(x.device))
    return out


def experts(module: Experts, x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
    """Pass each row through its chosen experts. Each row reads their weights anew, so this suits only decoding."""
    ids = ids.contiguous()
    neurons = _expert_linear(x, module.experts_up.weight, ids, module.activation)
    outputs = _expert_linear(neurons, module.experts_down.weight, ids)
    return (outputs.view(*ids.shape, -1) * weights[..., None]).sum(1)


def linear(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    norm: Norm | None = None,
    activation: Activation | None = None,
    residual: Tensor | None = None,
    next_weight: Tensor | None = None,
) -> Tensor:
    """Compute residual + activation(norm(x) · weightᵀ + bias), where the norm is an RMSNorm of whole rows.

    While it waits for `x`, it has the start of `next_weight` fetched into the L2 cache.
    """
    x = x.contiguous()
    rows, inputs = x.shape
    is_gated = activation is not None and activation.gated
    matrices = 2 if is_gated else 1
    outputs = len(weight) // matrices
    out = x.new_empty(rows, outputs)
    norm_weight, eps = (norm.weight, norm.eps) if norm else (None, None)
    ending = outputs, activation and activation.name, is_gated
    block_n, block_k, warps = _matvec_tile(weight, matrices)
    options = launch_options(x.device)
    if rows == 1:
        programs = triton.cdiv(outputs, block_n)
        ahead = 0
        if next_weight is not None and options["PDL"]:
            ahead = min(_PREFETCH_BYTES, next_weight.nbytes) // programs // 1024 * 1024
        tensors = x, weight, bias, norm_weight, residual, out, None, next_weight if ahead else None
        _matvec[programs,](*tensors, 1, ahead, eps, inputs, *ending, block_n, block_k, num_warps=warps, **options)
        return out

    count = 1 if weight.dtype == torch.float32 else 3
    slices, factors = weight.new_empty(rows * count, inputs), x.new_empty(rows)
    _slice_rows[rows,](x, norm_weight, slices, factors, eps, inputs, count, block_k, num_warps=8, **options)
    products = slices @ weight.T if count == 1 else torch.mm(slices, weight.T, out_dtype=torch.float32)
    grid = rows, triton.cdiv(outputs, FINISH_COLUMNS.value)
    _add_slices[grid](products, factors, bias, residual, out, count, *ending, **options)
    return out

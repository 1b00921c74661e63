"""A linear layer, fused with the RMSNorm before it and the activation and residual addition after it.

Weights are read in their stored precision, and the result is as exact as a float32 product.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from unembed.backends.cuda.kernels.launch import kernel, launch_options, wait_for_inputs
from unembed.model.layers import Activation, Norm

_MATVEC_WEIGHTS = 8192  # that one program holds in its registers
_WEIGHTS_PER_WARP = 2048
_PROGRAMS_TO_FILL_GPU = 128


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
    rows: tl.tensor,
    columns: tl.tensor,
    mask: tl.tensor,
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
        y += tl.load(residual + rows * OUTPUTS + columns, mask)
    tl.store(out + rows * OUTPUTS + columns, y, mask)


@kernel
def _matvec(
    x: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    norm_weight: tl.tensor,
    residual: tl.tensor,
    out: tl.tensor,
    EPS: tl.constexpr,
    INPUTS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    ACTIVATION: tl.constexpr,
    GATED: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """Multiply one row. A program asks for all of its weights at once, before its input is even ready."""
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
    wait_for_inputs(PDL)
    inputs = tl.load(x + k, k < INPUTS, 0.0)
    inverse_rms = 1.0
    if norm_weight is not None:
        inverse_rms = tl.rsqrt(tl.sum(inputs * inputs, 1) / INPUTS + EPS)
        inputs *= gains
    sums = tl.sum(w.to(tl.float32) * inputs, 1) * inverse_rms
    value_sums = tl.sum(value_w.to(tl.float32) * inputs, 1) * inverse_rms if GATED else sums
    _finish(sums, value_sums, 0, n, n < OUTPUTS, bias, residual, out, OUTPUTS, ACTIVATION, GATED)


@kernel
def _exact_dot(x: tl.tensor, w: tl.tensor) -> tl.tensor:
    """Tensor cores take no float32, but three bf16 numbers add up to any float32 one."""
    if w.dtype == tl.bfloat16:
        high = x.to(tl.bfloat16)
        rest = x - high.to(tl.float32)
        middle = rest.to(tl.bfloat16)
        low = (rest - middle.to(tl.float32)).to(tl.bfloat16)
        product = tl.dot(high, w, tl.dot(middle, w, tl.dot(low, w)))
    else:
        product = tl.dot(x, w.to(tl.float32), input_precision="tf32x3")
    return product


@kernel
def _matmul(
    x: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    norm_weight: tl.tensor,
    residual: tl.tensor,
    out: tl.tensor,
    rows: tl.tensor,
    EPS: tl.constexpr,
    INPUTS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    ACTIVATION: tl.constexpr,
    GATED: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    m = tl.program_id(0) * BLOCK_M + tl.arange(0, BLOCK_M)[:, None]
    n = tl.program_id(1) * BLOCK_N + tl.arange(0, BLOCK_N)[None, :]
    sums = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
    value_sums = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
    squares = tl.zeros((BLOCK_M, 1), tl.float32)
    wait_for_inputs(PDL)
    for start in range(0, INPUTS, BLOCK_K):
        k = start + tl.arange(0, BLOCK_K)
        inputs = tl.load(x + m * INPUTS + k[None, :], (m < rows) & (k[None, :] < INPUTS), 0.0)
        if norm_weight is not None:
            squares += tl.sum(inputs * inputs, 1, keep_dims=True)
            inputs *= tl.load(norm_weight + k, k < INPUTS, 0.0)[None, :]
        tile = weight + n.to(tl.int64) * INPUTS + k[:, None]
        in_tile = (n < OUTPUTS) & (k[:, None] < INPUTS)
        # Blocks are added up out here, since the tensor cores' own additions round towards zero.
        sums += _exact_dot(inputs, tl.load(tile, in_tile, 0.0))
        if GATED:
            value_sums += _exact_dot(inputs, tl.load(tile + OUTPUTS * INPUTS, in_tile, 0.0))
    if norm_weight is not None:
        inverse_rms = tl.rsqrt(squares / INPUTS + EPS)
        sums *= inverse_rms
        value_sums *= inverse_rms
    _finish(sums, value_sums, m, n, (m < rows) & (n < OUTPUTS), bias, residual, out, OUTPUTS, ACTIVATION, GATED)


class Tile(NamedTuple):
    rows: int
    outputs: int
    inputs: int
    warps: int
    stages: int


def _matmul_tile(rows: int, outputs: int, matrices: int) -> Tile:
    """Choose a tile, which is narrow where a wide one would leave some of the GPU idle."""
    row_tiles = 1 if rows <= 64 else 4
    share = triton.next_power_of_2(max(1, outputs * row_tiles // _PROGRAMS_TO_FILL_GPU))
    width = min(max(share, 16), 64 // matrices)
    return Tile(16, width, 128, 4, 3) if rows <= 16 else Tile(64, width, 64, 4, 3)


def linear(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    norm: Norm | None = None,
    activation: Activation | None = None,
    residual: Tensor | None = None,
) -> Tensor:
    """Compute residual + activation(norm(x) · weightᵀ + bias), where the norm is an RMSNorm of whole rows."""
    rows, inputs = x.shape
    is_gated = activation is not None and activation.gated
    matrices = 2 if is_gated else 1
    outputs = len(weight) // matrices
    out = x.new_empty(rows, outputs)
    tensors = x.contiguous(), weight, bias, norm and norm.weight, residual, out
    layer = norm and norm.eps, inputs, outputs, activation and activation.name, is_gated
    options = launch_options(x.device)
    if rows == 1:
        block_k = triton.next_power_of_2(inputs)
        block_n = max(1, _MATVEC_WEIGHTS // (block_k * matrices))
        warps = min(32, block_n * block_k * matrices // _WEIGHTS_PER_WARP)
        _matvec[triton.cdiv(outputs, block_n),](*tensors, *layer, block_n, block_k, num_warps=warps, **options)
    else:
        tile = _matmul_tile(rows, outputs, matrices)
        grid = triton.cdiv(rows, tile.rows), triton.cdiv(outputs, tile.outputs)
        _matmul[grid](*tensors, rows, *layer, *tile[:3], num_warps=tile.warps, num_stages=tile.stages, **options)
    return out

"""The layers that carry a recurrent state: the short convolution and the gated delta rule."""

import triton
import triton.language as tl
from torch import Tensor

from unembed.backends.cuda.batch import Batch
from unembed.backends.cuda.kernels.launch import kernel, launch_options, wait_for_inputs
from unembed.model.cached_layers import Convolve, DeltaRule

CONV_COLUMNS = tl.constexpr(256)  # for one program
VALUE_COLUMNS = tl.constexpr(16)  # of a head's matrix, for one program


@kernel
def _convolve(
    x: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    memory: tl.tensor,
    out: tl.tensor,
    rows_before: tl.tensor,
    initial_state: tl.tensor,
    new_state: tl.tensor,
    X_STRIDE: tl.constexpr,
    WIDTH: tl.constexpr,
    TAPS: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    row = tl.program_id(0)
    c = tl.program_id(1) * CONV_COLUMNS + tl.arange(0, CONV_COLUMNS)
    earlier = tl.load(rows_before + row)
    old, new = tl.load(initial_state + row), tl.load(new_state + row)
    sums = tl.zeros((CONV_COLUMNS,), tl.float32) if bias is None else tl.load(bias + c, c < WIDTH)
    wait_for_inputs(PDL)
    for tap in tl.static_range(TAPS):
        back = TAPS - 1 - tap
        if back <= earlier:
            value = tl.load(x + (row - back) * X_STRIDE + c, c < WIDTH)
        else:
            value = tl.load(memory + (old * (TAPS - 1) + tap + earlier) * WIDTH + c, c < WIDTH)
        sums += tl.load(weight + c * TAPS + tap, c < WIDTH) * value
        if tap > 0 and new > 0:
            tl.store(memory + (new * (TAPS - 1) + tap - 1) * WIDTH + c, value, c < WIDTH)
    tl.store(out + row * WIDTH + c, sums, c < WIDTH)


def convolve(module: Convolve, x: Tensor, batch: Batch) -> Tensor:
    rows, width = x.shape
    out = x.new_empty(x.shape)
    tensors = x, module.weight, module.bias, batch.memory[module.key], out
    of_rows = batch.rows_before, batch.initial_state, batch.new_state
    grid = rows, triton.cdiv(width, CONV_COLUMNS.value)
    _convolve[grid](*tensors, *of_rows, x.stride(0), width, module.weight.shape[2], **launch_options(x.device))
    return out


@kernel
def _delta_rule(
    q: tl.tensor,
    k: tl.tensor,
    v: tl.tensor,
    beta: tl.tensor,
    decay: tl.tensor,
    memory: tl.tensor,
    out: tl.tensor,
    rows_before: tl.tensor,
    rows_left: tl.tensor,
    initial_state: tl.tensor,
    new_state: tl.tensor,
    HEADS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    KEY_HEADS: tl.constexpr,
    KEY_DIM: tl.constexpr,
    BLOCK_K: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """The program of a feed's first row takes some columns of one head's matrix through the whole feed."""
    first, head = tl.program_id(0), tl.program_id(1)
    i = tl.arange(0, BLOCK_K)[:, None]
    j = tl.program_id(2) * VALUE_COLUMNS + tl.arange(0, VALUE_COLUMNS)[None, :]
    in_matrix = (i < KEY_DIM) & (j < HEAD_DIM)
    place = memory + (head * KEY_DIM + i) * HEAD_DIM + j
    wait_for_inputs(PDL)
    if tl.load(rows_before + first) == 0:
        matrix = tl.load(place + tl.load(initial_state + first) * (HEADS * KEY_DIM * HEAD_DIM), in_matrix, 0.0)
        for row in range(first, first + tl.load(rows_left + first).to(tl.int32)):
            of_key = (row * KEY_HEADS + head // (HEADS // KEY_HEADS)) * KEY_DIM + i
            of_value = (row * HEADS + head) * HEAD_DIM + j
            key, query = tl.load(k + of_key, i < KEY_DIM, 0.0), tl.load(q + of_key, i < KEY_DIM, 0.0)
            matrix *= tl.load(decay + row * HEADS + head)
            error = tl.load(v + of_value, j < HEAD_DIM, 0.0) - tl.sum(key * matrix, 0, keep_dims=True)
            matrix += key * (error * tl.load(beta + row * HEADS + head))
            tl.store(out + of_value, tl.sum(query * matrix, 0, keep_dims=True), j < HEAD_DIM)
            new = tl.load(new_state + row)
            if new > 0:
                tl.store(place + new * (HEADS * KEY_DIM * HEAD_DIM), matrix, in_matrix)


def delta_rule(module: DeltaRule, q: Tensor, k: Tensor, v: Tensor, rates: Tensor, batch: Batch) -> Tensor:
    layer = module.layer
    out = v.new_empty(v.shape)
    inputs = [x.contiguous() for x in (q, k, v, *module.beta_and_decay(rates))]
    of_rows = batch.rows_before, batch.rows_left, batch.initial_state, batch.new_state
    shape = layer.heads, layer.head_dim, layer.key_heads, layer.key_dim, triton.next_power_of_2(layer.key_dim)
    grid = len(v), layer.heads, triton.cdiv(layer.head_dim, VALUE_COLUMNS.value)
    _delta_rule[grid](*inputs, batch.memory[module.key], out, *of_rows, *shape, **launch_options(v.device))
    return out

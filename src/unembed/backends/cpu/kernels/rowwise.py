"""The kernels that work on one row at a time.

Buffers are padded, so a loop may read and write whole vectors past the end of a row.
"""

import math

import numpy as np

from unembed.backends.cpu.kernels.matmul import QUADS, panel_bytes, panel_shape
from unembed.backends.cpu.kernels.vector import (
    BYTE_BIAS,
    LANES,
    Pointer,
    Struct,
    Tile,
    absolute,
    bfloats,
    bits_as_float,
    floats,
    fma,
    halves,
    hook_at,
    int8s,
    kernel,
    lane,
    lane_max,
    lane_numbers,
    lane_sum,
    load,
    maximum,
    round_even,
    sqrt,
    store,
    to_int,
    token_at,
    where,
    words,
    zeros,
)
from unembed.backends.cpu.layout import GROUP_SIZE, GROUP_WORDS, ActivationCode, WeightFormat

_EXP_SERIES = tuple(1 / math.factorial(n) for n in range(6, -1, -1))
# Abramowitz and Stegun 7.1.26: erfc(x) = t × polynomial(t) × exp(-x²) within 1.5e-7, where t = 1 / (1 + 0.3275911 x).
_ERFC_SERIES = (-1.453152027, 1.421413741, -0.284496736, 0.254829592)
_TANH_GELU = 2 * math.sqrt(2 / math.pi)


@kernel
def row_of(operand: Struct, row: int) -> Pointer:
    return floats(operand.address) + row * operand.stride


@kernel
def mask_tail(count: int, vector: Tile) -> Tile:
    """Zero the vector's lanes from `count` on."""
    return where(lane_numbers() < count, vector, zeros())


@kernel
def exp_nonpositive(x: Tile) -> Tile:
    """Compute e^x for x ≤ 0. Tiny results become 0, since subnormal numbers are slow."""
    power = round_even(maximum(x, -80.0) * 1.4426950408889634)
    rest = fma(power, 2.1219444e-4, fma(power, -0.693359375, x))  # x - power × ln 2, with ln 2 in two parts
    series = zeros() + 1 / 5040
    for coefficient in _EXP_SERIES:
        series = fma(series, rest, zeros() + coefficient)
    return where(x < -80.0, zeros(), series * bits_as_float(to_int(power + 127.0) << 23))


@kernel
def sigmoid(x: Tile) -> Tile:
    small = exp_nonpositive(0.0 - absolute(x))
    return where(x < 0.0, small, zeros() + 1.0) / (small + 1.0)


@kernel
def soft_cap(x: Tile, cap: float) -> Tile:
    """Compute cap × tanh(x / cap)."""
    small = exp_nonpositive(absolute(x) * (np.float32(-2) / cap))
    size = (1.0 - small) / (small + 1.0) * cap
    return where(x < 0.0, 0.0 - size, size)


@kernel
def _activation(x: Tile, function: int) -> Tile:
    if function == ActivationCode.SILU or function == ActivationCode.GELU_TANH:
        z = x if function == ActivationCode.SILU else x * fma(x * x, 0.044715 * _TANH_GELU, zeros() + _TANH_GELU)
        small = exp_nonpositive(0.0 - absolute(z))
        return x * where(z < 0.0, small, zeros() + 1.0) / (small + 1.0)  # x × sigmoid(z)
    if function == ActivationCode.GELU:
        t = 1.0 / fma(absolute(x), 0.3275911 * 0.5**0.5, zeros() + 1.0)
        series = zeros() + 1.061405429
        for coefficient in _ERFC_SERIES:
            series = fma(series, t, zeros() + coefficient)
        tail = series * t * exp_nonpositive(x * x * -0.5) * 0.5
        return x * where(x < 0.0, tail, 1.0 - tail)
    return sigmoid(x) if function == ActivationCode.SIGMOID else maximum(zeros(), x)


@kernel
def activate(op: Struct, row: int) -> None:
    x, out = row_of(op.x, row), row_of(op.out, row)
    size = op.outputs
    function = op.function
    gated = op.inputs > op.outputs
    for i in range(0, size, LANES):
        value = _activation(load(x + i), function)
        store(out + i, value * load(x + (size + i)) if gated else value)


@kernel
def add(op: Struct, row: int) -> None:
    x, y, out = row_of(op.x, row), row_of(op.y, row), row_of(op.out, row)
    for i in range(0, op.outputs, LANES):
        store(out + i, load(x + i) + load(y + i))


@kernel
def multiply(op: Struct, row: int) -> None:
    """Multiply x by y, which is as wide as x, or else one number. `inputs` is the width of y."""
    x, y, out = row_of(op.x, row), row_of(op.y, row), row_of(op.out, row)
    for i in range(0, op.outputs, LANES):
        store(out + i, load(x + i) * y[0] if op.inputs == 1 else load(x + i) * load(y + i))


@kernel
def scale_row(op: Struct, row: int) -> None:
    x, out = row_of(op.x, row), row_of(op.out, row)
    for i in range(0, op.outputs, LANES):
        scaled = load(x + i) * op.factor
        store(out + i, soft_cap(scaled, op.cap) if op.cap else scaled)


@kernel
def norm(op: Struct, row: int) -> None:
    size = np.int64(op.norm_size)
    weight, bias = floats(op.weight), floats(op.bias)
    for group in range(op.inputs // size):
        x, out = row_of(op.x, row) + group * size, row_of(op.out, row) + group * size
        sums, squares = zeros(), zeros()
        if op.bias:
            for i in range(0, size, LANES):
                sums = sums + mask_tail(size - i, load(x + i))
        mean = lane_sum(sums) / size
        for i in range(0, size, LANES):
            centred = mask_tail(size - i, load(x + i) - mean)
            squares = fma(centred, centred, squares)
        # An overflow would scale the row to zeros; this turns it to NaN instead, which is reported.
        variance = zeros() + lane_sum(squares) / size
        scale = 1.0 / sqrt(variance + op.epsilon) + variance * 0.0
        for i in range(0, size, LANES):
            scaled = (load(x + i) - mean) * scale * load(weight + i)
            store(out + i, scaled + load(bias + i) if op.bias else scaled)


@kernel
def embed(op: Struct, call: Struct, row: int) -> None:
    """Look a row up in a matrix packed in panels, so that a tied head and its embedding are one copy."""
    token = token_at(call.tokens, row)
    index = token.position if op.by_position else token.id
    panel = op.weight + index // LANES * panel_bytes(op)
    out = row_of(op.out, row)
    inputs, is_split = panel_shape(op)
    for k in range(inputs):
        offset = LANES * (k // 2 + k % 2 * (inputs // 2) if is_split else k)
        if op.format == WeightFormat.BFLOAT16:
            values = load(bfloats(panel) + offset)
        elif op.format == WeightFormat.FLOAT16:
            values = load(halves(panel) + offset)
        else:
            values = load(floats(panel) + offset)
        out[k] = lane(values, index % LANES) * op.factor


@kernel
def rope(op: Struct, call: Struct, row: int) -> None:
    half = np.int64(op.rope_pairs)
    size = op.head_dim
    cos = row_of(call.rope_table, token_at(call.tokens, row).position) + np.int64(op.rope_column)
    sin = cos + half
    for head in range(op.inputs // size):
        x, out = row_of(op.x, row) + head * size, row_of(op.out, row) + head * size
        for i in range(0, half, LANES):
            store(out + i, load(x + i) * load(cos + i) - load(x + (half + i)) * load(sin + i))
        for i in range(0, half, LANES):
            store(out + (half + i), load(x + (half + i)) * load(cos + i) + load(x + i) * load(sin + i))
        for i in range(2 * half, size, LANES):
            store(out + i, load(x + i))


@kernel
def quantize(op: Struct, row: int) -> None:
    """Quantize (x - means) × smoothing to int8, with a scale for each group."""
    x = row_of(op.x, row)
    size = op.inputs
    means, smoothing = floats(op.means), floats(op.smoothing)
    offset = 1 << (op.bits - 1)  # what was added to the weights to make them unsigned
    if op.bits == 8:
        offset -= BYTE_BIAS
    for start in range(0, size, GROUP_SIZE):
        out = row_of(op.out, row) + start // GROUP_SIZE * GROUP_WORDS
        largest = zeros()
        sums = zeros()
        for i in range(start, start + GROUP_SIZE, LANES):
            largest = maximum(
                largest, absolute(mask_tail(size - i, (load(x + i) - load(means + i)) * load(smoothing + i)))
            )
        scale = lane_max(largest) * np.float32(1 / 127)
        inverse = np.float32(1) / (scale + np.float32(1e-30))
        for i in range(start, start + GROUP_SIZE, LANES):
            steps = round_even(mask_tail(size - i, (load(x + i) - load(means + i)) * load(smoothing + i)) * inverse)
            store(int8s(out) + (i - start), to_int(steps))
            sums = sums + steps
        total = lane_sum(sums)
        words(out)[QUADS] = -offset * np.int32(total)
        out[QUADS + 1] = scale + total * np.float32(0)  # keeps a NaN


@kernel
def run_hook(op: Struct, call: Struct, row: int) -> None:
    hook = hook_at(call.hooks, np.int64(op.site))
    x = row_of(op.x, row)
    start = row * op.inputs
    if hook.scale:
        scale, shift = floats(hook.scale) + start, floats(hook.shift) + start
        for i in range(op.inputs):
            # What is overwritten may never have been computed, and so may be NaN.
            x[i] = shift[i] if scale[i] == 0 else x[i] * scale[i] + shift[i]
    if hook.copy:
        copy = floats(hook.copy) + start
        for i in range(op.inputs):
            copy[i] = x[i]

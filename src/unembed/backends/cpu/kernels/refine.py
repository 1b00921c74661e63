"""The kernel of the draft model's head, which recomputes the highest of a row's estimated logits in full."""

import numpy as np

from unembed.backends.cpu.kernels.rowwise import mask_tail, row_of
from unembed.backends.cpu.kernels.vector import (
    LANES,
    Pointer,
    Struct,
    floats,
    fma,
    int8s,
    kernel,
    lane_max,
    lane_sum,
    load,
    maximum,
    prefetch,
    store,
    where,
    words,
    zeros,
)
from unembed.backends.cpu.layout import GROUP_SIZE, REFINE_TOKENS

MIN_SHORTLIST = 2048  # the fewest logits in a row that are computed in full
_MAX_BISECTIONS = 12


@kernel
def _threshold(estimates: Pointer, size: int) -> float:
    """Find by bisection a value that a few more than MIN_SHORTLIST estimates exceed."""
    whole = size // LANES * LANES
    if whole <= 2 * MIN_SHORTLIST:
        return -np.inf
    highest, lowest = load(estimates), 0.0 - load(estimates)
    for i in range(0, whole, LANES):
        highest, lowest = maximum(highest, load(estimates + i)), maximum(lowest, 0.0 - load(estimates + i))
    low, high = -lane_max(lowest), lane_max(highest)
    for _ in range(_MAX_BISECTIONS):
        middle = (low + high) * np.float32(0.5)
        counts = zeros()
        for i in range(0, whole, LANES):
            counts = counts + where(zeros() + middle < load(estimates + i), zeros() + 1.0, zeros())
        above = lane_sum(counts)
        if above < MIN_SHORTLIST:
            high = middle
        else:
            low = middle
            if above < 1.4 * MIN_SHORTLIST:
                break
    return float(low)


@kernel
def _logit(op: Struct, x: Pointer, codes: Pointer, groups: int) -> float:
    scales, means, smoothing = floats(codes + groups * GROUP_SIZE), floats(op.means), floats(op.smoothing)
    sums = zeros()
    for i in range(0, op.inputs, LANES):
        smoothed = (load(x + i) - load(means + i)) * load(smoothing + i)
        if i + LANES > op.inputs:
            smoothed = mask_tail(op.inputs - i, smoothed)
        sums = fma(load(codes + i) * scales[i // GROUP_SIZE], smoothed, sums)
    return float(lane_sum(sums))


@kernel
def refine(op: Struct, call: Struct, task: int, thread: int) -> None:
    """Refine a part of one row. A row has a task for each thread, and its blocks of tokens are dealt round-robin."""
    row, part = task // call.threads, task % call.threads
    x, estimates, out = row_of(op.x, row), row_of(op.y, row), row_of(op.out, row)
    threshold = np.float32(_threshold(estimates, op.outputs))
    shortlist = words(row_of(call.scratch, thread))
    groups = -(-op.inputs // GROUP_SIZE)
    row_bytes = groups * (GROUP_SIZE + 4)
    for start in range(0, op.outputs, REFINE_TOKENS):
        if start // REFINE_TOKENS % call.threads != part:
            continue
        stop = min(op.outputs, start + REFINE_TOKENS)
        count = 0
        for token in range(start, stop):
            shortlist[count] = token
            count += estimates[token] > threshold
        for i in range(count):
            for offset in range(0, row_bytes + 63, 64):
                prefetch(int8s(op.weight) + (shortlist[i] * row_bytes + offset))
        for token in range(start, stop, LANES):
            store(out + token, load(estimates + token))
        for i in range(count):
            codes = int8s(op.weight) + shortlist[i] * row_bytes
            out[shortlist[i]] = _logit(op, x, codes, groups) + floats(op.bias)[shortlist[i]]

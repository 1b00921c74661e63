"""Replaces the highest of a row's estimated logits by products with the head's rows."""

import numpy as np

from unembed.backends.cpu.kernels.rowwise import first, row_of
from unembed.backends.cpu.kernels.vector import (
    LANES,
    Pointer,
    Record,
    floats,
    fma,
    kernel,
    lane_max,
    lane_sum,
    load,
    maximum,
    octets,
    prefetch,
    store,
    where,
    words,
    zeros,
)
from unembed.backends.cpu.layout import BLOCK, GROUP

SHORTLIST = 2048  # at least
_HALVINGS = 12


@kernel
def _floor(estimates: Pointer, size: int) -> float:
    """A value that a few more than SHORTLIST are above."""
    whole = size // LANES * LANES
    if whole <= 2 * SHORTLIST:
        return -np.inf
    highest, lowest = load(estimates), 0.0 - load(estimates)
    for i in range(0, whole, LANES):
        highest, lowest = maximum(highest, load(estimates + i)), maximum(lowest, 0.0 - load(estimates + i))
    low, high = -lane_max(lowest), lane_max(highest)
    for _ in range(_HALVINGS):
        middle = (low + high) * np.float32(0.5)
        counts = zeros()
        for i in range(0, whole, LANES):
            counts = counts + where(zeros() + middle < load(estimates + i), zeros() + 1.0, zeros())
        above = lane_sum(counts)
        if above < SHORTLIST:
            high = middle
        else:
            low = middle
            if above < 1.4 * SHORTLIST:
                break
    return float(low)


@kernel
def _product(op: Record, x: Pointer, codes: Pointer, groups: int) -> float:
    scales, means, gains = floats(codes + groups * GROUP), floats(op.means), floats(op.gains)
    sums = zeros()
    for i in range(0, op.inputs, LANES):
        shaped = (load(x + i) - load(means + i)) * load(gains + i)
        if i + LANES > op.inputs:
            shaped = first(op.inputs - i, shaped)
        sums = fma(load(codes + i) * scales[i // GROUP], shaped, sums)
    return float(lane_sum(sums))


@kernel
def refine(op: Record, call: Record, task: int, thread: int) -> None:
    """A row has a task for each thread, and they take turns at its blocks of tokens."""
    row, turn = task // call.threads, task % call.threads
    x, estimates, out = row_of(op.x, row), row_of(op.y, row), row_of(op.out, row)
    floor = np.float32(_floor(estimates, op.outputs))
    chosen = words(row_of(call.scratch, thread))
    groups = -(-op.inputs // GROUP)
    row_bytes = groups * (GROUP + 4)
    for start in range(0, op.outputs, BLOCK):
        if start // BLOCK % call.threads != turn:
            continue
        stop = min(op.outputs, start + BLOCK)
        count = 0
        for token in range(start, stop):
            chosen[count] = token
            count += estimates[token] > floor
        for i in range(count):
            for offset in range(0, row_bytes + 63, 64):
                prefetch(octets(op.weight) + (chosen[i] * row_bytes + offset))
        for token in range(start, stop, LANES):
            store(out + token, load(estimates + token))
        for i in range(count):
            codes = octets(op.weight) + chosen[i] * row_bytes
            out[chosen[i]] = _product(op, x, codes, groups) + floats(op.bias)[chosen[i]]

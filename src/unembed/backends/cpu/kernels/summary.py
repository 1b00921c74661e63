"""What `Logits` holds about a row: its highest values' ids, and the sums for its softmax."""

import numpy as np

from unembed.backends.cpu.kernels.rowwise import exp_negative, row_of
from unembed.backends.cpu.kernels.vector import (
    LANES,
    Pointer,
    Record,
    Tile,
    fma,
    kernel,
    lane_max,
    lane_numbers,
    lane_sum,
    load,
    longs,
    where,
    zeros,
)
from unembed.backends.cpu.layout import SUMMARY_IDS, SUMMARY_VALUES
from unembed.backends.logits import TOP_IDS

_LOWEST = -3e38
_BLOCK = 1024  # values that are summed apart, so that small ones aren't lost beside a large sum


@kernel
def _within(x: Pointer, start: int, size: int) -> Tile:
    return where(lane_numbers() < size - start, load(x + start), zeros() + _LOWEST)


@kernel
def _pick_best(x: Pointer, size: int, values: Pointer, ids: Pointer) -> None:
    for i in range(TOP_IDS):
        values[i] = _LOWEST
        ids[i] = 0
    for start in range(0, size, LANES):
        if lane_max(load(x + start)) > values[TOP_IDS - 1] or start + LANES > size:
            for token in range(start, min(size, start + LANES)):
                if x[token] > values[TOP_IDS - 1]:
                    place = np.int64(TOP_IDS - 1)
                    while place and x[token] > values[place - 1]:
                        values[place] = values[place - 1]
                        ids[place] = ids[place - 1]
                        place -= 1
                    values[place] = x[token]
                    ids[place] = token


@kernel
def summarize(op: Record, row: int) -> None:
    x, out = row_of(op.x, row), row_of(op.out, row)
    size = op.inputs
    _pick_best(x, size, out + SUMMARY_VALUES, longs(out + SUMMARY_IDS))
    peak = out[SUMMARY_VALUES]
    totals, weighted = zeros(), zeros()
    for block in range(0, size if op.with_softmax else 0, _BLOCK):
        some_totals, some_weighted = zeros(), zeros()
        for start in range(block, min(size, block + _BLOCK), LANES):
            shifted = _within(x, start, size) - peak
            weights = exp_negative(shifted)
            some_totals = some_totals + weights
            some_weighted = fma(weights, shifted, some_weighted)
        totals = totals + some_totals
        weighted = weighted + some_weighted
    out[0] = peak
    out[1] = lane_sum(totals)
    out[2] = lane_sum(weighted)

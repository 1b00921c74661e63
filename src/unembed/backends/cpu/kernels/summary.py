"""The kernel that summarizes a row for `Logits`: the ids of its highest values, and the sums for its softmax."""

import numpy as np

from unembed.backends.cpu.kernels.rowwise import exp_nonpositive, row_of
from unembed.backends.cpu.kernels.vector import (
    LANES,
    Pointer,
    Struct,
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
_SUM_TOKENS = 1024  # the terms in a partial sum, which keeps small ones from being lost beside a large total


@kernel
def _load_masked(x: Pointer, start: int, size: int) -> Tile:
    return where(lane_numbers() < size - start, load(x + start), zeros() + _LOWEST)


@kernel
def _top_k(x: Pointer, size: int, values: Pointer, ids: Pointer) -> None:
    for i in range(TOP_IDS):
        values[i] = _LOWEST
        ids[i] = 0
    for start in range(0, size, LANES):
        if lane_max(load(x + start)) > values[TOP_IDS - 1] or start + LANES > size:
            for token in range(start, min(size, start + LANES)):
                if x[token] > values[TOP_IDS - 1]:
                    rank = np.int64(TOP_IDS - 1)
                    while rank and x[token] > values[rank - 1]:
                        values[rank] = values[rank - 1]
                        ids[rank] = ids[rank - 1]
                        rank -= 1
                    values[rank] = x[token]
                    ids[rank] = token


@kernel
def summarize(op: Struct, row: int) -> None:
    x, out = row_of(op.x, row), row_of(op.out, row)
    size = op.inputs
    _top_k(x, size, out + SUMMARY_VALUES, longs(out + SUMMARY_IDS))
    peak = out[SUMMARY_VALUES]
    totals, weighted = zeros(), zeros()
    for block in range(0, size if op.with_softmax else 0, _SUM_TOKENS):
        block_totals, block_weighted = zeros(), zeros()
        for start in range(block, min(size, block + _SUM_TOKENS), LANES):
            shifted = _load_masked(x, start, size) - peak
            weights = exp_nonpositive(shifted)
            block_totals = block_totals + weights
            block_weighted = fma(weights, shifted, block_weighted)
        totals = totals + block_totals
        weighted = weighted + block_weighted
    out[0] = peak
    out[1] = lane_sum(totals)
    out[2] = lane_sum(weighted)

"""The kernels for a mixture of experts.

Each token is copied once for each of its chosen experts, into rows that are grouped by expert. An expert's product is
then an ordinary linear operation on its own rows, so its weights are read once in a pass, and only if it was chosen.
A token's route is a row with its experts' ids, then their weights, and then the rows that its copies go to.
"""

import numpy as np

from unembed.backends.cpu.kernels.rowwise import exp_nonpositive, mask_tail, row_of, sigmoid
from unembed.backends.cpu.kernels.vector import (
    LANES,
    Pointer,
    Struct,
    absolute,
    floats,
    fma,
    kernel,
    lane_sum,
    load,
    longs,
    op_at,
    store,
    words,
    zeros,
)
from unembed.backends.cpu.layout import OP

_OP_LONGS = OP.itemsize // 8


@kernel
def _select(keys: Pointer, count: int, chosen: int, ids: Pointer) -> None:
    """Write the indexes of the `chosen` largest keys, largest first. They are distinct even if the keys are NaN."""
    for index in range(count):
        place = min(index, chosen)
        while place and keys[index] > keys[ids[place - 1]]:
            if place < chosen:
                ids[place] = ids[place - 1]
            place -= 1
        if place < chosen:
            ids[place] = index


@kernel
def _softmax(x: Pointer, count: int, out: Pointer) -> None:
    peak = x[0]
    for i in range(count):
        peak = max(peak, x[i])
    sums = zeros()
    for i in range(0, count, LANES):
        powers = mask_tail(count - i, exp_nonpositive(load(x + i) - peak))
        store(out + i, powers)
        sums = sums + powers
    for i in range(0, count, LANES):
        store(out + i, load(out + i) / lane_sum(sums))


@kernel
def gate(op: Struct, row: int) -> None:
    """Turn a row of the router's logits into the experts' weights. `y` has room for the scores and the chosen ids."""
    count, chosen = op.inputs, np.int64(op.chosen)
    logits, scores, out = row_of(op.x, row), row_of(op.y, row), row_of(op.out, row)
    if op.function:
        for i in range(0, count, LANES):
            store(scores + i, sigmoid(load(logits + i)))
    else:
        _softmax(logits, count, scores)
    for i in range(0, count, LANES):
        store(out + i, load(scores + i) + load(floats(op.bias) + i) if op.bias else load(logits + i))
    ids = words(scores + count)
    _select(out, count, chosen, ids)
    total = op.epsilon
    for slot in range(chosen):
        total += scores[ids[slot]]
    for i in range(0, count, LANES):
        store(out + i, zeros())
    for slot in range(chosen):
        expert = ids[slot]
        out[expert] = (scores[expert] / total if op.normalized else scores[expert]) * floats(op.weight)[expert]


@kernel
def top_k(op: Struct, row: int) -> None:
    """Start a token's route, with the experts whose weights are furthest from 0. `y` has room for those distances."""
    weights, sizes, route = row_of(op.x, row), row_of(op.y, row), row_of(op.out, row)
    chosen = np.int64(op.chosen)
    for i in range(0, op.inputs, LANES):
        store(sizes + i, absolute(load(weights + i)))
    _select(sizes, op.inputs, chosen, words(route))
    for slot in range(chosen):
        route[chosen + slot] = weights[words(route)[slot]]


@kernel
def group(op: Struct, rows: int) -> None:
    """Finish the routes with a counting sort, and write the table of groups.

    The table has the number of experts in use, and then each one's id, first row and number of rows.
    """
    chosen, table = np.int64(op.chosen), words(op.groups.address)
    next_rows = table + (1 + 3 * op.inputs)
    for i in range(0, op.inputs, LANES):
        store(floats(next_rows + i), zeros())
    for row in range(rows):
        for slot in range(chosen):
            next_rows[words(row_of(op.x, row))[slot]] += 1
    table[0] = 0
    row_start = np.int64(0)
    for expert in range(op.inputs):
        count = next_rows[expert]
        next_rows[expert] = row_start
        if count:
            entry = table + (1 + 3 * table[0])
            entry[0], entry[1], entry[2] = expert, row_start, count
            table[0] += 1
        row_start += count
    for row in range(rows):
        route = words(row_of(op.x, row))
        for slot in range(chosen):
            route[2 * chosen + slot] = next_rows[route[slot]]
            next_rows[route[slot]] += 1


@kernel
def dispatch(op: Struct, row: int) -> None:
    """Copy a token's row to each of its experts' groups. `y` is the routes."""
    x, route, chosen = words(row_of(op.x, row)), words(row_of(op.y, row)), np.int64(op.chosen)
    for slot in range(chosen):
        out = words(row_of(op.out, np.int64(route[2 * chosen + slot])))
        for i in range(0, op.inputs, LANES):
            store(out + i, load(x + i))


@kernel
def combine(op: Struct, row: int) -> None:
    """Add up the weighted outputs of a token's experts, in an order that depends on that token alone."""
    route, out, chosen = row_of(op.y, row), row_of(op.out, row), np.int64(op.chosen)
    for slot in range(chosen):
        x = row_of(op.x, np.int64(words(route)[2 * chosen + slot]))
        weight = route[chosen + slot]
        for i in range(0, op.outputs, LANES):
            store(out + i, fma(load(x + i), weight, load(out + i) if slot else zeros()))


@kernel
def group_count(op: Struct) -> int:
    """Return how many experts a linear operation uses in this pass, or 1 if it is an ordinary one."""
    return int(words(op.groups.address)[0]) if op.expert_bytes else 1


@kernel
def write_product(op: Struct, index: int, scratch: int) -> int:
    """Write the ordinary linear operation for one group at the address `scratch`, and return its row count."""
    entry = words(op.groups.address) + (1 + 3 * index)
    expert, row_start = np.int64(entry[0]), np.int64(entry[1])
    for i in range(_OP_LONGS):
        longs(scratch)[i] = longs(op)[i]
    own = op_at(scratch, 0)
    own.weight += expert * op.expert_bytes
    own.bias += expert * op.expert_bias_bytes
    own.x.address += 4 * row_start * op.x.stride
    own.out.address += 4 * row_start * op.out.stride
    return int(entry[2])

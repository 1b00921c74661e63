"""Runs a program on any number of threads.

The caller leads: it cuts each stage into tasks, gives every thread a share, and waits until the tasks are
done, never for a particular thread. A thread that finishes its share takes from the far end of the others'.
So a helper that is asleep or has lost its core delays nobody, unless it is in the middle of a task.
"""

import numpy as np

from unembed.backends.cpu.kernels import rowwise
from unembed.backends.cpu.kernels.attention import attend, store_kv
from unembed.backends.cpu.kernels.matmul import linear
from unembed.backends.cpu.kernels.recurrence import convolve, delta_rule
from unembed.backends.cpu.kernels.refine import refine
from unembed.backends.cpu.kernels.summary import summarize
from unembed.backends.cpu.kernels.vector import (
    LANES,
    Pointer,
    Record,
    atomic_add,
    atomic_read,
    atomic_write,
    call_address,
    call_at,
    kernel,
    longs,
    op_at,
    pause,
)
from unembed.backends.cpu.layout import BUSY, DONE, LINE, SHARES, OpCode

ROWS_PER_TASK = 4
SPINS = 256  # waits between offers of the core to other processes
PATIENCE = 500 * SPINS  # waits after which an idle helper goes to sleep: a few milliseconds
# A share is one word, so that a single atomic add claims a task. From the top: the operation, the end, the next task.
_FIELD_BITS = 22
_FIELD_MASK = (1 << _FIELD_BITS) - 1
_END_OFFSET = 1 << 12  # a thief who comes too late leaves the end below zero
_TAKE_FIRST = 1
_TAKE_LAST = -(1 << _FIELD_BITS)


@kernel
def _pack_share(op_index: int, begin: int, end: int) -> int:
    return (op_index << (2 * _FIELD_BITS)) | ((end + _END_OFFSET) << _FIELD_BITS) | begin


@kernel
def _unpack_share(share: int) -> tuple[int, int, int]:
    end = ((share >> _FIELD_BITS) & _FIELD_MASK) - _END_OFFSET
    return share >> (2 * _FIELD_BITS), share & _FIELD_MASK, end


@kernel
def _is_row_wise(op: Record) -> bool:
    return bool(op.kind < OpCode.LINEAR)


@kernel
def _task_count(op: Record, call: Record) -> int:
    if op.kind == OpCode.LINEAR:
        return int(-(-op.outputs // LANES))
    if op.kind == OpCode.ATTEND:
        return int(call.band_count * op.kv_heads * call.splits)
    if op.kind == OpCode.DELTA:
        return int(call.feed_count * (op.outputs // op.head_dim))
    if op.kind == OpCode.REFINE:
        return int(call.row_count * call.threads)
    if op.kind == OpCode.SUMMARISE or op.kind == OpCode.CONVOLVE:
        return int(call.row_count)
    return int(-(-call.row_count // ROWS_PER_TASK))


@kernel
def _run_row(op: Record, call: Record, row: int) -> None:
    if op.kind == OpCode.SITE:
        if call.visits:
            rowwise.visit_site(op, call, row)
    elif op.kind == OpCode.NORM:
        rowwise.norm(op, row)
    elif op.kind == OpCode.QUANTIZE:
        rowwise.quantize(op, row)
    elif op.kind == OpCode.ADD:
        rowwise.add(op, row)
    elif op.kind == OpCode.ACTIVATE:
        rowwise.activate(op, row)
    elif op.kind == OpCode.ROTATE:
        rowwise.rotate(op, call, row)
    elif op.kind == OpCode.STORE:
        store_kv(op, call, row)
    elif op.kind == OpCode.EMBED:
        rowwise.embed(op, call, row)
    elif op.kind == OpCode.MULTIPLY:
        rowwise.multiply(op, row)
    else:
        rowwise.scale_row(op, row)


@kernel
def _stage_end(call: Record, index: int) -> int:
    """Row-wise operations in a run are one stage, since a row needs no other row to be done."""
    end = index + 1
    if _is_row_wise(op_at(call.ops, index)):
        while end < call.op_count and _is_row_wise(op_at(call.ops, end)):
            end += 1
    return end


@kernel
def _run_task(call: Record, index: int, task: int, thread: int) -> None:
    op = op_at(call.ops, index)
    if op.kind == OpCode.LINEAR:
        linear(op, call.row_count, task)
    elif op.kind == OpCode.ATTEND:
        attend(op, call, task, thread)
    elif op.kind == OpCode.REFINE:
        refine(op, call, task, thread)
    elif op.kind == OpCode.SUMMARISE:
        summarize(op, task)
    elif op.kind == OpCode.DELTA:
        delta_rule(op, call, task, thread)
    elif op.kind == OpCode.CONVOLVE:
        convolve(op, call, task)
    else:
        for each in range(index, _stage_end(call, index)):
            for row in range(task * ROWS_PER_TASK, min(call.row_count, (task + 1) * ROWS_PER_TASK)):
                _run_row(op_at(call.ops, each), call, row)


@kernel
def _has_tasks(share: int) -> bool:
    _, begin, end = _unpack_share(share)
    return bool(begin < end)


@kernel
def _share(call: Record, thread: int) -> Pointer:
    return longs(call.counters) + (SHARES + thread * LINE)


@kernel
def _work(call: Record, thread: int) -> None:
    """Do tasks until none is left to claim."""
    done = 0
    for distance in range(call.threads):
        share = _share(call, (thread + distance) % call.threads)
        stealing = distance > 0
        while _has_tasks(atomic_read(share)):
            op_index, begin, end = _unpack_share(atomic_add(share, _TAKE_LAST if stealing else _TAKE_FIRST))
            if begin < end:
                _run_task(call, op_index, end - 1 if stealing else begin, thread)
                done += 1
    if done:
        atomic_add(longs(call.counters) + DONE, done)


@kernel
def _wait(call: Record, waits: int) -> int:
    if waits % SPINS == SPINS - 1:
        call_address(call.give_way)
    else:
        pause()
    return waits + 1


@kernel
def _lead(call: Record, thread: int) -> None:
    counters = longs(call.counters)
    atomic_write(counters + BUSY, np.int64(1))
    goal = atomic_read(counters + DONE)
    index = np.int64(0)
    while index < call.op_count:
        if op_at(call.ops, index).kind == OpCode.SITE and not call.visits:  # it might be a stage by itself
            index += 1
            continue
        tasks = _task_count(op_at(call.ops, index), call)
        if tasks == 1:
            _run_task(call, index, np.int64(0), thread)
        else:
            for other in range(call.threads - 1, -1, -1):
                begin, end = -(-tasks * other // call.threads), -(-tasks * (other + 1) // call.threads)
                atomic_write(_share(call, other), _pack_share(index, begin, end))
            _work(call, thread)
            goal += tasks
            waits = np.int64(0)
            while atomic_read(counters + DONE) != goal:
                waits = _wait(call, waits)
        index = _stage_end(call, index)
    atomic_write(counters + BUSY, np.int64(0))


@kernel
def _help(call: Record, thread: int) -> None:
    waits = np.int64(0)
    while waits < PATIENCE or atomic_read(longs(call.counters) + BUSY):
        if _has_tasks(atomic_read(_share(call, thread))):
            _work(call, thread)
            waits = np.int64(0)
        else:
            waits = _wait(call, waits)


def unembed_run(address: int, thread: int) -> None:
    """Thread 0 runs the call at this address. Others help with any calls there, and return once idle."""
    if thread:
        _help(call_at(address, 0), thread)
    else:
        _lead(call_at(address, 0), thread)

"""Runs a program on any number of threads.

The caller leads: it cuts each operation into tasks, gives every thread a share, and waits until the tasks are
done, never for a particular thread. A thread that finishes its share takes from the far end of the others'.
So a helper that is asleep or has lost its core delays nobody, unless it is in the middle of a task.
"""

import numpy as np

from unembed.backends.cpu import layout
from unembed.backends.cpu.kernels import rowwise
from unembed.backends.cpu.kernels.attention import attend, store_kv
from unembed.backends.cpu.kernels.matmul import linear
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
from unembed.backends.cpu.layout import BUSY, DONE, LINE, SHARES

ROWS_PER_TASK = 4
SPINS = 256  # waits between offers of the core to other processes
PATIENCE = 500 * SPINS  # waits after which an idle helper goes to sleep: a few milliseconds
# A share is one word, so that a single atomic add claims a task: the operation, the end, and the next task.
# The end is stored with an offset, since a thief who comes too late leaves it below zero.
_BITS = 22
_MASK, _OFFSET = (1 << _BITS) - 1, 1 << 12


@kernel
def _task_count(op: Record, call: Record) -> int:
    if op.kind == layout.LINEAR:
        return int(-(-op.outputs // LANES))
    if op.kind == layout.ATTEND:
        return int(call.block_count * (op.inputs // op.size))
    return 0 if op.kind == layout.TAP and not call.taps else -(-call.row_count // ROWS_PER_TASK)


@kernel
def _run_task(call: Record, index: int, task: int, thread: int) -> None:
    op = op_at(call.ops, index)
    if op.kind == layout.LINEAR:
        linear(op, call.row_count, task)
    elif op.kind == layout.ATTEND:
        attend(op, call, task, thread)
    else:
        for row in range(task * ROWS_PER_TASK, min(call.row_count, (task + 1) * ROWS_PER_TASK)):
            if op.kind == layout.NORM:
                rowwise.norm(op, row)
            elif op.kind == layout.QUANTIZE:
                rowwise.quantize(op, row)
            elif op.kind == layout.ADD:
                rowwise.add(op, row)
            elif op.kind == layout.ACTIVATE:
                rowwise.activate(op, row)
            elif op.kind == layout.ROTATE:
                rowwise.rotate(op, call, row)
            elif op.kind == layout.STORE:
                store_kv(op, call, row)
            elif op.kind == layout.EMBED:
                rowwise.embed(op, call, row)
            else:
                rowwise.tap(op, call, row)


@kernel
def _has_tasks(share: int) -> bool:
    return share & _MASK < (share >> _BITS & _MASK) - _OFFSET


@kernel
def _share(call: Record, thread: int) -> Pointer:
    return longs(call.counters) + (SHARES + thread * LINE)


@kernel
def _work(call: Record, thread: int) -> None:
    """Do tasks until none is left to claim."""
    done = 0
    for other in range(call.threads):
        share = _share(call, (thread + other) % call.threads)
        while _has_tasks(atomic_read(share)):
            claim = atomic_add(share, -(1 << _BITS) if other else 1)
            if _has_tasks(claim):
                task = (claim >> _BITS & _MASK) - _OFFSET - 1 if other else claim & _MASK
                _run_task(call, claim >> 2 * _BITS, task, thread)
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
    for index in range(call.op_count):
        tasks = _task_count(op_at(call.ops, index), call)
        if tasks == 1:
            _run_task(call, index, np.int64(0), thread)
        elif tasks:
            for other in range(call.threads - 1, -1, -1):
                begin, end = -(-tasks * other // call.threads), -(-tasks * (other + 1) // call.threads)
                atomic_write(_share(call, other), index << 2 * _BITS | end + _OFFSET << _BITS | begin)
            _work(call, thread)
            goal, waits = goal + tasks, np.int64(0)
            while atomic_read(counters + DONE) != goal:
                waits = _wait(call, waits)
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

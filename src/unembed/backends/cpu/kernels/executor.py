"""Run a program on a thread pool, with work stealing.

The main thread cuts each stage into tasks, deals them into a queue for each thread, and waits until the tasks are done,
never for a particular thread. A thread that empties its queue steals from the back of the others. So a worker that is
asleep or has lost its core delays nobody, unless it is in the middle of a task.
"""

import numpy as np

from unembed.backends.cpu.kernels import experts, rowwise, slicing
from unembed.backends.cpu.kernels.attention import attend, store_kv
from unembed.backends.cpu.kernels.block_unpacking import embed_blocks
from unembed.backends.cpu.kernels.linear import HAS_BLOCKS, linear
from unembed.backends.cpu.kernels.recurrence import convolve, delta_rule
from unembed.backends.cpu.kernels.refine import refine
from unembed.backends.cpu.kernels.summary import summarize
from unembed.backends.cpu.kernels.vector import (
    LANES,
    Pointer,
    Struct,
    atomic_add,
    atomic_read,
    atomic_write,
    call_address,
    call_at,
    floats,
    kernel,
    longs,
    op_at,
    pause,
)
from unembed.backends.cpu.layout import (
    COUNTER_STRIDE,
    IS_RUNNING,
    OP_FLOATS,
    TASK_QUEUES,
    TASKS_DONE,
    OpCode,
    WeightFormat,
)

ROWS_PER_TASK = 4
SPINS_PER_YIELD = 256  # how often a spinning thread offers its core to other processes
SPINS_BEFORE_SLEEP = 500 * SPINS_PER_YIELD  # an idle worker sleeps after a few milliseconds
# A queue is a range of tasks in one word, so one atomic add claims a task. Its fields are operation, end and begin.
_FIELD_BITS = 22
_FIELD_MASK = (1 << _FIELD_BITS) - 1
_END_OFFSET = 1 << 12  # a thief who comes too late leaves the end below zero
_POP_FRONT = 1
_STEAL_BACK = -(1 << _FIELD_BITS)


@kernel
def _pack_queue(op_index: int, begin: int, end: int) -> int:
    return (op_index << (2 * _FIELD_BITS)) | ((end + _END_OFFSET) << _FIELD_BITS) | begin


@kernel
def _unpack_queue(queue: int) -> tuple[int, int, int]:
    end = ((queue >> _FIELD_BITS) & _FIELD_MASK) - _END_OFFSET
    return queue >> (2 * _FIELD_BITS), queue & _FIELD_MASK, end


@kernel
def _is_row_wise(op: Struct) -> bool:
    return bool(op.opcode < OpCode.LINEAR)


@kernel
def _panel_count(op: Struct) -> int:
    return int(-(-op.outputs // LANES))


@kernel
def _task_count(op: Struct, call: Struct) -> int:
    if op.opcode == OpCode.LINEAR:
        return int(experts.group_count(op) * _panel_count(op))
    if op.opcode == OpCode.GROUP:
        return 1
    if op.opcode == OpCode.ATTENTION:
        return int(call.q_tile_count * op.kv_heads * call.splits)
    if op.opcode == OpCode.DELTA_RULE:
        return int(call.feed_count * (op.outputs // op.head_dim))
    if op.opcode == OpCode.REFINE:
        return int(call.row_count * call.threads)
    if op.opcode == OpCode.SUMMARIZE or op.opcode == OpCode.CONVOLVE:
        return int(call.row_count)
    return int(-(-call.row_count // ROWS_PER_TASK))


@kernel
def _run_row(op: Struct, call: Struct, row: int, scratch: Pointer) -> None:
    if op.opcode == OpCode.SITE:
        if call.hooks:
            rowwise.run_hook(op, call, row)
    elif op.opcode == OpCode.NORM:
        rowwise.norm(op, row)
    elif op.opcode == OpCode.QUANTIZE:
        rowwise.quantize(op, row)
    elif HAS_BLOCKS and op.opcode == OpCode.SLICE:
        slicing.slice_row(op, row)
    elif op.opcode == OpCode.ADD:
        rowwise.add(op, row)
    elif op.opcode == OpCode.ACTIVATE:
        rowwise.activate(op, row)
    elif op.opcode == OpCode.ROPE:
        rowwise.rope(op, call, row)
    elif op.opcode == OpCode.STORE_KV:
        store_kv(op, call, row)
    elif HAS_BLOCKS and op.opcode == OpCode.EMBED and op.format == WeightFormat.BLOCKS:
        embed_blocks(op, call, row, scratch)
    elif op.opcode == OpCode.EMBED:
        rowwise.embed(op, call, row)
    elif op.opcode == OpCode.MULTIPLY:
        rowwise.multiply(op, row)
    elif op.opcode == OpCode.GATE:
        experts.gate(op, row)
    elif op.opcode == OpCode.TOP_K:
        experts.top_k(op, row)
    elif op.opcode == OpCode.DISPATCH:
        experts.dispatch(op, row)
    elif op.opcode == OpCode.COMBINE:
        experts.combine(op, row)
    else:
        rowwise.scale_row(op, row)


@kernel
def _stage_end(call: Struct, index: int) -> int:
    """Return the index after a stage. Consecutive row-wise operations are one stage, since rows are independent."""
    end = index + 1
    if _is_row_wise(op_at(call.ops, index)):
        while end < call.op_count and _is_row_wise(op_at(call.ops, end)):
            end += 1
    return end


@kernel
def _run_task(call: Struct, index: int, task: int, thread: int) -> None:
    op = op_at(call.ops, index)
    scratch = call.scratch.address + 4 * thread * call.scratch.stride
    if op.opcode == OpCode.LINEAR:
        rows, panel = call.row_count, task
        if op.expert_bytes:
            group, panel = task // _panel_count(op), task % _panel_count(op)
            rows = experts.write_product(op, group, scratch)
            op = op_at(scratch, 0)
        linear(op, rows, panel, floats(scratch) + OP_FLOATS)
    elif op.opcode == OpCode.GROUP:
        experts.group(op, call.row_count)
    elif op.opcode == OpCode.ATTENTION:
        attend(op, call, task, thread)
    elif op.opcode == OpCode.REFINE:
        refine(op, call, task, thread)
    elif op.opcode == OpCode.SUMMARIZE:
        summarize(op, task)
    elif op.opcode == OpCode.DELTA_RULE:
        delta_rule(op, call, task, thread)
    elif op.opcode == OpCode.CONVOLVE:
        convolve(op, call, task)
    else:
        begin, end = task * ROWS_PER_TASK, min(call.row_count, (task + 1) * ROWS_PER_TASK)
        for each in range(index, _stage_end(call, index)):
            fan_out = max(1, op_at(call.ops, each).fan_out)
            for row in range(begin * fan_out, end * fan_out):
                _run_row(op_at(call.ops, each), call, row, floats(scratch))


@kernel
def _has_tasks(queue: int) -> bool:
    _, begin, end = _unpack_queue(queue)
    return bool(begin < end)


@kernel
def _queue_of(call: Struct, thread: int) -> Pointer:
    return longs(call.counters) + (TASK_QUEUES + thread * COUNTER_STRIDE)


@kernel
def _drain_queues(call: Struct, thread: int) -> None:
    """Run the tasks in this thread's queue, and then steal from the others until none is left."""
    done = 0
    for distance in range(call.threads):
        queue = _queue_of(call, (thread + distance) % call.threads)
        stealing = distance > 0
        while _has_tasks(atomic_read(queue)):
            op_index, begin, end = _unpack_queue(atomic_add(queue, _STEAL_BACK if stealing else _POP_FRONT))
            if begin < end:
                _run_task(call, op_index, end - 1 if stealing else begin, thread)
                done += 1
    if done:
        atomic_add(longs(call.counters) + TASKS_DONE, done)


@kernel
def _spin(call: Struct, spins: int) -> int:
    if spins % SPINS_PER_YIELD == SPINS_PER_YIELD - 1:
        call_address(call.os_yield)
    else:
        pause()
    return spins + 1


@kernel
def _run_program(call: Struct, thread: int) -> None:
    counters = longs(call.counters)
    atomic_write(counters + IS_RUNNING, np.int64(1))
    tasks_issued = atomic_read(counters + TASKS_DONE)
    index = np.int64(0)
    while index < call.op_count:
        if op_at(call.ops, index).opcode == OpCode.SITE and not call.hooks:  # it might be a stage by itself
            index += 1
            continue
        tasks = _task_count(op_at(call.ops, index), call)
        if tasks == 1:
            _run_task(call, index, np.int64(0), thread)
        else:
            for other in range(call.threads - 1, -1, -1):
                begin, end = -(-tasks * other // call.threads), -(-tasks * (other + 1) // call.threads)
                atomic_write(_queue_of(call, other), _pack_queue(index, begin, end))
            _drain_queues(call, thread)
            tasks_issued += tasks
            spins = np.int64(0)
            while atomic_read(counters + TASKS_DONE) != tasks_issued:
                spins = _spin(call, spins)
        index = _stage_end(call, index)
    atomic_write(counters + IS_RUNNING, np.int64(0))


@kernel
def _run_worker(call: Struct, thread: int) -> None:
    spins = np.int64(0)
    while spins < SPINS_BEFORE_SLEEP or atomic_read(longs(call.counters) + IS_RUNNING):
        if _has_tasks(atomic_read(_queue_of(call, thread))):
            _drain_queues(call, thread)
            spins = np.int64(0)
        else:
            spins = _spin(call, spins)


def unembed_run(address: int, thread: int) -> None:
    """Thread 0 runs the CALL at `address`. The other threads work on any calls there, and return once they are idle."""
    if thread:
        _run_worker(call_at(address, 0), thread)
    else:
        _run_program(call_at(address, 0), thread)

"""Load the compiled kernels, and run them on a thread pool."""

import ctypes
import threading
from collections.abc import Callable
from typing import Any

import numpy as np
from llvmlite import binding as llvm

from unembed.arrays import Array
from unembed.backends.cpu import layout
from unembed.backends.cpu.layout import ENTRY_POINT
from unembed.systems import system


def address(array: Array) -> int:
    return array.ctypes.data


def _c_type(dtype: np.dtype[Any]) -> Any:
    """Convert a dtype to ctypes. NumPy's own conversion of a record sets `_pack_`, which ctypes has deprecated."""
    if dtype.names is None:
        return np.ctypeslib.as_ctypes_type(dtype)
    return type("Record", (ctypes.Structure,), {"_fields_": [(name, _c_type(dtype[name])) for name in dtype.names]})


def fields_of(records: Array) -> Any:
    """View records through ctypes, whose fields are quicker to set than NumPy's."""
    return (_c_type(records.dtype) * len(records)).from_buffer(records.data)


class Program:
    """An array of OP records that hold real addresses."""

    def __init__(self, ops: Array) -> None:
        self.ops = ops
        self.address = address(ops)


def allocate(size: int, huge_pages: bool = False) -> Array:
    """Allocate zeroed, page-aligned bytes."""
    memory = system.private_memory(size)
    if huge_pages:
        system.prefer_huge_pages(memory)
    return np.frombuffer(memory, np.uint8)


def _address_of(function: Any) -> int | None:
    return ctypes.cast(function, ctypes.c_void_p).value


def _load(code: bytes) -> tuple[Any, Callable[[int, int], None]]:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    for name, function in system.compiler_helpers().items():
        llvm.add_symbol(name, _address_of(function))
    machine = llvm.Target.from_default_triple().create_target_machine()
    # llvmlite's own memory manager keeps code and constants within reach of each other.
    linker = llvm.create_mcjit_compiler(llvm.parse_assembly(""), machine, use_lmm=True)
    linker.add_object_file(llvm.ObjectFileRef.from_data(code))
    linker.finalize_object()
    return linker, ctypes.CFUNCTYPE(None, ctypes.c_int64, ctypes.c_int64)(linker.get_function_address(ENTRY_POINT))


class ThreadPool:
    """The threads that run the machine code. Fill in `call`, and then `run` a program.

    The caller is thread 0. The workers spin during a burst of calls, sleep between bursts, and end at `close`.
    """

    def __init__(self, code: bytes, threads: int, scratch_floats: int) -> None:
        self._loaded_code, self._entry_point = _load(code)
        record = allocate(layout.CALL.itemsize)
        self._call_address = address(record)
        self.call = fields_of(record.view(layout.CALL))[0]
        self.call.threads = threads
        self.call.os_yield = _address_of(system.yield_function())
        self._is_closed = False
        self.reserve_scratch(scratch_floats)
        self.start()

    def reserve_scratch(self, floats: int) -> None:
        """Give each thread at least this much scratch space."""
        if (stride := layout.round_up(floats, 32)) > self.call.scratch.stride:
            self._scratch = allocate(4 * stride * self.call.threads)
            self.call.scratch = address(self._scratch), stride

    def start(self) -> None:
        """Start the workers, which a forked child has to do again."""
        threads = self.call.threads
        self._counters = allocate(8 * (layout.TASK_QUEUES + threads * layout.COUNTER_STRIDE))
        self.call.counters = address(self._counters)
        self._wakeups = [threading.Lock() for _ in range(threads - 1)]
        for thread in range(1, threads):
            threading.Thread(target=self._work, args=(thread,), name="unembed-kernels", daemon=True).start()

    def _work(self, thread: int) -> None:
        while self._wakeups[thread - 1].acquire() and not self._is_closed:
            self._entry_point(self._call_address, thread)

    def _wake_workers(self) -> None:
        for wakeup in self._wakeups:
            if wakeup.locked():
                wakeup.release()

    def run(self, program: Program, rows: int) -> None:
        self.call.ops = program.address
        self.call.op_count = len(program.ops)
        self.call.row_count = rows
        self._wake_workers()
        self._entry_point(self._call_address, 0)

    def close(self) -> None:
        self._is_closed = True
        self._wake_workers()

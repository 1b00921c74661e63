"""Load the compiled kernels and run them on a team of threads."""

import ctypes
import threading
import weakref
from collections.abc import Callable
from typing import Any

import numpy as np
from llvmlite import binding as llvm

from unembed.arrays import Array
from unembed.backends.cpu import layout
from unembed.backends.cpu.layout import ENTRY
from unembed.systems import system


def address(array: Array) -> int:
    return array.ctypes.data


def _c_type(dtype: np.dtype[Any]) -> Any:
    """NumPy's own conversion of a record sets `_pack_`, which ctypes has deprecated. Ours are all aligned as in C."""
    if dtype.names is None:
        return np.ctypeslib.as_ctypes_type(dtype)
    return type("Record", (ctypes.Structure,), {"_fields_": [(name, _c_type(dtype[name])) for name in dtype.names]})


def fields_of(records: Array) -> Any:
    """The same memory, with fields that are quicker to set than NumPy's."""
    return (_c_type(records.dtype) * len(records)).from_buffer(records.data)


class Program:
    """Linked operations."""

    def __init__(self, ops: Array) -> None:
        self.ops = ops
        self.address = address(ops)


def allocate(size: int, huge_pages: bool = False) -> Array:
    """Zeroed, page-aligned bytes."""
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
    return linker, ctypes.CFUNCTYPE(None, ctypes.c_int64, ctypes.c_int64)(linker.get_function_address(ENTRY))


class _Crew:
    """What helper threads hold on to. It is apart from ThreadPool, so that they don't keep that alive."""

    def __init__(self, code: bytes, threads: int, scratch_floats: int) -> None:
        self._loaded_code, self.entry = _load(code)
        stride = layout.round_up(scratch_floats, 32)
        self._scratch = allocate(4 * stride * threads)
        self._counters = allocate(8 * (layout.SHARES + threads * layout.LINE))
        record = allocate(layout.CALL.itemsize)
        self.address = address(record)
        self.call = fields_of(record.view(layout.CALL))[0]
        self.call.threads = threads
        self.call.counters = address(self._counters)
        self.call.scratch = address(self._scratch), stride
        self.call.give_way = _address_of(system.yield_function())
        self.gates = [threading.Lock() for _ in range(threads - 1)]
        self.dismissed = False

    def help(self, thread: int) -> None:
        while self.gates[thread - 1].acquire() and not self.dismissed:
            self.entry(self.address, thread)

    def wake(self) -> None:
        for gate in self.gates:
            if gate.locked():
                gate.release()

    def dismiss(self) -> None:
        self.dismissed = True
        self.wake()


class ThreadPool:
    """Fill in `call`, then `run` it. The helper threads sleep between bursts of calls, and end with the team."""

    def __init__(self, code: bytes, threads: int, scratch_floats: int) -> None:
        self._crew = _Crew(code, threads, scratch_floats)
        self.call = self._crew.call
        for thread in range(1, threads):
            threading.Thread(target=self._crew.help, args=(thread,), name="unembed-kernels", daemon=True).start()
        weakref.finalize(self, self._crew.dismiss)

    def run(self, program: Program, rows: int) -> None:
        self.call.ops = program.address
        self.call.op_count = len(program.ops)
        self.call.row_count = rows
        self._crew.wake()
        self._crew.entry(self._crew.address, 0)

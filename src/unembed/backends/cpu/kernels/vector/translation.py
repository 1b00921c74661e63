"""Have Numba translate kernels to LLVM IR, and do no more.

Left to itself, Numba links each function with all that it calls and makes machine code for that, which takes as long
as translating and is never run.
"""

from collections.abc import Callable
from typing import Any

import numba
from llvmlite import binding as llvm
from llvmlite import ir
from numba.core.compiler import Compiler

# Nothing may raise or allocate, so that the machine code stands alone.
_OPTIONS = {"_nrt": False, "error_model": "numpy"}


class _Library:
    """A stand-in for Numba's CodeLibrary, which only keeps a function's IR and the libraries that it calls."""

    recorded_timings = None

    def __init__(self) -> None:
        self.codegen = self
        self.modules: list[Any] = []
        self.callees: list[Any] = []
        self._reload_init: set[object] = set()

    def create_ir_module(self, name: str) -> Any:
        return ir.Module(name)

    def add_ir_module(self, module: Any) -> None:
        self.modules.append(module)

    def add_linking_library(self, library: Any) -> None:
        self.callees.append(library)

    def get_pointer_to_function(self, name: str) -> int:
        return 0

    def set_env(self, name: str, env: object) -> None:
        """Do nothing, since only a call from Python needs an environment."""


class _Translator(Compiler):  # type: ignore[misc]
    def __init__(self, typing_context: Any, target_context: Any, library: None, *others: Any) -> None:
        super().__init__(typing_context, target_context, _Library(), *others)


def kernel(function: Callable[..., Any], **options: bool) -> Callable[..., Any]:
    """Make a function into one that kernels can call, and that Python can't."""
    options |= {"no_cpython_wrapper": True, "no_cfunc_wrapper": True}
    compiled: Callable[..., Any] = numba.njit(function, pipeline_class=_Translator, **options, **_OPTIONS)
    return compiled


def inlined_kernel(function: Callable[..., Any]) -> Callable[..., Any]:
    """Make a kernel that LLVM inlines however large it is, since a call would pass its tiles through memory."""
    return kernel(function, forceinline=True)


def translate(function: Callable[..., Any], signature: str, name: str) -> llvm.ModuleRef:
    """Return a module with a C function of this `name`, and with every kernel that it needs."""
    entry = numba.cfunc(signature, pipeline_class=_Translator, **_OPTIONS)(function)
    module = llvm.parse_assembly("")
    libraries = [entry._library]
    for library in libraries:
        if isinstance(library, _Library):
            libraries += [each for each in dict.fromkeys(library.callees) if each not in libraries]
            for part in library.modules:
                module.link_in(llvm.parse_assembly(str(part)))
        else:  # one of Numba's own functions, such as min
            module.link_in(llvm.parse_assembly(library.get_llvm_str()))
    module.get_function(entry.native_name).name = name
    return module

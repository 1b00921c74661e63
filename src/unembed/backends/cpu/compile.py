"""Compile the kernels to an object file. Run it in a process of its own, since the target is fixed at import."""

import gc
import json
import os
from dataclasses import asdict

from llvmlite import binding as llvm

from unembed.backends.cpu.layout import ENTRY_POINT
from unembed.backends.cpu.target import Target


def optimized_module(target: Target) -> llvm.ModuleRef:
    gc.disable()  # Numba keeps most of what it makes, so searching for garbage would only take time
    # Numba only translates to LLVM; optimising once at the end is quicker, and works for any target.
    os.environ.update(UNEMBED_KERNEL_TARGET=json.dumps(asdict(target)), NUMBA_OPT="0", NUMBA_DISABLE_JIT="0")
    from unembed.backends.cpu.kernels import executor
    from unembed.backends.cpu.kernels.vector.instructions import target_instructions
    from unembed.backends.cpu.kernels.vector.translation import translate

    machine = target.machine()
    module = translate(executor.unembed_run, "void(int64, int64)", ENTRY_POINT)
    extras = llvm.parse_assembly(target_instructions())
    for part in (module, extras):
        part.triple = target.triple
        part.data_layout = str(machine.target_data)
    module.link_in(extras)
    for value in (*module.functions, *module.global_variables):
        if value.name != ENTRY_POINT and not value.is_declaration:
            value.linkage = "internal"
    llvm.set_option("unembed", "--unroll-threshold=800")  # or a tile would work out its shifts for every four inputs
    llvm.set_option("unembed", "--disable-loop-idiom-all")  # or a loop could become a call of memset or memcpy
    builder = llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options(speed_level=3))
    builder.getModulePassManager().run(module, builder)
    cleanup = llvm.create_new_module_pass_manager()  # which finds that nothing can raise, and drops the calls of Python
    cleanup.add_ipsccp_pass()
    cleanup.add_simplify_cfg_pass()
    cleanup.add_global_dead_code_eliminate_pass()
    cleanup.run(module, builder)
    return module


def compile_kernels(target: Target) -> bytes:
    return bytes(target.machine().emit_object(optimized_module(target)))

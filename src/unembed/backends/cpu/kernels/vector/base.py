"""The target being compiled for, and small helpers for building LLVM IR."""

import json
import os
from typing import Any

from llvmlite import ir
from numba.core import cgutils

from unembed.backends.cpu.target import Target

TARGET = Target(**json.loads(os.environ["UNEMBED_KERNEL_TARGET"]))
LANES = TARGET.lanes
I1, I8, I16, I32, I64, F32 = (*(ir.IntType(bits) for bits in (1, 8, 16, 32, 64)), ir.FloatType())


def lanes_of(element: Any, count: int = LANES) -> Any:
    return ir.VectorType(element, count)


def call(builder: Any, name: str, result: Any, *args: Any) -> Any:
    signature = ir.FunctionType(result, [arg.type for arg in args])
    return builder.call(cgutils.get_or_insert_function(builder.module, signature, name), args)


def shuffle(builder: Any, first: Any, second: Any, order: Any) -> Any:
    return builder.shuffle_vector(first, second, lanes_of(I32, len(order))(list(order)))

"""The target being compiled for, and the few primitives that need a different instruction on each kind of CPU."""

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


def _x86_dot(builder: Any, sums: Any, w: Any, x: Any, small: bool) -> Any:
    """Codegen a dot product of bytes for x86, whose instructions take one unsigned operand and one signed."""
    count = sums.type.count
    as_shorts = lanes_of(I16, 2 * count)
    if TARGET.has("avx512vnni" if TARGET.isa == "avx512" else "avxvnni"):
        return call(builder, f"llvm.x86.avx512.vpdpbusd.{32 * count}", sums.type, sums, w, x)
    if not small:  # the instructions below overflow from 128 up, so take the top bit apart
        low, top = builder.and_(w, w.type(127)), builder.lshr(w, w.type(7))
        tops = builder.shl(_x86_dot(builder, sums.type(0), top, x, True), sums.type(7))
        return builder.add(_x86_dot(builder, sums, low, x, True), tops)
    names = ("avx2.pmadd.ub.sw", "avx2.pmadd.wd") if count == 8 else ("avx512.pmaddubs.w.512", "avx512.pmaddw.d.512")
    pairs = call(builder, f"llvm.x86.{names[0]}", as_shorts, w, x)
    return builder.add(sums, call(builder, f"llvm.x86.{names[1]}", sums.type, pairs, as_shorts(1)))


def _arm_dot(builder: Any, sums: Any, w: Any, x: Any, small: bool) -> Any:
    """Codegen a dot product of bytes for Arm, whose operands are both signed, so 8-bit weights have 128 taken off."""
    if not small:
        w = builder.xor(w, w.type(-128))
    if TARGET.has("dotprod"):
        return call(builder, "llvm.aarch64.neon.sdot.v4i32.v16i8", sums.type, sums, w, x)
    shorts = lanes_of(I16, 8)
    halves = [[shuffle(builder, v, v, range(i, i + 8)) for v in (w, x)] for i in (0, 8)]
    products = [call(builder, "llvm.aarch64.neon.smull.v8i16", shorts, *half) for half in halves]
    pairs = call(builder, "llvm.aarch64.neon.addp.v8i16", shorts, *products)  # x is never -128, so they fit
    return builder.add(sums, call(builder, "llvm.aarch64.neon.saddlp.v4i32.v8i16", sums.type, pairs))


def target_instructions() -> str:
    """Return an LLVM module that defines `pause` and the dot products for the target."""
    module = ir.Module()

    def define(name: str, result: Any, *inputs: Any) -> Any:
        function = ir.Function(module, ir.FunctionType(result, inputs), name)
        function.attributes.add("alwaysinline")
        return ir.IRBuilder(function.append_basic_block())

    builder = define("unembed_pause", ir.VoidType())
    hint = ("llvm.aarch64.hint", I32(1)) if TARGET.isa == "neon" else ("llvm.x86.sse2.pause",)
    call(builder, hint[0], ir.VoidType(), *hint[1:])
    builder.ret_void()
    width, dot = (4, _arm_dot) if TARGET.isa == "neon" else (LANES // 2, _x86_dot)  # the lanes in a register
    for name in ("unembed_dot_small", "unembed_dot_bytes"):
        builder = define(name, *[lanes_of(I32)] * 4)
        parts = []
        for start in range(0, LANES, width):
            sums, w, x = (shuffle(builder, arg, arg, range(start, start + width)) for arg in builder.function.args)
            w, x = (builder.bitcast(v, lanes_of(I8, 4 * width)) for v in (w, x))
            parts.append(dot(builder, sums, w, x, small=name.endswith("small")))
        while len(parts) > 1:
            parts = [
                shuffle(builder, a, b, range(2 * a.type.count)) for a, b in zip(parts[::2], parts[1::2], strict=True)
            ]
        builder.ret(parts[0])
    return str(module)

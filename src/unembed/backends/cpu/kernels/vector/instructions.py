"""The target being compiled for, and the few primitives that need a different instruction on each kind of CPU."""

import json
import os
from collections.abc import Callable
from functools import partial
from typing import Any

from llvmlite import ir
from numba.core import cgutils

from unembed.backends.cpu.layout import IQ4_VALUES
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


def _as(builder: Any, vector: Any, element: Any) -> Any:
    """View a register as lanes of another integer type."""
    return builder.bitcast(vector, lanes_of(element, vector.type.count * vector.type.element.width // element.width))


def _pinned(builder: Any, register: Any) -> Any:
    """Codegen an empty statement, which keeps LLVM from reordering a tile's additions and so spilling its registers."""
    kind = "w" if TARGET.isa == "neon" else "v"
    return builder.asm(ir.FunctionType(register.type, [register.type]), "", f"={kind},0", [register], side_effect=True)


def _pair_products(builder: Any, unsigned: Any, signed: Any) -> Any:
    name = "avx512.pmaddubs.w.512" if TARGET.isa == "avx512" else "avx2.pmadd.ub.sw"
    unsigned, signed = _as(builder, unsigned, I8), _as(builder, signed, I8)
    return call(builder, f"llvm.x86.{name}", lanes_of(I16, signed.type.count // 2), unsigned, signed)


def _dot_pairs(builder: Any, sums: Any, w: Any, x: Any) -> Any:
    return _pinned(builder, _as(builder, builder.add(_as(builder, sums, I16), _pair_products(builder, w, x)), I32))


def _add_pairs(builder: Any, sums: Any, pairs: Any) -> Any:
    name = "avx512.pmaddw.d.512" if TARGET.isa == "avx512" else "avx2.pmadd.wd"
    shorts = _as(builder, pairs, I16)
    return builder.add(sums, call(builder, f"llvm.x86.{name}", sums.type, shorts, shorts.type(1)))


def _dot_by_magnitudes(builder: Any, sums: Any, w: Any, x: Any) -> Any:
    """Codegen a dot product of bytes from pairs, which fit 16 bits once w has had 128 taken off and given x its sign.

    So no byte of x may be -128.
    """
    w, x = _as(builder, w, I8), _as(builder, x, I8)
    w = builder.xor(w, w.type(-128))
    magnitudes = call(builder, f"llvm.abs.v{w.type.count}i8", w.type, w, I1(0))
    if TARGET.isa == "avx2":
        x = call(builder, "llvm.x86.avx2.psign.b", x.type, x, w)
    else:
        x = builder.select(builder.icmp_signed("<", w, w.type(0)), builder.sub(x.type(0), x), x)
    return _pinned(builder, _add_pairs(builder, sums, _pair_products(builder, magnitudes, x)))


def _dot(builder: Any, sums: Any, w: Any, x: Any, small: bool) -> Any:
    """Codegen a dot product of bytes. On x86, the instruction takes one unsigned operand and one signed."""
    w, x = _as(builder, w, I8), _as(builder, x, I8)
    if TARGET.isa == "neon":
        return _arm_dot(builder, sums, w, x, small)
    return call(builder, f"llvm.x86.avx512.vpdpbusd.{32 * sums.type.count}", sums.type, sums, w, x)


def _iq4_values(builder: Any, codes: Any) -> Any:
    indexes = _as(builder, codes, I8)
    table = indexes.type([value + 128 for value in IQ4_VALUES] * (indexes.type.count // 16))
    name = {"avx512": "x86.avx512.pshuf.b.512", "avx2": "x86.avx2.pshuf.b", "neon": "aarch64.neon.tbl1.v16i8"}
    return _as(builder, call(builder, f"llvm.{name[TARGET.isa]}", indexes.type, table, indexes), I32)


def _arm_dot(builder: Any, sums: Any, w: Any, x: Any, small: bool) -> Any:
    """Codegen a dot product of bytes for Arm, whose operands are both signed, so 8-bit weights have 128 taken off."""
    if not small:
        w = builder.xor(w, w.type(-128))
    if TARGET.has("dotprod"):
        return call(builder, "llvm.aarch64.neon.sdot.v4i32.v16i8", sums.type, sums, w, x)
    shorts = lanes_of(I16, 8)
    halves = [[shuffle(builder, v, v, range(i, i + 8)) for v in (w, x)] for i in (0, 8)]
    products = [call(builder, "llvm.aarch64.neon.smull.v8i16", shorts, *half) for half in halves]
    pairs = [call(builder, "llvm.aarch64.neon.saddlp.v4i32.v8i16", sums.type, each) for each in products]
    return builder.add(sums, call(builder, "llvm.aarch64.neon.addp.v4i32", sums.type, *pairs))


# Each of these takes so many registers of words, and returns one.
_PER_REGISTER: dict[str, tuple[int, Callable[..., Any]]] = {
    "iq4_values": (1, _iq4_values),
    "pinned": (1, _pinned),
    **(
        {"dot_small": (3, partial(_dot, small=True)), "dot_bytes": (3, partial(_dot, small=False))}
        if TARGET.has_dot_product
        else {"dot_bytes": (3, _dot_by_magnitudes), "dot_pairs": (3, _dot_pairs), "add_pairs": (2, _add_pairs)}
    ),
}


def target_instructions() -> str:
    """Return an LLVM module that defines `pause` and the primitives above for the target."""
    module = ir.Module()

    def define(name: str, result: Any, *inputs: Any) -> Any:
        function = ir.Function(module, ir.FunctionType(result, inputs), name)
        function.attributes.add("alwaysinline")
        return ir.IRBuilder(function.append_basic_block())

    builder = define("unembed_pause", ir.VoidType())
    hint = ("llvm.aarch64.hint", I32(1)) if TARGET.isa == "neon" else ("llvm.x86.sse2.pause",)
    call(builder, hint[0], ir.VoidType(), *hint[1:])
    builder.ret_void()
    width = 4 if TARGET.isa == "neon" else LANES // 2  # the lanes in a register
    for name, (arity, emit) in _PER_REGISTER.items():
        builder = define(f"unembed_{name}", *[lanes_of(I32)] * (1 + arity))
        parts = [
            emit(builder, *(shuffle(builder, arg, arg, range(start, start + width)) for arg in builder.function.args))
            for start in range(0, LANES, width)
        ]
        while len(parts) > 1:
            parts = [
                shuffle(builder, a, b, range(2 * a.type.count)) for a, b in zip(parts[::2], parts[1::2], strict=True)
            ]
        builder.ret(parts[0])
    return str(module)

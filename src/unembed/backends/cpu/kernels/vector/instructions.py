"""The few words that need a different instruction on each kind of CPU."""

from typing import Any

from llvmlite import binding, ir

from unembed.backends.cpu.kernels.vector.base import I8, I16, I32, LANES, TARGET, call, lanes_of, shuffle


def _register_dot(builder: Any, sums: Any, w: Any, x: Any, small: bool) -> Any:
    """The dot product for one hardware register."""
    count = sums.type.count
    as_bytes, as_shorts = lanes_of(I8, 4 * count), lanes_of(I16, 2 * count)
    w, x = builder.bitcast(w, as_bytes), builder.bitcast(x, as_bytes)
    if TARGET.has("avx512vnni" if TARGET.isa == "avx512" else "avxvnni"):
        operands = (w, x) if binding.llvm_version_info >= (22,) else (builder.bitcast(v, sums.type) for v in (w, x))
        return call(builder, f"llvm.x86.avx512.vpdpbusd.{32 * count}", sums.type, sums, *operands)
    if not small:  # the instructions below overflow from 128 up, so take the top bit apart
        low, top = builder.and_(w, as_bytes(127)), builder.lshr(w, as_bytes(7))
        tops = builder.shl(_register_dot(builder, sums.type(0), top, x, True), sums.type(7))
        return builder.add(_register_dot(builder, sums, low, x, True), tops)
    if TARGET.has("dotprod"):
        return call(builder, "llvm.aarch64.neon.sdot.v4i32.v16i8", sums.type, sums, w, x)
    if TARGET.isa != "neon":
        names = (
            ("avx2.pmadd.ub.sw", "avx2.pmadd.wd") if count == 8 else ("avx512.pmaddubs.w.512", "avx512.pmaddw.d.512")
        )
        pairs = call(builder, f"llvm.x86.{names[0]}", as_shorts, w, x)
        return builder.add(sums, call(builder, f"llvm.x86.{names[1]}", sums.type, pairs, as_shorts(1)))
    wide = lanes_of(I32, 4 * count)
    products = builder.mul(builder.zext(w, wide), builder.sext(x, wide))
    for i in range(4):
        sums = builder.add(sums, shuffle(builder, products, products, range(i, 4 * count, 4)))
    return sums


def target_instructions() -> str:
    """An LLVM module that defines `pause` and the dot products for the target."""
    module = ir.Module()

    def define(name: str, result: Any, *inputs: Any) -> Any:
        function = ir.Function(module, ir.FunctionType(result, inputs), name)
        function.attributes.add("alwaysinline")
        return ir.IRBuilder(function.append_basic_block())

    builder = define("unembed_pause", ir.VoidType())
    hint = ("llvm.aarch64.hint", I32(1)) if TARGET.isa == "neon" else ("llvm.x86.sse2.pause",)
    call(builder, hint[0], ir.VoidType(), *hint[1:])
    builder.ret_void()
    width = 4 if TARGET.isa == "neon" else LANES // 2
    for name in ("unembed_dot_small", "unembed_dot_bytes"):
        builder = define(name, *[lanes_of(I32)] * 4)
        parts = []
        for start in range(0, LANES, width):
            sums, w, x = (shuffle(builder, arg, arg, range(start, start + width)) for arg in builder.function.args)
            parts.append(_register_dot(builder, sums, w, x, small=name.endswith("small")))
        while len(parts) > 1:
            parts = [
                shuffle(builder, a, b, range(2 * a.type.count)) for a, b in zip(parts[::2], parts[1::2], strict=True)
            ]
        builder.ret(parts[0])
    return str(module)

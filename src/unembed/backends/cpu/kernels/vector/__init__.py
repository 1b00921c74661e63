"""The SIMD primitives that the kernels are written in. Only this package builds LLVM IR.

A tile is some rows of LANES float32 or int32 values, held in registers. A vector is a tile of one row.
Arithmetic works lane by lane, and broadcasts scalars and vectors to the height of the other operands.
Pointers are typed, and `pointer + n` moves by n items.
"""

import operator
from collections.abc import Callable
from typing import Any

from llvmlite import binding, ir
from numba import types
from numba.core.cgutils import pack_array
from numba.extending import intrinsic, lower_builtin, models, register_model, type_callable
from numba.np.numpy_support import from_dtype

from unembed.backends.cpu import layout
from unembed.backends.cpu.kernels.vector.instructions import F32, I1, I8, I32, I64, call, lanes_of, shuffle
from unembed.backends.cpu.kernels.vector.instructions import LANES as LANES
from unembed.backends.cpu.kernels.vector.instructions import TARGET as TARGET
from unembed.backends.cpu.kernels.vector.translation import inlined_kernel as inlined_kernel
from unembed.backends.cpu.kernels.vector.translation import kernel as kernel

_ELEMENTS = {types.float32: F32, types.int32: I32, types.boolean: I1}

# These only document what kernels pass around, since Numba infers the real types.
type Tile = Any
type Pointer = Any
type Struct = Any
type Codegen = Callable[..., Any]


class TileType(types.Type):  # type: ignore[misc]
    def __init__(self, element: Any, height: int = 1) -> None:
        self.element = element
        self.height = height
        super().__init__(f"tile({element}, {height})")

    @property
    def llvm(self) -> Any:
        return ir.ArrayType(lanes_of(_ELEMENTS[self.element]), self.height)


register_model(TileType)(lambda manager, kind: models.PrimitiveModel(manager, kind, kind.llvm))


def _splat(builder: Any, scalar: Any) -> Any:
    single = builder.insert_element(lanes_of(scalar.type)(None), scalar, I32(0))
    return shuffle(builder, single, single, [0] * LANES)


def _generate(
    define: Callable[..., tuple[Any, Codegen]], context: Any, builder: Any, signature: Any, values: Any
) -> Any:
    builder.numba_context = context
    value = define(*signature.args)[1](builder, *values)
    return context.get_dummy_value() if signature.return_type == types.void else value


def _primitive(define: Callable[..., tuple[Any, Codegen]]) -> Any:
    """Make a Numba intrinsic from a function that maps argument types to the result's type and its IR builder."""

    def typer(context: Any, *kinds: Any) -> Any:
        return define(*kinds)[0](*kinds), lambda *arguments: _generate(define, *arguments)

    by_arity = (
        lambda context: typer(context),
        lambda context, a: typer(context, a),
        lambda context, a, b: typer(context, a, b),
        lambda context, a, b, c: typer(context, a, b, c),
    )
    return intrinsic(prefer_literal=True)(by_arity[define.__code__.co_argcount])


def _lanewise(emit: Codegen, *kinds: Any, result: Any = None) -> tuple[Any, Codegen]:
    tiles = [kind for kind in kinds if isinstance(kind, TileType)]
    element = tiles[-1].element
    height = max(tile.height for tile in tiles)

    def row(builder: Any, value: Any, kind: Any, index: int) -> Any:
        if isinstance(kind, TileType):
            return builder.extract_value(value, index % kind.height)
        return _splat(builder, builder.numba_context.cast(builder, value, kind, element))

    def each_row(builder: Any, *values: Any) -> Any:
        pairs = list(zip(values, kinds, strict=True))
        return pack_array(builder, [emit(builder, *(row(builder, *pair, i) for pair in pairs)) for i in range(height)])

    return TileType(result or element, height), each_row


def _binary(symbol: Any, define: Callable[..., tuple[Any, Codegen]], *operands: tuple[type, type]) -> None:
    """Make a primitive the meaning of an operator for some pairs of types."""

    def typer(a: Any, b: Any) -> Any:
        return (
            define(a, b)[0] if any(isinstance(a, left) and isinstance(b, right) for left, right in operands) else None
        )

    type_callable(symbol)(lambda context: typer)
    for pair in operands:
        lower_builtin(symbol, *pair)(lambda *arguments: _generate(define, *arguments))


def _operator(symbol: Any, emit: Codegen, result: Any = None) -> None:
    operands = (TileType, TileType), (TileType, types.Number), (types.Number, TileType)
    _binary(symbol, lambda a, b: _lanewise(emit, a, b, result=result), *operands)


_FLOAT_OPERATORS = {"add": "fadd", "sub": "fsub", "mul": "fmul", "truediv": "fdiv"}
_BIT_OPERATORS = {"and_": "and_", "or_": "or_", "xor": "xor", "lshift": "shl", "rshift": "lshr"}
for _symbol, _name in (_FLOAT_OPERATORS | _BIT_OPERATORS).items():
    _operator(getattr(operator, _symbol), getattr(ir.IRBuilder, _name))
_operator(operator.lt, lambda builder, a, b: builder.fcmp_ordered("<", a, b), types.boolean)


def _math(name: str) -> Codegen:
    return lambda builder, *args: call(builder, f"llvm.{name}.v{LANES}f32", args[0].type, *args)


def _larger(builder: Any, a: Any, b: Any) -> Any:
    return builder.select(builder.fcmp_ordered(">", a, b), a, b)


def _convert(method: str, element: Any) -> Any:
    wide = lanes_of(_ELEMENTS[element])
    return _primitive(lambda a: _lanewise(lambda builder, x: getattr(builder, method)(x, wide), a, result=element))


def _reduction(combine: Codegen) -> Any:
    def emit(builder: Any, tile: Any) -> Any:
        vector = builder.extract_value(tile, 0)
        while half := vector.type.count // 2:
            vector = combine(builder, *(shuffle(builder, vector, vector, range(i, i + half)) for i in (0, half)))
        return builder.extract_element(vector, I32(0))

    return _primitive(lambda vector: (types.float32, emit))


fma = _primitive(lambda a, b, c: _lanewise(_math("fma"), a, b, c))
add_words = _primitive(lambda a, b: _lanewise(ir.IRBuilder.add, a, b))
absolute = _primitive(lambda a: _lanewise(_math("fabs"), a))
sqrt = _primitive(lambda a: _lanewise(_math("sqrt"), a))
round_even = _primitive(lambda a: _lanewise(_math("roundeven"), a))
maximum = _primitive(lambda a, b: _lanewise(_larger, a, b))  # b where either is NaN
where = _primitive(lambda mask, a, b: _lanewise(ir.IRBuilder.select, mask, a, b))
to_float, to_int = _convert("sitofp", types.float32), _convert("fptosi", types.int32)
bits_as_float = _convert("bitcast", types.float32)
lane_sum, lane_max = _reduction(ir.IRBuilder.fadd), _reduction(_larger)


def _constant(values: Any) -> Any:
    return _primitive(
        lambda: (TileType(types.float32), lambda builder: pack_array(builder, [lanes_of(F32)(list(values))]))
    )


zeros = _constant([0.0] * LANES)
lane_numbers = _constant([float(i) for i in range(LANES)])


@_primitive
def lane(vector: Any, index: Any) -> tuple[Any, Codegen]:
    return types.float32, lambda builder, tile, i: builder.extract_element(builder.extract_value(tile, 0), i)


@_primitive
def every_row(tile: Any, first: Any, step: Any) -> tuple[Any, Codegen]:
    """Return `tile[first::step]`."""
    rows = range(first.literal_value, tile.height, step.literal_value)
    return TileType(tile.element, len(rows)), lambda b, t, *_: pack_array(b, [b.extract_value(t, i) for i in rows])


# Memory access follows. Two 16-bit integer types stand for the two 16-bit float formats.
_BFLOAT16, _FLOAT16 = types.uint16, types.int16


def _pointer(item: Any) -> Any:
    kind = types.CPointer(item)

    def emit(builder: Any, source: Any) -> Any:
        cast = builder.inttoptr if isinstance(source.type, ir.IntType) else builder.bitcast
        return cast(source, builder.numba_context.get_value_type(kind))

    return _primitive(lambda source: (kind, emit))


def _record(dtype: Any) -> Any:
    kind = from_dtype(dtype)

    def emit(builder: Any, address: Any, index: Any) -> Any:
        moved = builder.add(address, builder.mul(index, I64(dtype.itemsize)))
        return builder.inttoptr(moved, builder.numba_context.get_value_type(kind))

    return _primitive(lambda address, index: (kind, emit))


floats, words, longs, int8s = map(_pointer, (types.float32, types.int32, types.int64, types.int8))
bfloats, halves = _pointer(_BFLOAT16), _pointer(_FLOAT16)
op_at, token_at, hook_at, call_at = map(_record, (layout.OP, layout.TOKEN, layout.HOOK, layout.CALL))
row_state_at, panel_at = _record(layout.ROW_STATE), _record(layout.PANEL)
_binary(
    operator.add,
    lambda pointer, _: (pointer, lambda builder, p, n: builder.gep(p, [n])),
    (types.CPointer, types.Integer),
)
address_of = _primitive(lambda pointer: (types.int64, lambda builder, p: builder.ptrtoint(p, I64)))


def _read(builder: Any, pointer: Any, kind: Any) -> Any:
    return builder.load(builder.bitcast(pointer, kind.as_pointer()), align=1)


def _write(builder: Any, pointer: Any, vector: Any) -> None:
    builder.store(vector, builder.bitcast(pointer, vector.type.as_pointer()), align=1)


def _row_starts(builder: Any, pointer: Any, stride: Any, height: int) -> list[Any]:
    return [builder.gep(pointer, [builder.mul(stride, I64(i))]) for i in range(height)]


@_primitive
def load(pointer: Any) -> tuple[Any, Codegen]:
    """Load a vector, and widen it to float32 if it is stored in 8 or 16 bits."""

    def emit(builder: Any, p: Any) -> Any:
        if pointer.dtype == types.int8:
            return builder.sitofp(_read(builder, p, lanes_of(I8)), lanes_of(F32))
        if pointer.dtype == _FLOAT16:
            return builder.fpext(_read(builder, p, lanes_of(ir.HalfType())), lanes_of(F32))
        if pointer.dtype == _BFLOAT16:  # lanes i and i + LANES / 2 share a word, so a shift and a mask widen them
            pairs = _read(builder, p, lanes_of(I32, LANES // 2))
            low, high = builder.shl(pairs, pairs.type(16)), builder.and_(pairs, pairs.type(-65536))
            return builder.bitcast(shuffle(builder, low, high, range(LANES)), lanes_of(F32))
        return _read(builder, p, lanes_of(_ELEMENTS[pointer.dtype]))

    element = types.int32 if pointer.dtype == types.int32 else types.float32
    return TileType(element), lambda builder, p: pack_array(builder, [emit(builder, p)])


@_primitive
def store(pointer: Any, vector: Any) -> tuple[Any, Codegen]:
    """Store a vector. Through a pointer to bytes, only each lane's low byte is stored."""

    def emit(builder: Any, p: Any, tile: Any) -> None:
        values = builder.extract_value(tile, 0)
        _write(builder, p, builder.trunc(values, lanes_of(I8)) if pointer.dtype == types.int8 else values)

    return types.void, emit


@_primitive
def load_rows(pointer: Any, stride: Any, height: Any) -> tuple[Any, Codegen]:
    def emit(builder: Any, p: Any, step: Any, _: Any) -> Any:
        starts = _row_starts(builder, p, step, height.literal_value)
        return pack_array(builder, [_read(builder, start, lanes_of(F32)) for start in starts])

    return TileType(types.float32, height.literal_value), emit


@_primitive
def store_rows(pointer: Any, stride: Any, tile: Any) -> tuple[Any, Codegen]:
    def emit(builder: Any, p: Any, step: Any, rows: Any) -> None:
        for i, start in enumerate(_row_starts(builder, p, step, tile.height)):
            _write(builder, start, builder.extract_value(rows, i))

    return types.void, emit


@_primitive
def broadcast(pointer: Any, stride: Any, height: Any) -> tuple[Any, Codegen]:
    """Make a tile whose row i has `pointer[i * stride]` in every lane."""

    def emit(builder: Any, p: Any, step: Any, _: Any) -> Any:
        starts = _row_starts(builder, p, step, height.literal_value)
        return pack_array(builder, [_splat(builder, builder.load(start)) for start in starts])

    return TileType(pointer.dtype, height.literal_value), emit


def _prefetch_line(builder: Any, pointer: Any, offset: int, locality: int) -> None:
    line = builder.gep(builder.bitcast(pointer, I8.as_pointer()), [I64(offset)])
    call(builder, "llvm.prefetch.p0", ir.VoidType(), line, I32(0), I32(locality), I32(1))


@_primitive
def prefetch(pointer: Any) -> tuple[Any, Codegen]:
    """Prefetch a vector with a non-temporal hint, so that it evicts little. A bad address does no harm."""

    def emit(builder: Any, p: Any) -> None:
        for offset in range(0, LANES * pointer.dtype.bitwidth // 8, 64):
            _prefetch_line(builder, p, offset, locality=0)

    return types.void, emit


# This prefetches one cache line of what will be read again, such as activations.
prefetch_reused = _primitive(lambda pointer: (types.void, lambda builder, p: _prefetch_line(builder, p, 0, locality=3)))


# This returns an integer unchanged, but hides its value from LLVM.
opaque = _primitive(
    lambda n: (
        types.int64,
        lambda builder, n: builder.asm(ir.FunctionType(I64, [I64]), "", "=r,0", [n], side_effect=False),
    )
)

# These serve the thread pool.
atomic_read = _primitive(lambda p: (types.int64, lambda builder, p: builder.load_atomic(p, "acquire", 8)))
atomic_write = _primitive(lambda p, value: (types.void, lambda builder, p, v: builder.store_atomic(v, p, "release", 8)))
atomic_add = _primitive(
    lambda p, value: (types.int64, lambda builder, p, v: builder.atomic_rmw("add", p, v, "acq_rel"))
)
_PROCEDURE = ir.FunctionType(I32, []).as_pointer()
call_address = _primitive(
    lambda address: (types.void, lambda builder, a: builder.call(builder.inttoptr(a, _PROCEDURE), []))
)

# Instructions particular to a CPU stay calls while Numba has the code, so that it can run anywhere.
pause = _primitive(lambda: (types.void, lambda builder: call(builder, "unembed_pause", ir.VoidType())))


def _external(name: str) -> Codegen:
    binding.add_symbol(f"unembed_{name}", 1)
    return lambda builder, *args: call(builder, f"unembed_{name}", args[0].type, *args)


def _dot(name: str) -> Any:
    return _primitive(lambda s, w, x: _lanewise(_external(name), s, w, x))


binding.add_symbol("unembed_pause", 1)
# Both add to `sums` the dot product of w's four unsigned bytes and x's four signed ones. dot_small needs w under 128.
dot_small, dot_bytes = _dot("dot_small"), _dot("dot_bytes")
BYTE_BIAS = 0 if TARGET.isa != "neon" and TARGET.has_dot_product else 128  # what dot_bytes takes off each byte of w
# A CPU with no dot product has these in place of dot_small. dot_pairs keeps two 16-bit sums in a lane, of two products
# each, and add_pairs adds both to a 32-bit sum.
dot_pairs = _dot("dot_pairs")
add_pairs = _primitive(lambda sums, pairs: _lanewise(_external("add_pairs"), sums, pairs))
iq4_values = _primitive(lambda codes: _lanewise(_external("iq4_values"), codes))  # of each byte, plus 128
_pin = _external("pinned")
# This returns a tile of floats unchanged, which must have been computed by this point.
pinned = _primitive(lambda a: _lanewise(lambda b, x: b.bitcast(_pin(b, b.bitcast(x, lanes_of(I32))), x.type), a))

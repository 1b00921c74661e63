"""Take ggml's quantised blocks apart into integer codes and their scales, without rounding anything."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from unembed.arrays import Array


class BlockType(NamedTuple):
    """A weight is (code - offset) × scale + minimum. The fields are those of layout.PANEL."""

    bits: int
    offset: int
    block: int  # the weights that share a float16 scale, and any float16 minimum
    groups: int  # if over 1, each of a block's groups multiplies those by 8-bit factors of its own
    has_minimum: bool = False
    is_iq4: bool = False  # if so, a code first goes through layout.IQ4_VALUES, and has 128 added

    @property
    def size(self) -> int:
        """The bytes that one block takes in a panel, for each output."""
        return self.block * self.bits // 8 + (1 + self.has_minimum) * (2 + (self.groups > 1) * self.groups)


class Blocks(NamedTuple):
    """Each array is uint8, with a row for each block. The scale and the minimum are the two bytes of a float16."""

    codes: Array
    scale: Array
    minimum: Array | None = None
    scale_factors: Array | None = None  # these are signed
    minimum_factors: Array | None = None


def _fields(data: Array, bits: int, run: int) -> Array:
    """Unpack fields of some `bits`. Each `run` of bytes holds that many values in its lowest field, then the next."""
    data = np.ascontiguousarray(data)
    # NumPy is slow at short loops, so a run is moved as one item.
    fields = [(data >> shift & (1 << bits) - 1).view(f"V{run}") for shift in range(0, 8, bits)]
    return np.stack(fields, axis=-1).view(np.uint8).reshape(len(data), -1)


def _negated(half: Array) -> Array:
    return (half.view(np.uint16) ^ 0x8000).view(np.uint8)


def _six_bit_factors(packed: Array) -> tuple[Array, Array]:
    """Unpack the eight scale factors and eight minimum factors of Q4_K and Q5_K from their twelve bytes."""
    scales, minimums, rest = packed.view(np.uint32).T

    def joined(first: Array, last_low_bits: Array) -> Array:
        last = last_low_bits & 0x0F0F0F0F | first >> 2 & 0x30303030
        return np.stack([first & 0x3F3F3F3F, last], axis=-1).view(np.uint8)

    return joined(scales, rest), joined(minimums, rest >> 4)


def _q4(b: Array) -> Array:
    return _fields(b[:, -16:], 4, 16)


def _q5(b: Array) -> Array:
    codes: Array = _q4(b) | _fields(b[:, -20:-16], 1, 1) << 4
    return codes


def _q2_k(b: Array) -> Blocks:
    return Blocks(_fields(b[:, 16:80], 2, 32), b[:, 80:82], _negated(b[:, 82:]), b[:, :16] & 15, b[:, :16] >> 4)


def _q3_k(b: Array) -> Blocks:
    factors = _fields(b[:, 96:104], 4, 8) | _fields(b[:, 104:108], 2, 4) << 4
    return Blocks(_fields(b[:, 32:96], 2, 32) | _fields(b[:, :32], 1, 32) << 2, b[:, 108:], None, factors - 32)


def _q4_k(b: Array) -> Blocks:
    return Blocks(_fields(b[:, -128:], 4, 32), b[:, :2], _negated(b[:, 2:4]), *_six_bit_factors(b[:, 4:16]))


def _q5_k(b: Array) -> Blocks:
    low = _q4_k(b)
    return low._replace(codes=low.codes | _fields(b[:, 16:48], 1, 32) << 4)


def _q6_k(b: Array) -> Blocks:
    return Blocks(_fields(b[:, :128], 4, 64) | _fields(b[:, 128:192], 2, 32) << 4, b[:, 208:], None, b[:, 192:208])


def _iq4_xs(b: Array) -> Blocks:
    factors = _fields(b[:, 4:8], 4, 1) | _fields(b[:, 2:4], 2, 1) << 4
    return Blocks(_fields(b[:, 8:], 4, 16), b[:, :2], None, factors - 32)


# Each function takes a row of bytes for each block.
TYPES: dict[str, tuple[BlockType, Callable[[Array], Blocks]]] = {
    "Q4_0": (BlockType(4, 8, 32, 1), lambda b: Blocks(_q4(b), b[:, :2])),
    "Q4_1": (BlockType(4, 0, 32, 1, has_minimum=True), lambda b: Blocks(_q4(b), b[:, :2], b[:, 2:4])),
    "Q5_0": (BlockType(5, 16, 32, 1), lambda b: Blocks(_q5(b), b[:, :2])),
    "Q5_1": (BlockType(5, 0, 32, 1, has_minimum=True), lambda b: Blocks(_q5(b), b[:, :2], b[:, 2:4])),
    "Q8_0": (BlockType(8, 128, 32, 1), lambda b: Blocks(b[:, 2:] ^ 128, b[:, :2])),
    "Q2_K": (BlockType(2, 0, 256, 16, has_minimum=True), _q2_k),
    "Q3_K": (BlockType(3, 4, 256, 16), _q3_k),
    "Q4_K": (BlockType(4, 0, 256, 8, has_minimum=True), _q4_k),
    "Q5_K": (BlockType(5, 0, 256, 8, has_minimum=True), _q5_k),
    "Q6_K": (BlockType(6, 32, 256, 16), _q6_k),
    "IQ4_NL": (BlockType(4, 128, 32, 1, is_iq4=True), lambda b: Blocks(_q4(b), b[:, :2])),
    "IQ4_XS": (BlockType(4, 128, 256, 8, is_iq4=True), _iq4_xs),
}

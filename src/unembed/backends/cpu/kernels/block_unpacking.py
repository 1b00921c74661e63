"""Unpack a GGUF file's quantised weights, which are stored packed and keep their exact values.

A thread unpacks a chunk of a panel into its scratch space: floats for the scale and the shift of each run of inputs
that share them, and a byte for each code, unless the caller can read the codes where they lie.
"""

import numpy as np

from unembed.backends.cpu.kernels.matmul import QUADS, Kernel, code_reader
from unembed.backends.cpu.kernels.rowwise import row_of
from unembed.backends.cpu.kernels.vector import (
    LANES,
    Pointer,
    Struct,
    address_of,
    fma,
    halves,
    int8s,
    iq4_values,
    kernel,
    lane,
    load,
    longs,
    panel_at,
    store,
    to_float,
    token_at,
    words,
    zeros,
)
from unembed.backends.cpu.layout import CHUNK, GROUP_SIZE

HALF_GROUP = GROUP_SIZE // 2  # the fewest inputs that share a scale
_SUPER_BLOCK = 256  # the inputs in a block that has several groups
# These are offsets in the scratch space, in 32-bit words.
SCALES = LANES * CHUNK // 4
SHIFTS = SCALES + LANES * CHUNK // HALF_GROUP
_CODE_ADDRESSES = SHIFTS + LANES * CHUNK // HALF_GROUP  # of each group
SUMS = _CODE_ADDRESSES + 2 * CHUNK // GROUP_SIZE  # of each row


def _unpacker(bits: int, is_iq4: bool = False) -> Kernel:
    read = code_reader(bits)

    @kernel
    def unpack(w: Pointer, codes: Pointer) -> None:
        for quad in range(QUADS):
            store(codes + quad * LANES, iq4_values(read(w, quad)) if is_iq4 else read(w, quad))

    return unpack


_unpack2, _unpack3, _unpack4, _unpack5, _unpack6 = map(_unpacker, range(2, 7))
_unpack_iq4 = _unpacker(4, is_iq4=True)


@kernel
def _unpack_codes(panel: Struct, w: Pointer, codes: Pointer) -> None:
    if panel.is_iq4:
        _unpack_iq4(w, codes)
    elif panel.bits == 6:
        _unpack6(w, codes)
    elif panel.bits == 5:
        _unpack5(w, codes)
    elif panel.bits == 4:
        _unpack4(w, codes)
    elif panel.bits == 3:
        _unpack3(w, codes)
    else:
        _unpack2(w, codes)


@kernel
def even_bytes(panel: Struct, inputs: int) -> int:
    """Return the size of the even blocks among those of some `inputs`. A panel's odd blocks follow its even ones."""
    return int((inputs // panel.block + 1) // 2 * panel.block_bytes)


def _scale_unpacker(groups: int, has_minimum: bool) -> Kernel:
    """Make a kernel that unpacks the scales and shifts of a block, and returns the address of its codes."""
    fields = 1 + has_minimum

    @kernel
    def unpack(w: int, offset: int, scales: Pointer) -> int:
        block_scale = load(halves(w))
        block_minimum = load(halves(w) + LANES) if has_minimum else zeros()
        w += 2 * LANES * fields
        for group in range(groups):
            scale, minimum = block_scale, block_minimum
            if groups > 1:
                scale = scale * load(int8s(w))
                if has_minimum:
                    minimum = minimum * load(int8s(w) + LANES)
                w += LANES * fields
            # No type has both a minimum and an offset.
            store(scales + (SCALES + group * LANES), scale)
            store(scales + (SHIFTS + group * LANES), minimum if has_minimum else scale * -offset)
        return w

    return unpack


def _chunk_unpacker(groups: int, has_minimum: bool) -> Kernel:
    unpack_scales, block = _scale_unpacker(groups, has_minimum), GROUP_SIZE if groups == 1 else _SUPER_BLOCK

    @kernel
    def unpack(panel: Struct, w: int, gap: int, inputs: int, offset: int, scratch: Pointer) -> None:
        addresses, group_bytes, following = longs(scratch + _CODE_ADDRESSES), 4 * LANES * panel.bits, w + gap
        for index in range(inputs // block):
            w = unpack_scales(w, offset, scratch + index * groups * LANES)
            for group in range(block // GROUP_SIZE):
                addresses[index * (block // GROUP_SIZE) + group] = w
                w += group_bytes
            w, following = following, w

    return unpack


_plain1, _plain8, _plain16 = (_chunk_unpacker(groups, has_minimum=False) for groups in (1, 8, 16))
_shifted1, _shifted8, _shifted16 = (_chunk_unpacker(groups, has_minimum=True) for groups in (1, 8, 16))


@kernel
def unpack_chunk(panel: Struct, w: int, gap: int, inputs: int, offset: int, scratch: Pointer, codes_stay: bool) -> None:
    """Unpack the weights at `w`, whose odd blocks are a `gap` further on, so that each is code × scale + shift."""
    operands = panel, w, gap, inputs, offset, scratch
    if panel.groups == 1:
        _shifted1(*operands) if panel.has_minimum else _plain1(*operands)
    elif panel.groups == 8:
        _shifted8(*operands) if panel.has_minimum else _plain8(*operands)
    else:
        _shifted16(*operands) if panel.has_minimum else _plain16(*operands)
    for group in range(0 if codes_stay else inputs // GROUP_SIZE):
        codes = words(scratch) + group * QUADS * LANES
        _unpack_codes(panel, codes_of(scratch, group), codes)
        longs(scratch + _CODE_ADDRESSES)[group] = address_of(codes)


@kernel
def codes_of(scratch: Pointer, group: int) -> Pointer:
    return words(longs(scratch + _CODE_ADDRESSES)[group])


@kernel
def embed_blocks(op: Struct, call: Struct, row: int, scratch: Pointer) -> None:
    """Look a row up, as `rowwise.embed` does."""
    token = token_at(call.tokens, row)
    index = token.position if op.by_position else token.id
    panel, out = panel_at(op.weight, index // LANES), row_of(op.out, row)
    w, gap = op.weight + panel.start, even_bytes(panel, op.inputs)
    for first in range(0, op.inputs, CHUNK):
        inputs = min(CHUNK, op.inputs - first)
        unpack_chunk(panel, w + even_bytes(panel, first), gap, inputs, np.int64(panel.offset), scratch, panel.bits == 8)
        for k in range(inputs):
            codes = (load(codes_of(scratch, k // GROUP_SIZE) + k // 4 % QUADS * LANES) >> (k % 4 * 8)) & 255
            scales = scratch + k * panel.groups // panel.block * LANES
            weights = fma(to_float(codes), load(scales + SCALES), load(scales + SHIFTS))
            out[first + k] = lane(weights, index % LANES) * op.factor

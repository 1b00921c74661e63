"""Unpack a GGUF file's quantised weights, which are stored packed and keep their exact values.

A thread unpacks a chunk of a panel into its scratch space: floats for the scale and the shift of each run of inputs
that share them, and a byte for each code that isn't a plain byte or nibble already.
"""

import numpy as np

from unembed.backends.cpu.kernels.matmul import QUADS, Kernel, code_reader
from unembed.backends.cpu.kernels.rowwise import row_of
from unembed.backends.cpu.kernels.vector import (
    LANES,
    Pointer,
    Struct,
    Tile,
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
    prefetch,
    store,
    to_float,
    token_at,
    words,
    zeros,
)
from unembed.backends.cpu.layout import GROUP_SIZE, UNPACKED_BYTES

CHUNK = UNPACKED_BYTES // LANES  # inputs, which make a whole number of blocks
HALF_GROUP = GROUP_SIZE // 2  # the fewest inputs that share a scale
# These are offsets in the scratch space, in 32-bit words.
SCALES = UNPACKED_BYTES // 4
SHIFTS = SCALES + LANES * CHUNK // HALF_GROUP
_CODE_ADDRESSES = SHIFTS + LANES * CHUNK // HALF_GROUP  # of each group
MORE_SCRATCH = _CODE_ADDRESSES + 2 * CHUNK // GROUP_SIZE


def _unpacker(bits: int, is_iq4: bool = False) -> Kernel:
    read = code_reader(bits)

    @kernel
    def unpack(w: Pointer, codes: Pointer) -> None:
        for quad in range(QUADS):
            store(codes + quad * LANES, iq4_values(read(w, quad)) if is_iq4 else read(w, quad))

    return unpack


_unpack2, _unpack3, _unpack5, _unpack6 = map(_unpacker, (2, 3, 5, 6))
_unpack_iq4 = _unpacker(4, is_iq4=True)
_read4, _read8 = code_reader(4), code_reader(8)


@kernel
def code_bits(panel: Struct) -> int:
    """Return the bits in a code as `codes_of` gives it. Nibbles are as quick to read where they lie as bytes are."""
    return 4 if panel.bits == 4 and not panel.is_iq4 else 8


@kernel
def _unpack_codes(panel: Struct, w: Pointer, codes: Pointer) -> None:
    if panel.is_iq4:
        _unpack_iq4(w, codes)
    elif panel.bits == 6:
        _unpack6(w, codes)
    elif panel.bits == 5:
        _unpack5(w, codes)
    elif panel.bits == 3:
        _unpack3(w, codes)
    else:
        _unpack2(w, codes)


@kernel
def unpack_chunk(panel: Struct, w: int, inputs: int, offset: int, scratch: Pointer) -> int:
    """Unpack the weights at the address `w` so that each is code × scale + shift, and return the next address."""
    codes_stay = code_bits(panel) == panel.bits
    bits, block, groups, has_minimum = panel.bits, panel.block, panel.groups, panel.has_minimum
    codes, scales, addresses = scratch, scratch + SCALES, longs(scratch + _CODE_ADDRESSES)
    while inputs:
        block_scale = load(halves(w))
        block_minimum = load(halves(w) + LANES) if has_minimum else zeros()
        w += 2 * LANES * (1 + has_minimum)
        for _ in range(groups):
            scale, minimum = block_scale, block_minimum
            if groups > 1:
                scale = scale * load(int8s(w))
                if has_minimum:
                    minimum = minimum * load(int8s(w) + LANES)
                w += LANES * (1 + has_minimum)
            store(scales, scale)
            store(scales + (SHIFTS - SCALES), fma(scale, -offset, minimum))
            scales = scales + LANES
        for _ in range(block // GROUP_SIZE):
            if codes_stay:
                addresses[0] = w
            else:
                _unpack_codes(panel, words(w), words(codes))
                addresses[0] = address_of(codes)
            w += 4 * LANES * bits
            codes = codes + QUADS * LANES
            addresses = addresses + 1
        inputs -= block
    return w


@kernel
def codes_of(scratch: Pointer, group: int) -> Pointer:
    return words(longs(scratch + _CODE_ADDRESSES)[group])


@kernel
def prefetch_bytes(start: Pointer, count: int) -> None:
    done = 0
    while done < count:
        prefetch(words(start + done))
        done += 4 * LANES


@kernel
def _read_quad(panel: Struct, codes: Pointer, quad: int) -> Tile:
    return _read4(codes, quad) if code_bits(panel) == 4 else _read8(codes, quad)


@kernel
def embed_blocks(op: Struct, call: Struct, row: int, scratch: Pointer) -> None:
    """Look a row up, as `rowwise.embed` does."""
    token = token_at(call.tokens, row)
    index = token.position if op.by_position else token.id
    panel, out = panel_at(op.weight, index // LANES), row_of(op.out, row)
    w = op.weight + panel.start
    for first in range(0, op.inputs, CHUNK):
        inputs = min(CHUNK, op.inputs - first)
        w = unpack_chunk(panel, w, inputs, np.int64(panel.offset), scratch)
        for k in range(inputs):
            codes = (_read_quad(panel, codes_of(scratch, k // GROUP_SIZE), k // 4 % QUADS) >> (k % 4 * 8)) & 255
            scales = scratch + k * panel.groups // panel.block * LANES
            weights = fma(to_float(codes), load(scales + SCALES), load(scales + SHIFTS))
            out[first + k] = lane(weights, index % LANES) * op.factor

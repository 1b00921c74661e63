"""The product with a GGUF file's quantised weights, which goes through a panel a chunk at a time."""

import numpy as np

from unembed.backends.cpu.kernels.block_floats import float_chunk_product
from unembed.backends.cpu.kernels.block_integers import Codes, integer_product
from unembed.backends.cpu.kernels.block_prefetching import ahead_of
from unembed.backends.cpu.kernels.block_unpacking import SUMS, even_bytes, unpack_chunk
from unembed.backends.cpu.kernels.matmul import Matrix, from_row
from unembed.backends.cpu.kernels.slicing import KEEPS_FLOATS, floats_of, group_words
from unembed.backends.cpu.kernels.vector import BYTE_BIAS, LANES, Pointer, Struct, floats, kernel, load, panel_at, store
from unembed.backends.cpu.layout import CHUNK, GROUP_SIZE

_MANY_SLICES = 12  # from here on, it pays to unpack nibbles once for all rows
_nibble_product = integer_product(Codes(4, are_nibbles=True))
_product4, _product5 = integer_product(Codes(4)), integer_product(Codes(5))
_product6 = integer_product(Codes(6, parts=2))  # and for 2 and 3 bits
_product8 = integer_product(Codes(8), has_exact=not KEEPS_FLOATS)


@kernel
def block_product(op: Struct, rows: int, index: int, out: Matrix, bias: Pointer, scratch: Pointer) -> None:
    """Compute the panel `index` of out = x · w + bias, where x has been cut into slices."""
    panel = panel_at(op.weight, index)
    has_bytes = panel.bits == 8 or panel.is_iq4 > 0
    has_nibbles = panel.bits == 4 and not has_bytes
    codes_stay = panel.bits == 8 or (has_nibbles and rows * op.slices < _MANY_SLICES)
    w, gap, run = op.weight + panel.start, even_bytes(panel, op.inputs), even_bytes(panel, np.int64(CHUNK))
    for row in range(rows):
        store(scratch + (SUMS + row * LANES), load(bias))
    for first in range(0, op.inputs, CHUNK):
        inputs, done = min(CHUNK, op.inputs - first), first // CHUNK * run
        unpack_chunk(panel, w + done, gap, inputs, panel.offset - has_bytes * BYTE_BIAS, scratch, codes_stay)
        x = floats(op.x.address) + first // GROUP_SIZE * group_words(op.slices), op.x.stride
        groups, ahead = inputs // GROUP_SIZE, ahead_of(w, gap, done, run, rows)
        operands = rows, x, scratch, groups, op.slices, ahead
        if KEEPS_FLOATS and op.slices > 1 and has_bytes:
            values = floats_of(floats(op.x.address), op) + first, op.x.stride
            float_chunk_product(rows, values, scratch, groups, ahead)
        elif has_bytes:
            _product8(*operands)
        elif panel.bits == 5:
            _product5(*operands)
        elif not has_nibbles:
            _product6(*operands)
        elif codes_stay:
            _nibble_product(*operands)
        else:
            _product4(*operands)
    for row in range(rows):
        store(from_row(out, row)[0], load(scratch + (SUMS + row * LANES)))

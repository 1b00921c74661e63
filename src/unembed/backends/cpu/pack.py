"""Lay weights out as the kernels read them (see kernels/matmul.py). NumPy has no bf16, so uint16 stands for it."""

import numpy as np

from unembed.arrays import Array
from unembed.backends.cpu.ggml import Blocks
from unembed.backends.cpu.layout import GROUP_SIZE, low_bits


def _padded(matrix: Array, lanes: int) -> Array:
    """Add zeros for the outputs that fill the last panel."""
    return np.pad(matrix, ((0, -len(matrix) % lanes), (0, 0))) if len(matrix) % lanes else matrix


def _panels(matrix: Array, lanes: int) -> Array:
    """Rearrange (outputs, n) as (panels, n, lanes)."""
    return _padded(matrix, lanes).reshape(-1, lanes, matrix.shape[1]).swapaxes(1, 2)


def _bfloat_panels(matrix: Array, lanes: int) -> Array:
    """Make bf16 panels, in which lanes i and i + lanes / 2 share a word, so that a shift and a mask widen them."""
    halves = _padded(matrix, lanes).reshape(-1, 2, lanes // 2, matrix.shape[1])
    words = halves[:, 1].astype(np.uint32, order="C")
    words <<= 16
    words |= halves[:, 0]
    return words.swapaxes(1, 2)


def _bytes(array: Array) -> memoryview:
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8).data


def pack_vector(vector: Array) -> memoryview:
    return _bytes(np.pad(vector.reshape(-1).astype(np.float32), (0, 2 * GROUP_SIZE)))


def pack_floats(weight: Array, lanes: int, split: bool = True) -> memoryview:
    """Pack float weights. To `split` a panel is to put its even inputs first, unless it has an odd number."""
    panels = _bfloat_panels(weight, lanes) if weight.dtype == np.uint16 else _panels(weight, lanes)
    if split and weight.shape[1] % 2 == 0:
        panels = panels.reshape(len(panels), -1, 2, panels.shape[-1]).swapaxes(1, 2)
    return _bytes(panels)


def _plane(quads: Array, bits: int) -> Array:
    """Merge words whose bytes hold only their low `bits`, so that every bit is used."""
    count = 8 // bits
    merged = quads[..., ::count].copy()
    for index in range(1, count):
        merged |= quads[..., index::count] << (bits * index)
    return merged


def _code_panels(codes: Array, bits: int, lanes: int) -> Array:
    """Make panels of uint8 codes, as `bits` vectors of words for each group: their low bits, and then any others."""
    quads = np.ascontiguousarray(codes).view(np.uint32).reshape(len(codes), -1, GROUP_SIZE // 4)
    low = low_bits(bits)
    if low == bits:
        planes = _plane(quads, bits)
    else:
        low_mask, high_mask = (0x01010101 * ((1 << width) - 1) for width in (low, bits - low))
        planes = np.concatenate([_plane(quads & low_mask, low), _plane(quads >> low & high_mask, bits - low)], axis=-1)
    return _panels(planes.reshape(len(codes), -1), lanes)


def pack_integers(codes: Array, scales: Array, bits: int, lanes: int) -> memoryview:
    """Pack quantized weights. `codes` is uint8 (outputs, groups × GROUP_SIZE), and `scales` bf16 (outputs, groups)."""
    panels = _code_panels(codes, bits, lanes)
    groups = panels.reshape(len(panels), -1, bits * lanes)
    return _bytes(np.concatenate([groups, _bfloat_panels(scales, lanes)], axis=-1))


def pack_blocks(blocks: Blocks, outputs: int, bits: int, lanes: int) -> memoryview:
    """Pack the blocks of some outputs. A panel has the even ones first.

    Each has its scale and minimum, its groups' factors, and its codes.
    """
    halves = [each.view(np.uint16) for each in (blocks.scale, blocks.minimum) if each is not None]
    parts = [_panels(np.hstack(halves).reshape(outputs, -1), lanes)]
    if factors := [each for each in (blocks.scale_factors, blocks.minimum_factors) if each is not None]:
        parts.append(_panels(np.stack(factors, axis=-1).reshape(outputs, -1), lanes))
    parts.append(_code_panels(blocks.codes.reshape(outputs, -1), bits, lanes))
    shape = len(parts[0]), len(blocks.codes) // outputs, -1
    panels = np.concatenate([np.ascontiguousarray(part).view(np.uint8).reshape(shape) for part in parts], axis=-1)
    return _bytes(np.concatenate([panels[:, ::2], panels[:, 1::2]], axis=1))


def pack_rows(codes: Array, scales: Array) -> memoryview:
    """Pack each row as its signed 8-bit codes and then its float32 scales, for a kernel that reads only some rows."""
    return _bytes(np.concatenate([codes ^ 128, scales.view(np.uint8)], axis=1))

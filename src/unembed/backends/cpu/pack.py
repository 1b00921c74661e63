"""Lay weights out as the kernels read them (see kernels/matmul.py). NumPy has no bf16, so uint16 stands for it."""

import numpy as np

from unembed.arrays import Array
from unembed.backends.cpu.layout import GROUP_SIZE


def _panels(matrix: Array, lanes: int) -> Array:
    """Rearrange (outputs, n) as (panels, n, lanes), with zeros for the outputs that fill the last panel."""
    if len(matrix) % lanes:
        matrix = np.pad(matrix, ((0, -len(matrix) % lanes), (0, 0)))
    return matrix.reshape(-1, lanes, matrix.shape[1]).swapaxes(1, 2)


def _bfloat_panels(matrix: Array, lanes: int) -> Array:
    """Make bf16 panels, in which lanes i and i + lanes / 2 share a word, so that a shift and a mask widen them."""
    panels = _panels(matrix, lanes)
    words = panels[..., lanes // 2 :].astype(np.uint32, order="C")
    words <<= 16
    words |= panels[..., : lanes // 2]
    return words


def _bytes(array: Array) -> memoryview:
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8).data


def pack_vector(vector: Array) -> memoryview:
    return _bytes(np.pad(vector.reshape(-1).astype(np.float32), (0, 2 * GROUP_SIZE)))


def pack_floats(weight: Array, lanes: int) -> memoryview:
    return _bytes(_bfloat_panels(weight, lanes) if weight.dtype == np.uint16 else _panels(weight, lanes))


def pack_integers(codes: Array, scales: Array, bits: int, lanes: int) -> memoryview:
    """Pack quantized weights. `codes` is uint8 (outputs, groups × GROUP_SIZE), and `scales` bf16 (outputs, groups)."""
    quads = np.ascontiguousarray(codes).view(np.uint32).reshape(len(codes), -1, GROUP_SIZE // 4)
    if bits == 5:
        nibbles = quads & 0x0F0F0F0F
        top_bits = np.zeros(quads.shape[:2], np.uint32)
        for quad in range(GROUP_SIZE // 4):
            top_bits |= ((quads[..., quad] >> 4) & 0x01010101) << quad
        quads = np.concatenate([nibbles[..., 0::2] | (nibbles[..., 1::2] << 4), top_bits[..., None]], axis=-1)
    panels = _panels(quads.reshape(len(codes), -1), lanes)
    groups = panels.reshape(len(panels), -1, bits * lanes)
    return _bytes(np.concatenate([groups, _bfloat_panels(scales, lanes)], axis=-1))


def pack_rows(codes: Array, scales: Array) -> memoryview:
    """Pack each row as its signed 8-bit codes and then its float32 scales, for a kernel that reads only some rows."""
    return _bytes(np.concatenate([codes ^ 128, scales.view(np.uint8)], axis=1))

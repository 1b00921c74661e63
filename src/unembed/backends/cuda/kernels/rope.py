"""Rotary position embedding (RoPE), as the attention kernels apply it to one head."""

import triton.language as tl

from unembed.backends.cuda.kernels.launch import kernel


@kernel
def rotation(
    position: tl.tensor, frequencies: tl.tensor, d: tl.tensor, PAIRS: tl.constexpr, AMPLITUDE: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Return the cosine and the sine by which each dimension in `d` is rotated at this position."""
    angles = tl.zeros(d.shape, tl.float32)
    if PAIRS:
        angles = position.to(tl.float32) * tl.load(frequencies + d % PAIRS)
    return tl.cos(angles) * AMPLITUDE, tl.sin(angles) * AMPLITUDE


@kernel
def load_rotated(
    head: tl.tensor, d: tl.tensor, cos: tl.tensor, sin: tl.tensor, HEAD_DIM: tl.constexpr, PAIRS: tl.constexpr
) -> tl.tensor:
    x = tl.load(head + d, d < HEAD_DIM, 0.0)
    if PAIRS:
        partner = tl.load(head + tl.where(d < PAIRS, d + PAIRS, d - PAIRS), d < 2 * PAIRS)
        x = tl.where(d < 2 * PAIRS, x * cos + tl.where(d < PAIRS, -partner, partner) * sin, x)
    return x

"""Round a linear layer's weights to a few bits, guided by its inputs on a sample of text."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from unembed.backends.cpu.calibrate import ActivationStatistics
from unembed.backends.cpu.layout import GROUP
from unembed.model.layers import Linear

_BALANCE = 0.5  # how far to even out the inputs' sizes at the weights' expense
_ROWS_AT_ONCE = 256
type Pieces = Callable[[], Iterator[Tensor]]  # reads a matrix, some rows at a time


class Rounded(NamedTuple):
    """Some rows of a layer."""

    codes: Tensor
    scales: Tensor
    shifts: Tensor  # what the inputs' means give


@dataclass(frozen=True)
class Quantized:
    """The layer computes ((x - means) × gains) · ((codes - 2^(bits - 1)) × scales)ᵀ + shifts + its own bias."""

    bits: int
    means: Tensor
    gains: Tensor
    rows: Iterator[Rounded]


def _relative(sizes: Tensor) -> Tensor:
    return (sizes / (sizes.median() + 1e-30) + 0.05).clamp(max=1e4)


def some_rows(pieces: Pieces, count: int, wanted: int) -> Tensor:
    """Of all `count`, about as many as are wanted, evenly spaced."""
    step = max(1, count // wanted)
    some = []
    top = 0
    for piece in pieces():
        some.append(piece[-top % step :: step].to(torch.float32, copy=True))
        top += len(piece)
    return torch.cat(some)


def _rounded(rows: Tensor, means: Tensor, gains: Tensor, bits: int) -> Rounded:
    half = 2 ** (bits - 1)
    wide = rows.float()
    groups = functional.pad(wide / gains, (0, -len(gains) % GROUP)).unflatten(1, (-1, GROUP))
    high, low = groups.amax(-1, keepdim=True), groups.amin(-1, keepdim=True)
    # The codes reach one step further below zero than above, so the scale's sign sends the largest weight there.
    scale = (torch.where(high > -low, high, low) / -half).bfloat16()
    steps = groups.div_(torch.where(scale == 0, 1, scale)).add_(half).round_().clamp_(0, 2 * half - 1)
    return Rounded(steps.flatten(1).to(torch.uint8), scale[..., 0], wide @ means)


def quantize(layer: Linear, pieces: Pieces, inputs: ActivationStatistics, bits: int) -> Quantized:
    """The inputs' mean goes through the exact weights, as a bias, and large inputs get finer weights."""
    sizes = some_rows(pieces, len(layer.weight), 1024).square().mean(0).sqrt()
    gains = (_relative(sizes) / _relative(inputs.spreads)) ** _BALANCE
    rows = (_rounded(part, inputs.means, gains, bits) for piece in pieces() for part in piece.split(_ROWS_AT_ONCE))
    return Quantized(bits, inputs.means, gains, rows)

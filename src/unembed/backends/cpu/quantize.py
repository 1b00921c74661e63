"""Quantize a linear layer's weights in groups, guided by the statistics of its inputs."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from unembed.backends.cpu.calibrate import ActivationStatistics, WeightReader
from unembed.backends.cpu.layout import GROUP_SIZE
from unembed.model.load import CHUNK_ROWS

_SMOOTHING_STRENGTH = 0.5  # how far to even out the inputs' sizes at the weights' expense
_EXPERTS_TO_SAMPLE = 8


class QuantizedRows(NamedTuple):
    codes: Tensor
    scales: Tensor
    shifts: Tensor  # the exact outputs for the inputs' means


@dataclass(frozen=True)
class Quantized:
    """A quantized layer computes ((x - means) × smoothing) · ((codes - 2^(bits - 1)) × scales)ᵀ + shifts + bias."""

    bits: int
    means: Tensor
    smoothing: Tensor
    rows: Iterator[QuantizedRows]


def _relative(sizes: Tensor) -> Tensor:
    return (sizes / (sizes.median() + 1e-30) + 0.05).clamp(max=1e4)


def sample_rows(reader: WeightReader, weight: Tensor, count: int) -> Tensor:
    """Return about `count` evenly spaced rows of a matrix."""
    step = max(1, len(weight) // count)
    samples = (chunk[-i * CHUNK_ROWS % step :: step] for i, chunk in enumerate(reader.chunks(weight)))
    return torch.cat([rows.to(torch.float32, copy=True) for rows in samples])


def _round(rows: Tensor, means: Tensor, smoothing: Tensor, bits: int) -> QuantizedRows:
    half = 2 ** (bits - 1)
    wide = rows.float()
    groups = functional.pad(wide / smoothing, (0, -len(smoothing) % GROUP_SIZE)).unflatten(1, (-1, GROUP_SIZE))
    high, low = groups.amax(-1, keepdim=True), groups.amin(-1, keepdim=True)
    # The codes reach one step further below zero than above, so the scale's sign sends the largest weight there.
    scale = (torch.where(high > -low, high, low) / -half).bfloat16()
    steps = groups.div_(torch.where(scale == 0, 1, scale)).add_(half).round_().clamp_(0, 2 * half - 1)
    return QuantizedRows(steps.flatten(1).to(torch.uint8), scale[..., 0], wide @ means)


def quantize(reader: WeightReader, weight: Tensor, inputs: ActivationStatistics | None, bits: int) -> list[Quantized]:
    """Quantize each matrix of a weight. A matrix's rows are read only as its result's `rows` are taken.

    The inputs' mean goes through the exact weights into the bias. As in SmoothQuant and AWQ, inputs that vary more
    are scaled down and their weights up, which gives those weights more precision. Experts share these two vectors,
    so their down projections, whose inputs have nothing in common, come without `inputs` and are plainly rounded.
    """
    matrices = reader.matrices(weight)
    means, smoothing = torch.zeros(weight.shape[-1]), torch.ones(weight.shape[-1])
    if inputs:
        sampled = matrices[:_EXPERTS_TO_SAMPLE]
        sizes = torch.cat([sample_rows(reader, each, 1024 // len(sampled)) for each in sampled]).square().mean(0).sqrt()
        means, smoothing = inputs.means, (_relative(sizes) / _relative(inputs.stds)) ** _SMOOTHING_STRENGTH

    def rows(matrix: Tensor) -> Iterator[QuantizedRows]:
        return (_round(chunk, means, smoothing, bits) for chunk in reader.chunks(matrix))

    return [Quantized(bits, means, smoothing, rows(matrix)) for matrix in matrices]

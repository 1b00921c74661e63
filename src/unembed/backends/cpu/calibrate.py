"""Calibrate quantization: measure each linear layer's inputs on some text, with one matrix in memory at a time."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from unembed.arrays import Array
from unembed.checkpoint.gguf.blocks import GgufTensor
from unembed.model.cached_layers import Attend, Convolve, DeltaRule, memory_shapes
from unembed.model.decoder import Decoder
from unembed.model.experts import ExpertLinear, Experts
from unembed.model.layers import Embedding, Linear, PassState
from unembed.model.load import CHUNK_ROWS, ExpertsSource, WeightSource

# The first position's activations are huge and unlike the rest. They would spoil the means, but need precision too.
_FIRST_POSITION_WEIGHT = 0.1
CALIBRATION_COST = 3  # the time that a weight takes in calibration, relative to packing or quantizing it


class WeightReader:
    """Read the decoder's matrices from their `sources` when they are needed. A matrix with no source is in memory.

    `on_read` is told the cost of the work on each tensor that is read, for showing progress.
    """

    def __init__(self, sources: Mapping[Tensor, WeightSource], on_read: Callable[[int], None]) -> None:
        self._sources = dict(sources)
        self._on_read = on_read
        self._experts: dict[Tensor, list[Tensor]] = {}

    def matrices(self, weight: Tensor) -> list[Tensor]:
        """Return the matrices in a weight, which are each expert's or else just itself. Nothing is read."""
        if weight.dim() == 2:
            return [weight]
        if weight not in self._experts:
            self._experts[weight] = list(weight.unbind())
            if isinstance(source := self._sources.get(weight), ExpertsSource):
                self._sources |= zip(self._experts[weight], source.experts, strict=True)
        return self._experts[weight]

    def gguf_parts(self, weight: Tensor) -> list[GgufTensor]:
        """Return the quantised tensors that are stacked to make a matrix, or nothing if it isn't made that way."""
        source = self._sources.get(weight)
        return [part.gguf for part in source.parts.values() if part.gguf] if source and source.is_quantized else []

    def blocks(self, part: GgufTensor) -> Iterator[Array]:
        """Yield a quantised tensor's rows of ggml's blocks, CHUNK_ROWS at a time."""
        for row_start in range(0, part.shape[0], CHUNK_ROWS):
            yield (rows := part.read_blocks(slice(row_start, row_start + CHUNK_ROWS)))
            self._on_read(len(rows) * part.shape[1])

    def whole(self, weight: Tensor) -> Tensor:
        if weight not in self._sources:
            return weight
        matrix = self._sources[weight].read()
        self._on_read(CALIBRATION_COST * matrix.numel())  # only calibration reads a whole matrix
        return matrix

    def chunks(self, weight: Tensor) -> Iterator[Tensor]:
        """Yield a matrix CHUNK_ROWS rows at a time."""
        if weight not in self._sources:
            yield from weight.split(CHUNK_ROWS)
            return
        for chunk in self._sources[weight].chunks():
            yield chunk
            self._on_read(chunk.numel())


@dataclass(frozen=True)
class ActivationStatistics:
    """The mean and the standard deviation of each input of a layer."""

    means: Tensor
    stds: Tensor

    @classmethod
    def of(cls, x: Tensor) -> ActivationStatistics:
        means = x[min(1, len(x) - 1) :].mean(0)
        squares = (x - means).square_()
        stds = (squares.mean(0) + _FIRST_POSITION_WEIGHT * squares[0]).sqrt()
        return cls(means.nan_to_num(0, 0, 0), stds.nan_to_num(0, 0, 0))


def _gather_rows(reader: WeightReader, weight: Tensor, ids: Tensor) -> Tensor:
    rows = torch.empty(len(ids), weight.shape[1], dtype=weight.dtype)
    for i, chunk in enumerate(reader.chunks(weight)):
        is_inside = ids // CHUNK_ROWS == i
        rows[is_inside] = chunk[ids[is_inside] % CHUNK_ROWS]
    return rows


def run_uncached(decoder: Decoder, tokens: Tensor) -> Tensor:
    """Return the final hidden states of one sequence, keeping as little of its KV cache as possible."""
    count = len(tokens)
    positions = torch.arange(count)
    # Blocks run one after another, so they can reuse one buffer unless some block reads another's keys.
    shares_keys = any(layer.source is not None for layer in decoder.spec.attentions.values())
    reused: dict[object, Tensor] = {}
    memory = {}
    for key, shape in memory_shapes(decoder, Attend).items():
        memory[key] = reused.setdefault(key if shares_keys else shape, torch.empty(count, *shape, dtype=torch.float32))
    for key, shape in memory_shapes(decoder, Convolve, DeltaRule).items():
        memory[key] = torch.zeros(1, *shape, dtype=torch.float32)
    state = PassState(memory, positions, positions[None], torch.zeros(1, dtype=torch.long), new_states={})
    hidden: Tensor = decoder(tokens, positions, state)
    return hidden


def calibrate(
    decoder: Decoder, reader: WeightReader, ids: list[int]
) -> tuple[dict[nn.Module, ActivationStatistics], Tensor]:
    """Run the decoder on `ids`, and return the statistics of each linear layer's input and the final hidden states."""
    statistics: dict[nn.Module, ActivationStatistics] = {}
    weights = {
        layer: layer.weight for layer in decoder.modules() if isinstance(layer, Linear | Embedding | ExpertLinear)
    }

    def load(layer: Linear | Embedding, arguments: tuple[Tensor]) -> Tensor:
        [x] = arguments
        if isinstance(layer, Embedding):
            layer.weight = nn.Parameter(_gather_rows(reader, layer.weight, x), requires_grad=False)
            return torch.arange(len(x))
        layer.weight = nn.Parameter(reader.whole(layer.weight), requires_grad=False)
        statistics[layer] = ActivationStatistics.of(x)
        return x

    def load_expert(layer: ExpertLinear, arguments: tuple[Tensor, int]) -> tuple[Tensor, int]:
        x, expert = arguments
        layer.weight = nn.Parameter(reader.whole(reader.matrices(layer.weight)[expert])[None], requires_grad=False)
        return x, 0

    def measure_experts(layer: Experts, arguments: tuple[Tensor, ...]) -> None:
        statistics[layer.experts_up] = ActivationStatistics.of(arguments[0])

    def unload(layer: Linear | Embedding | ExpertLinear, arguments: object, output: object) -> None:
        layer.weight = weights[layer]

    with ExitStack() as hooks:
        for layer in weights:
            hooks.enter_context(
                layer.register_forward_pre_hook(load_expert if isinstance(layer, ExpertLinear) else load)
            )
            hooks.enter_context(layer.register_forward_hook(unload))
        for module in decoder.modules():
            if isinstance(module, Experts):
                hooks.enter_context(module.register_forward_pre_hook(measure_experts))
        hidden = run_uncached(decoder, torch.tensor(ids[: decoder.spec.max_positions] or [0]))
    statistics[decoder.head] = ActivationStatistics.of(hidden)
    return statistics, hidden

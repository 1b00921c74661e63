"""Measure what each linear layer is given on a sample of text, with only one matrix in memory at a time."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor, nn

from unembed.model.cached_layers import Attend, Convolve, DeltaRule, memory_shapes
from unembed.model.decoder import Decoder
from unembed.model.layers import Embedding, Linear, PassState

# The first position's activations are huge and unlike the rest. They would spoil the means, but need precision too.
_FIRST_WEIGHT = 0.1


class LazyMatrix(Protocol):
    """One that is read when it is needed: whole, or some rows at a time."""

    def read(self) -> Tensor: ...

    def pieces(self) -> Iterator[Tensor]: ...


@dataclass(frozen=True)
class ActivationStatistics:
    """The mean and the standard deviation of each input of a layer."""

    means: Tensor
    spreads: Tensor

    @classmethod
    def of(cls, x: Tensor) -> ActivationStatistics:
        means = x[min(1, len(x) - 1) :].mean(0)
        squares = (x - means).square_()
        spreads = (squares.mean(0) + _FIRST_WEIGHT * squares[0]).sqrt()
        return cls(means.nan_to_num(0, 0, 0), spreads.nan_to_num(0, 0, 0))


def _rows_of(source: LazyMatrix, ids: Tensor) -> Tensor:
    rows = {}
    top = 0
    for piece in source.pieces():
        for token in ids[(ids >= top) & (ids < top + len(piece))].tolist():
            rows[token] = piece[token - top].clone()
        top += len(piece)
    return torch.stack([rows[token] for token in ids.tolist()])


def fresh_state(decoder: Decoder, count: int) -> PassState:
    """Blocks run one after the other, so unless one reads another's keys, all of one shape can have the same memory."""
    positions = torch.arange(count)
    shares_keys = any(layer.source is not None for layer in decoder.spec.attentions.values())
    reused: dict[object, Tensor] = {}
    memory = {}
    for key, shape in memory_shapes(decoder, Attend).items():
        memory[key] = reused.setdefault(key if shares_keys else shape, torch.empty(count, *shape, dtype=torch.float32))
    for key, shape in memory_shapes(decoder, Convolve, DeltaRule).items():
        memory[key] = torch.zeros(1, *shape, dtype=torch.float32)
    return PassState(memory, positions, positions[None], snapshots=torch.zeros(1, dtype=torch.long), new_states={})


def measure_inputs(
    decoder: Decoder, sources: Mapping[Tensor, LazyMatrix], sample: list[int]
) -> tuple[dict[Linear, ActivationStatistics], Tensor]:
    """With the sample's hidden states. The decoder is a hollow one, and `sources` has each of its matrices."""
    measured = {}
    hollow = {leaf: leaf.weight for leaf in decoder.modules() if isinstance(leaf, Linear | Embedding)}

    def fill(leaf: Linear | Embedding, arguments: tuple[Tensor]) -> Tensor:
        [x] = arguments
        source = sources[hollow[leaf]]
        if isinstance(leaf, Embedding):
            leaf.weight = nn.Parameter(_rows_of(source, x), requires_grad=False)
            return torch.arange(len(x))
        leaf.weight = nn.Parameter(source.read(), requires_grad=False)
        measured[leaf] = ActivationStatistics.of(x)
        return x

    def empty(leaf: Linear | Embedding, arguments: object, output: object) -> None:
        leaf.weight = hollow[leaf]

    hooks = [
        hook for leaf in hollow for hook in (leaf.register_forward_pre_hook(fill), leaf.register_forward_hook(empty))
    ]
    tokens = torch.tensor(sample[: decoder.spec.max_positions] or [0])
    hidden = decoder(tokens, torch.arange(len(tokens)), fresh_state(decoder, len(tokens)))
    measured[decoder.head] = ActivationStatistics.of(hidden)
    for hook in hooks:
        hook.remove()
    return measured, hidden

"""The few operations that decoders are made of, with those in remembering.py. The CPU kernels have each too.

Activations are float32 matrices with one row a token.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor, nn
from torch.nn import functional

from unembed.checkpoint.spec import ActivationName, Rope, Spec
from unembed.model.rope import frequencies

_FEW_ROWS = 16


class LeafModule(nn.Module):
    """What the kernels take as one operation."""


def parameter(*shape: int) -> nn.Parameter:
    """It has no memory until it is loaded."""
    return nn.Parameter(torch.empty(shape, device="meta"), requires_grad=False)


class Embedding(LeafModule):
    def __init__(self, count: int, width: int, scale: float = 1.0) -> None:
        super().__init__()
        self.weight = parameter(count, width)
        self.scale = scale

    def forward(self, ids: Tensor) -> Tensor:
        return self.weight[ids].float() * self.scale


class Linear(LeafModule):
    """Several `outputs` are projections that are computed as one, and come out side by side."""

    def __init__(self, inputs: int, *outputs: int, bias: bool = False) -> None:
        super().__init__()
        self.outputs = outputs
        self.weight = parameter(sum(outputs), inputs)
        self.bias = parameter(sum(outputs)) if bias else None
        self.lora: tuple[Tensor, Tensor] | None = None  # an adapter's two thin matrices
        self._parts = max(count for count in range(1, 33) if sum(outputs) % count == 0)

    def _in_parts(self, x: Tensor) -> Tensor:
        """The BLAS may run a thin product on one thread, but torch shares a batch of them out."""
        parts = self.weight.float().unflatten(0, (self._parts, -1))
        y = torch.bmm(parts, x.T.expand(self._parts, -1, -1)).flatten(0, 1).T.contiguous()
        return y if self.bias is None else y + self.bias

    def forward(self, x: Tensor) -> Tensor:
        if x.is_cpu and len(x) <= _FEW_ROWS:
            y = self._in_parts(x)
        else:
            y = functional.linear(x, self.weight.float(), self.bias)
        if self.lora:
            down, up = self.lora
            y = y + functional.linear(functional.linear(x, down), up)
        return y


class Norm(LeafModule):
    """RMSNorm, or LayerNorm if it is `centred`, over each run of `size` columns. A `fixed` weight isn't learned."""

    weight: Tensor

    def __init__(self, size: int, eps: float, centred: bool = False, fixed: float | None = None) -> None:
        super().__init__()
        if fixed is None:
            self.weight = parameter(size)
        else:
            self.register_buffer("weight", torch.full((size,), fixed, dtype=torch.float32), persistent=False)
        self.bias = parameter(size) if centred else None
        self.eps = eps

    def forward(self, x: Tensor) -> Tensor:
        runs = x.unflatten(1, (-1, len(self.weight)))
        if self.bias is None:
            return functional.rms_norm(runs, self.weight.shape, self.weight, self.eps).flatten(1)
        return functional.layer_norm(runs, self.weight.shape, self.weight, self.bias, self.eps).flatten(1)


def norm_if(wanted: bool, spec: Spec, size: int) -> nn.Module:
    return Norm(size, spec.eps, centred=spec.layer_norm) if wanted else nn.Identity()


class Activation(LeafModule):
    """If gated, the activated first half of the columns multiplies the second."""

    def __init__(self, name: ActivationName, gated: bool = False) -> None:
        super().__init__()
        self.name = name
        self.gated = gated

    def forward(self, x: Tensor) -> Tensor:
        tanh_gelu = partial(functional.gelu, approximate="tanh")
        activate = tanh_gelu if self.name == "gelu_tanh" else getattr(functional, self.name)
        if not self.gated:
            return activate(x)
        gate, value = x.chunk(2, dim=1)
        return activate(gate) * value


def soft_cap(x: Tensor, cap: float) -> Tensor:
    return (x / cap).tanh() * cap


class Scale(LeafModule):
    """Multiplies by a constant, and then squashes to within the cap, unless that is 0."""

    def __init__(self, factor: float, cap: float = 0.0) -> None:
        super().__init__()
        self.factor = factor
        self.cap = cap

    def forward(self, x: Tensor) -> Tensor:
        if self.factor != 1:
            x = x * self.factor
        return soft_cap(x, self.cap) if self.cap else x


class Gain(LeafModule):
    """Multiplies by one learned number."""

    def __init__(self) -> None:
        super().__init__()
        self.weight = parameter(1)

    def forward(self, x: Tensor) -> Tensor:
        return x * self.weight


class Rotary(LeafModule):
    """Turns the pair of dimensions (i, i + dims / 2) of each head by position × frequency i."""

    frequencies: Tensor

    def __init__(self, rope: Rope, head_dim: int) -> None:
        super().__init__()
        self.rope = rope
        self.head_dim = head_dim
        self.register_buffer("frequencies", frequencies(rope), persistent=False)

    def forward(self, x: Tensor, positions: Tensor) -> Tensor:
        angles = positions[:, None, None].float() * self.frequencies
        cos, sin = angles.cos() * self.rope.amplitude, angles.sin() * self.rope.amplitude
        half = self.rope.dims // 2
        a, b, rest = x.unflatten(1, (-1, self.head_dim)).split([half, half, self.head_dim - 2 * half], dim=2)
        return torch.cat([a * cos - b * sin, b * cos + a * sin, rest], dim=2).flatten(1)


class Site(LeafModule):
    """A named place in the forward pass, whose value can be read or edited."""

    def __init__(self, name: str, width: int) -> None:
        super().__init__()
        self.name = name
        self.width = width

    def forward(self, x: Tensor, state: PassState) -> Tensor:
        return state.visit(self.name, x) if state.visit else x


# It is given each site's name and value, and returns the value to go on with.
type Visitor = Callable[[str, Tensor], Tensor]


@dataclass
class PassState:
    """The pass's rows are S sequences of Q new tokens each, which see C positions in all.

    Attention has a cell for each position of each page. Leaves that carry a state along have a slot for each snapshot.
    """

    memory: dict[str, Tensor]  # for each leaf that remembers, by its key: all its cells or slots
    new_cells: Tensor  # (S * Q,) where each row's key and value go
    cells: Tensor  # (S, C) where each position of each sequence is
    snapshots: Tensor  # (S,) the slot that each sequence goes on from
    new_states: dict[int, Tensor]  # for some of the Q new tokens, (S,) the slots for the state after it
    visit: Visitor | None = None

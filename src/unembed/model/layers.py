"""The layers that decoders are made of, apart from those in cached_layers.py. The CPU kernels implement each too.

Activations are float32 matrices with one row for each token.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor, nn
from torch.nn import functional

from unembed.checkpoint.spec import ActivationName, Rope, Spec
from unembed.model.rope import frequencies

_MAX_THIN_ROWS = 16  # the most rows for which a CPU product is split between threads by hand
type Hook = Callable[[str, Tensor], Tensor]  # takes a site's name and value, and returns the value to go on with


@dataclass
class PassState:
    """The KV cache and recurrent states of a forward pass over S sequences, each with Q new tokens and C positions.

    The KV cache has a slot for each position of each page, and a recurrent layer has a slot for each saved state.
    """

    memory: dict[str, Tensor]  # all the slots of each layer in cached_layers.py, by the layer's key
    slot_mapping: Tensor  # (S * Q,) the slot that each new token's key and value go to
    kv_slots: Tensor  # (S, C) the slot of each position of each sequence
    initial_states: Tensor  # (S,) the slot of the recurrent state that each sequence continues from
    new_states: dict[int, Tensor]  # for some of the Q new tokens, (S,) the slots to save the state after it in
    hook: Hook | None = None


class LeafModule(nn.Module):
    """A layer that torch.fx doesn't trace into, because the kernels implement it as one operation."""

    __call__: Callable[..., Tensor]  # torch's own annotation returns Any


def parameter(*shape: int) -> nn.Parameter:
    """Make a parameter that takes no memory until its value is loaded."""
    return nn.Parameter(torch.empty(shape, device="meta"), requires_grad=False)


class Embedding(LeafModule):
    def __init__(self, count: int, width: int, scale: float = 1.0) -> None:
        super().__init__()
        self.weight = parameter(count, width)
        self.scale = scale

    def forward(self, ids: Tensor) -> Tensor:
        return self.weight[ids].float() * self.scale


def product(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """Compute x · weightᵀ + bias in float32."""
    if not x.is_cpu or len(x) > _MAX_THIN_ROWS:
        return functional.linear(x, weight.float(), bias)
    # The BLAS may run a thin product on only one thread, whereas torch spreads a batch of them over all.
    parts = next(count for count in range(32, 0, -1) if len(weight) % count == 0)
    y = torch.bmm(weight.float().unflatten(0, (parts, -1)), x.T.expand(parts, -1, -1)).flatten(0, 1).T.contiguous()
    return y if bias is None else y + bias


class Linear(LeafModule):
    """A linear layer. Given several `outputs`, it fuses that many projections, whose results lie side by side."""

    def __init__(self, inputs: int, *outputs: int, bias: bool = False) -> None:
        super().__init__()
        self.outputs = outputs
        self.weight = parameter(sum(outputs), inputs)
        self.bias = parameter(sum(outputs)) if bias else None
        self.lora: tuple[Tensor, Tensor] | None = None  # the down and up projections of a LoRA adapter

    def forward(self, x: Tensor) -> Tensor:
        y = product(x, self.weight, self.bias)
        if self.lora:
            down, up = self.lora
            y = y + functional.linear(functional.linear(x, down), up)
        return y


class Norm(LeafModule):
    """RMSNorm, or LayerNorm if `centred`, over each group of `size` columns. `fixed` is a constant weight."""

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
        groups = x.unflatten(1, (-1, len(self.weight)))
        if self.bias is None:
            return functional.rms_norm(groups, self.weight.shape, self.weight, self.eps).flatten(1)
        return functional.layer_norm(groups, self.weight.shape, self.weight, self.bias, self.eps).flatten(1)


def norm_if(wanted: bool, spec: Spec, size: int) -> nn.Module:
    return Norm(size, spec.eps, centred=spec.layer_norm) if wanted else nn.Identity()


class Activation(LeafModule):
    """An activation function. If `gated`, the activated first half of the columns multiplies the second half."""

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
    """Multiply by a constant, and then soft-cap the result unless `cap` is 0."""

    def __init__(self, factor: float, cap: float = 0.0) -> None:
        super().__init__()
        self.factor = factor
        self.cap = cap

    def forward(self, x: Tensor) -> Tensor:
        if self.factor != 1:
            x = x * self.factor
        return soft_cap(x, self.cap) if self.cap else x


class Gain(LeafModule):
    """Multiply by one learned scalar."""

    def __init__(self) -> None:
        super().__init__()
        self.weight = parameter(1)

    def forward(self, x: Tensor) -> Tensor:
        return x * self.weight


class Rotary(LeafModule):
    """Apply RoPE, which rotates dimensions i and i + dims / 2 of each head by position × frequency i."""

    frequencies: Tensor

    def __init__(self, rope: Rope, head_dim: int) -> None:
        super().__init__()
        self.rope = rope
        self.head_dim = head_dim
        self.register_buffer("frequencies", frequencies(rope), persistent=False)

    def forward(self, x: Tensor, positions: Tensor) -> Tensor:
        angles = positions[:, None, None].float() * self.frequencies
        cos, sin = angles.cos() * self.rope.amplitude, angles.sin() * self.rope.amplitude
        if self.rope.query_beta:
            growth = 1 + self.rope.query_beta * (positions[:, None, None] // self.rope.trained_positions).log1p()
            cos, sin = cos * growth, sin * growth
        half = self.rope.dims // 2
        a, b, rest = x.unflatten(1, (-1, self.head_dim)).split([half, half, self.head_dim - 2 * half], dim=2)
        return torch.cat([a * cos - b * sin, b * cos + a * sin, rest], dim=2).flatten(1)


class Site(LeafModule):
    """A named hook point in the forward pass, where the activation can be read or edited."""

    def __init__(self, name: str, width: int) -> None:
        super().__init__()
        self.name = name
        self.width = width

    def forward(self, x: Tensor, state: PassState) -> Tensor:
        return state.hook(self.name, x) if state.hook else x

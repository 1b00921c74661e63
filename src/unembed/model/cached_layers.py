"""The layers that keep a cache of earlier positions. Each has a `key` in PassState.memory, and a slot's `shape`.

Attention caches every position, so it can rewind to any. The recurrent layers keep only a running state, so they can
resume only where that was saved.
"""

import torch
from torch import Tensor, nn
from torch.nn import functional

from unembed.checkpoint.spec import AttentionSpec, DeltaNet
from unembed.model.layers import LeafModule, PassState, parameter, soft_cap


class Attend(LeafModule):
    """Write any new keys and values to the KV cache, and then apply causal attention within each sequence."""

    def __init__(self, index: int, layer: AttentionSpec) -> None:
        super().__init__()
        self.layer = layer
        self.key = f"{index if layer.source is None else layer.source}.kv"
        self.shape = (2, layer.kv_heads, layer.head_dim)

    def forward(self, q: Tensor, k: Tensor | None, v: Tensor | None, positions: Tensor, state: PassState) -> Tensor:
        layer = self.layer
        cache = state.memory[self.key]
        if k is not None and v is not None:
            cache[state.slot_mapping] = torch.stack([k, v], dim=1).unflatten(2, (-1, layer.head_dim))
        sequences, length = state.kv_slots.shape
        keys, values = cache[state.kv_slots].permute(2, 0, 3, 1, 4)  # each (S, kv_heads, C, head_dim)
        queries = q.unflatten(1, (-1, layer.head_dim)).unflatten(0, (sequences, -1)).transpose(1, 2)
        distance = positions.view(sequences, 1, -1, 1) - torch.arange(length, device=q.device)
        visible = (distance >= 0) & (distance < (layer.window or length))
        if layer.cap:
            keys, values = (each.repeat_interleave(layer.heads // layer.kv_heads, dim=1) for each in (keys, values))
            scores = soft_cap(queries @ keys.mT * layer.scale, layer.cap)
            z = scores.masked_fill(~visible, -torch.inf).softmax(-1) @ values
        else:
            z = functional.scaled_dot_product_attention(
                queries, keys, values, visible, scale=layer.scale, enable_gqa=True
            )
        heads: Tensor = z.transpose(1, 2).reshape(q.shape)
        return heads


class Convolve(LeafModule):
    """A causal depthwise convolution. Its recurrent state is the last `taps - 1` inputs."""

    def __init__(self, index: int, width: int, taps: int, bias: bool) -> None:
        super().__init__()
        self.key = f"{index}.conv"
        self.shape = (taps - 1, width)
        self.weight = parameter(width, 1, taps)
        self.bias: nn.Parameter | None = parameter(width) if bias else None

    def forward(self, x: Tensor, state: PassState) -> Tensor:
        memory = state.memory[self.key]
        inputs = torch.cat([memory[state.initial_states], x.unflatten(0, (len(state.initial_states), -1))], dim=1)
        for token, slots in state.new_states.items():
            memory[slots] = inputs[:, token + 1 : token + 1 + self.shape[0]]
        return functional.conv1d(inputs.mT, self.weight, self.bias, groups=self.shape[1]).mT.reshape(x.shape)


class DeltaRule(LeafModule):
    """The gated delta rule, in which each head's recurrent state is a matrix that maps keys to values.

    At each position the matrix decays, and is then moved by a step beta towards mapping the new key to the new value.
    The output is the matrix applied to the query. `rates` holds each head's raw beta, and then each head's raw decay.
    """

    def __init__(self, index: int, layer: DeltaNet) -> None:
        super().__init__()
        self.layer = layer
        self.key = f"{index}.delta"
        self.shape = (layer.heads, layer.key_dim, layer.head_dim)
        self.log_rate = parameter(layer.heads)
        self.step_bias = parameter(layer.heads)

    def beta_and_decay(self, rates: Tensor) -> tuple[Tensor, Tensor]:
        """Return each head's beta and decay, from their raw values."""
        beta, dt = rates.chunk(2, dim=1)
        return beta.sigmoid(), (-self.log_rate.exp() * functional.softplus(dt + self.step_bias)).exp()

    def forward(self, q: Tensor, k: Tensor, v: Tensor, rates: Tensor, state: PassState) -> Tensor:
        heads = self.layer.heads

        def by_head(x: Tensor, count: int = heads) -> Tensor:
            """Reshape to (Q, S, heads, 1, size)."""
            x = x.unflatten(0, (len(state.initial_states), -1)).unflatten(2, (count, 1, -1))
            return x.repeat_interleave(heads // count, dim=2).transpose(0, 1)

        queries, keys, values = by_head(q, self.layer.key_heads), by_head(k, self.layer.key_heads), by_head(v)
        beta, decay = map(by_head, self.beta_and_decay(rates))
        memory = state.memory[self.key]
        matrix = memory[state.initial_states]
        outputs = []
        for token in range(len(values)):
            matrix *= decay[token]
            matrix.addcmul_(keys[token].mT, (values[token] - keys[token] @ matrix) * beta[token])
            outputs.append(queries[token] @ matrix)
            if token in state.new_states:
                memory[state.new_states[token]] = matrix
        return torch.stack(outputs, dim=1).reshape(v.shape)


def memory_shapes(decoder: nn.Module, *kinds: type[Attend | Convolve | DeltaRule]) -> dict[str, tuple[int, ...]]:
    """Return the shape of a slot for each of the decoder's layers of these `kinds`, by the layer's key."""
    return {layer.key: layer.shape for layer in decoder.modules() if isinstance(layer, kinds)}

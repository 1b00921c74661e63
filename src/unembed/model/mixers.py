"""The three token mixers, through which a block lets a position see earlier ones."""

from dataclasses import replace
from itertools import accumulate, pairwise

from torch import Tensor, nn

from unembed.checkpoint.spec import AttentionSpec, DeltaNet, ShortConv, Spec
from unembed.model.cached_layers import Attend, Convolve, DeltaRule
from unembed.model.layers import Activation, Linear, Norm, PassState, Rotary, Site, norm_if


def _split(x: Tensor, widths: list[int]) -> list[Tensor]:
    return [x[:, start:end] for start, end in pairwise(accumulate(widths, initial=0))]


def _rotate(rotary: Rotary | None, x: Tensor, positions: Tensor) -> Tensor:
    return rotary(x, positions) if rotary else x


class AttentionMixer(nn.Module):
    def __init__(self, spec: Spec, index: int, layer: AttentionSpec) -> None:
        super().__init__()
        q_width = layer.heads * layer.head_dim
        kv_width = layer.kv_heads * layer.head_dim
        gate_width = q_width if layer.gated else 0
        per_head = spec.qk_norm == "head"
        kv_widths = [kv_width] if layer.keys_as_values else [kv_width, kv_width]
        if layer.source is not None:
            kv_widths = []

        self.widths = [q_width, gate_width, *kv_widths]
        self.qkv = Linear(spec.width, q_width + gate_width, *kv_widths, bias=spec.qkv_bias)
        self.q_rotary = Rotary(layer.rope, layer.head_dim) if layer.rope else None
        self.k_rotary = Rotary(replace(layer.rope, query_beta=0.0), layer.head_dim) if layer.rope else None
        self.q_norm = norm_if(spec.qk_norm != "none", spec, layer.head_dim if per_head else q_width)
        self.q_site = Site(f"{index}.q", q_width)
        if kv_widths:
            self.k_norm = norm_if(spec.qk_norm != "none", spec, layer.head_dim if per_head else kv_width)
            self.v_norm = Norm(layer.head_dim, spec.eps, fixed=1.0) if spec.value_norm else nn.Identity()
            self.v_site = Site(f"{index}.v", kv_width)
            self.k_site = Site(f"{index}.k", kv_width)
        self.attend = Attend(index, layer)
        self.head_gate = Linear(spec.width, q_width) if layer.gated_by_head else None
        self.gate = Activation("sigmoid") if layer.gated or layer.gated_by_head else None
        self.heads_site = Site(f"{index}.heads", q_width)
        self.out = Linear(q_width, spec.width, bias=spec.out_bias)

    def forward(self, x: Tensor, positions: Tensor, state: PassState) -> Tensor:
        q, gate, *kv = _split(self.qkv(x), self.widths)
        q = self.q_site(_rotate(self.q_rotary, self.q_norm(q), positions), state)
        k = v = None
        if kv:
            v = self.v_site(self.v_norm(kv[-1]), state)
            k = self.k_site(_rotate(self.k_rotary, self.k_norm(kv[0]), positions), state)
        heads = self.attend(q, k, v, positions, state)
        if self.gate:
            heads = heads * self.gate(self.head_gate(x) if self.head_gate else gate)
        return self.out(self.heads_site(heads, state))


class ConvMixer(nn.Module):
    """A short convolution between two gates, as in LFM2."""

    def __init__(self, spec: Spec, index: int, layer: ShortConv) -> None:
        super().__init__()
        self.widths = [spec.width] * 3
        self.conv_in = Linear(spec.width, 3 * spec.width, bias=layer.bias)
        self.conv = Convolve(index, spec.width, layer.taps, layer.bias)
        self.conv_out = Linear(spec.width, spec.width, bias=layer.bias)

    def forward(self, x: Tensor, positions: Tensor, state: PassState) -> Tensor:
        gate_in, gate_out, value = _split(self.conv_in(x), self.widths)
        return self.conv_out(gate_out * self.conv(gate_in * value, state))


class DeltaMixer(nn.Module):
    """A Gated DeltaNet layer, as in Qwen3.5."""

    def __init__(self, spec: Spec, index: int, layer: DeltaNet) -> None:
        super().__init__()
        key_width = layer.key_heads * layer.key_dim
        value_width = layer.heads * layer.head_dim
        self.qkv_widths = [key_width, key_width, value_width]
        self.widths = [sum(self.qkv_widths), value_width, 2 * layer.heads]
        self.delta_in = Linear(spec.width, sum(self.qkv_widths), value_width, layer.heads, layer.heads)
        self.conv = Convolve(index, sum(self.qkv_widths), layer.taps, bias=False)
        self.silu = Activation("silu")
        # These scale each key to the length 1, and each query to 1 / √key_dim.
        self.q_l2_norm = Norm(layer.key_dim, 1e-6 / layer.key_dim, fixed=1 / layer.key_dim)
        self.k_l2_norm = Norm(layer.key_dim, 1e-6 / layer.key_dim, fixed=layer.key_dim**-0.5)
        self.delta = DeltaRule(index, layer)
        self.delta_norm = Norm(layer.head_dim, spec.eps)
        self.heads_site = Site(f"{index}.heads", value_width)
        self.delta_out = Linear(value_width, spec.width)

    def forward(self, x: Tensor, positions: Tensor, state: PassState) -> Tensor:
        qkv, gate, rates = _split(self.delta_in(x), self.widths)
        q, k, v = _split(self.silu(self.conv(qkv, state)), self.qkv_widths)
        heads = self.delta(self.q_l2_norm(q), self.k_l2_norm(k), v, rates, state)
        return self.delta_out(self.heads_site(self.delta_norm(heads) * self.silu(gate), state))


def mixer_for(spec: Spec, index: int) -> nn.Module:
    layer = spec.layers[index]
    if isinstance(layer, ShortConv):
        return ConvMixer(spec, index, layer)
    if isinstance(layer, DeltaNet):
        return DeltaMixer(spec, index, layer)
    return AttentionMixer(spec, index, layer)

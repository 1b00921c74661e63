"""Hybrid families, in which most blocks have a recurrent mixer in place of attention."""

import math
from dataclasses import replace

from unembed.checkpoint.config import Config
from unembed.checkpoint.families.family import (
    LLAMA_NAMES,
    MOE_NAMES,
    Family,
    exact_quotient,
    llama_spec,
    norms_minus_one,
    replace_in_layers,
    with_experts,
    with_full_attention_rope,
    with_sliding_rope,
)
from unembed.checkpoint.spec import DeltaNet, Mixer, Quirk, ShortConv, Spec

_LFM3_ROPES = {
    "sliding_attention": {"rope_theta": 1e4},
    "full_attention": {"rope_type": "proportional", "partial_rotary_factor": 0.5, "rope_theta": 1e6},
}


def _with_mixer(spec: Spec, selected: list[bool], mixer: Mixer) -> Spec:
    layers = (mixer if selected[i] else layer for i, layer in enumerate(spec.layers))
    return replace(spec, layers=tuple(layers), qk_norm="head")


def _lfm2_mlp_width(config: Config) -> int:
    width = config.size("block_ff_dim" if config.get("block_ff_dim") else "intermediate_size")
    if not config.flag("block_auto_adjust_ff_dim", True):
        return width
    width = 2 * width // 3
    if config.values.get("block_ffn_dim_multiplier", 1.0) is None:
        return width
    multiple = config.size("block_multiple_of", 256)
    return math.ceil(int(config.number("block_ffn_dim_multiplier", 1.0) * width) / multiple) * multiple


def _lfm2(config: Config) -> Spec:
    defaults = {
        "intermediate_size": _lfm2_mlp_width(config),
        "rms_norm_eps": config.number("norm_eps", 1e-5),
        "tie_word_embeddings": config.flag("tie_embedding", config.flag("tie_word_embeddings", True)),
        "hidden_act": "silu",
    }
    spec = llama_spec(config.updated(**defaults).with_defaults(num_key_value_heads=8), theta=1e6, attention_bias=None)
    blocks = list(range(len(spec.layers)))
    attending = config.get("full_attn_idxs", blocks)
    if not isinstance(attending, list):
        config.invalid("full_attn_idxs", "a list of layers")
    convolves = config.per_layer("layer_types", ("full_attention", "conv"), [i not in attending for i in blocks])
    return _with_mixer(spec, convolves, ShortConv(config.size("conv_L_cache", 3, minimum=2), config.flag("conv_bias")))


def _lfm2_moe(config: Config) -> Spec:
    spec = _lfm2(config.updated(block_ff_dim=None, block_auto_adjust_ff_dim=False))
    return with_experts(
        config,
        spec,
        width=config.size("moe_intermediate_size"),
        blocks=range(config.size("num_dense_layers", 2, minimum=0), len(spec.layers)),
        sigmoid=True,
        selection_bias=config.flag("use_expert_bias", True),
        normalized=config.flag("norm_topk_prob", True),
        eps=1e-6,
        scale=config.number("routed_scaling_factor", 1.0),
    )


def _lfm3_layer_types(config: Config, count: int) -> list[str]:
    usual = [
        "full_attention" if i % 4 == 2 else "sliding_attention" if i and i % 4 == 0 else "conv" for i in range(count)
    ]
    types = config.get("layer_types", usual)
    names = "conv", "full_attention", "sliding_attention"
    if not isinstance(types, list) or len(types) < count or any(each not in names for each in types):
        config.invalid("layer_types", f"a list with one of {', '.join(names)} for each of {count} layers")
    return types[:count]


def _lfm3(config: Config) -> Spec:
    """LFM3 adds sliding windows, a gate for each head, and norms after each mixer and MLP to LFM2."""
    eps = config.number("rms_norm_eps", config.number("norm_eps", 1e-5))
    config = config.updated(rms_norm_eps=eps, hidden_act="silu")
    config = config.with_defaults(num_key_value_heads=4, rope_parameters=_LFM3_ROPES)
    spec = llama_spec(with_full_attention_rope(config), theta=1e6, tied=True, head_dim=128)
    types = _lfm3_layer_types(config, len(spec.layers))
    is_sliding = [each == "sliding_attention" for each in types]
    spec = replace_in_layers(spec, is_sliding, window=config.size("sliding_window", 256))
    spec = with_sliding_rope(config, spec, theta=1e6)
    spec = replace_in_layers(spec, gated_by_head=config.flag("use_attention_gate", True))
    convolution = ShortConv(config.size("conv_L_cache", 7, minimum=2), config.flag("conv_bias"))
    spec = _with_mixer(spec, [each == "conv" for each in types], convolution)
    return replace(spec, post_norm=config.flag("use_sandwich_norm", True))


def _qwen3_5(config: Config) -> Spec:
    """Qwen3.5's M-RoPE has three position axes, which are equal for text, so it reduces to ordinary RoPE."""
    config = config.with_defaults(linear_num_value_heads=32, linear_num_key_heads=16, num_key_value_heads=4)
    spec = replace_in_layers(llama_spec(config, head_dim=256, rotary_fraction=0.25), gated=True)
    if spec.activation != "silu":
        config.unsupported("hidden_act")
    exact_quotient(config, "linear_num_value_heads", "linear_num_key_heads")
    mixer = DeltaNet(
        heads=config.size("linear_num_value_heads"),
        head_dim=config.size("linear_value_head_dim", 128),
        key_heads=config.size("linear_num_key_heads"),
        key_dim=config.size("linear_key_head_dim", 128),
        taps=config.size("linear_conv_kernel_dim", 4, minimum=2),
    )
    interval = config.size("full_attention_interval", 4)
    defaults = [(i + 1) % interval != 0 for i in range(len(spec.layers))]
    return _with_mixer(spec, config.per_layer("layer_types", ("full_attention", "linear_attention"), defaults), mixer)


def _qwen3_5_moe(config: Config) -> Spec:
    shared_width = config.size("shared_expert_intermediate_size")
    spec = _qwen3_5(config.updated(intermediate_size=shared_width).with_defaults(num_key_value_heads=2))
    width = config.size("moe_intermediate_size")
    return with_experts(config, spec, width=width, shared_width=shared_width, shared_gate=True)


_LFM2_NAMES = LLAMA_NAMES | {
    "norm": "embedding_norm",
    "attn_norm": "operator_norm",
    "q_norm": "self_attn.q_layernorm",
    "k_norm": "self_attn.k_layernorm",
    "out": "self_attn.out_proj",
    "conv_in": "conv.in_proj",
    "conv": "conv.conv",
    "conv_out": "conv.out_proj",
    "mlp_norm": "ffn_norm",
    "up": "feed_forward.w1 feed_forward.w3",
    "down": "feed_forward.w2",
}
_LFM2_MOE_NAMES = _LFM2_NAMES | {
    "router": "feed_forward.gate",
    "gating.bias": "feed_forward.expert_bias",
    "experts_up": "feed_forward.experts.*.w1.weight feed_forward.experts.*.w3.weight"
    " | feed_forward.experts.gate_up_proj",
    "experts_down": "feed_forward.experts.*.w2.weight | feed_forward.experts.down_proj",
}
_LFM3_NAMES = _LFM2_NAMES | {
    "q_norm": "self_attn.q_norm",
    "k_norm": "self_attn.k_norm",
    "head_gate": "self_attn.gate_proj",
    "out": "self_attn.o_proj",
    "attn_post_norm": "post_operator_norm",
    "mlp_post_norm": "post_ffn_norm",
}
_QWEN3_5_NAMES = LLAMA_NAMES | {
    "delta_in": "linear_attn.in_proj_qkv linear_attn.in_proj_z linear_attn.in_proj_b linear_attn.in_proj_a",
    "conv": "linear_attn.conv1d",
    "delta.log_rate": "linear_attn.A_log",
    "delta.step_bias": "linear_attn.dt_bias",
    "delta_norm": "linear_attn.norm",
    "delta_out": "linear_attn.out_proj",
}
_QWEN3_5_MOE_NAMES = (MOE_NAMES | _QWEN3_5_NAMES) | {
    "up": "mlp.shared_expert.gate_proj mlp.shared_expert.up_proj",
    "down": "mlp.shared_expert.down_proj",
    "shared_gate": "mlp.shared_expert_gate",
}
_QWEN3_5_QUIRKS: dict[str, Quirk] = norms_minus_one(LLAMA_NAMES) | {"qkv": "gate_by_head"}
FAMILIES = {
    "lfm2": Family(_lfm2, _LFM2_NAMES),
    "lfm2_moe": Family(_lfm2_moe, _LFM2_MOE_NAMES),
    "lfm3": Family(
        _lfm3, _LFM3_NAMES, {"head_gate": "one_per_head"}, aliases={"self_attn.g_proj": "self_attn.gate_proj"}
    ),
    "qwen3_5_text": Family(_qwen3_5, _QWEN3_5_NAMES, _QWEN3_5_QUIRKS),
    "qwen3_5_moe_text": Family(_qwen3_5_moe, _QWEN3_5_MOE_NAMES, _QWEN3_5_QUIRKS),
}

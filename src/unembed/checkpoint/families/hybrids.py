"""Hybrid families, in which most blocks have a recurrent mixer in place of attention."""

import math
from dataclasses import replace

from unembed.checkpoint.config import Config
from unembed.checkpoint.families.family import (
    LLAMA_NAMES,
    Family,
    exact_quotient,
    llama_spec,
    norms_minus_one,
    replace_in_layers,
)
from unembed.checkpoint.spec import DeltaNet, Mixer, ShortConv, Spec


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
_QWEN3_5_NAMES = LLAMA_NAMES | {
    "delta_in": "linear_attn.in_proj_qkv linear_attn.in_proj_z linear_attn.in_proj_b linear_attn.in_proj_a",
    "conv": "linear_attn.conv1d",
    "delta.log_rate": "linear_attn.A_log",
    "delta.step_bias": "linear_attn.dt_bias",
    "delta_norm": "linear_attn.norm",
    "delta_out": "linear_attn.out_proj",
}
FAMILIES = {
    "lfm2": Family(_lfm2, _LFM2_NAMES),
    "qwen3_5_text": Family(_qwen3_5, _QWEN3_5_NAMES, norms_minus_one(LLAMA_NAMES) | {"qkv": "gate_by_head"}),
}

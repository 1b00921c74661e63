"""Llama, and the families that differ from it in a few settings."""

from dataclasses import replace

from unembed.checkpoint.config import Config
from unembed.checkpoint.families.family import (
    LLAMA_NAMES,
    POST_NORM_NAMES,
    Family,
    attention_bias,
    in_layers,
    rotary,
    sliding,
)
from unembed.checkpoint.rope import rope_section
from unembed.checkpoint.spec import Spec


def _llama(config: Config) -> Spec:
    return replace(attention_bias(config, rotary(config)), mlp_bias=config.flag("mlp_bias"), llama_tokenizer=True)


def _mistral(config: Config) -> Spec:
    spec = rotary(config)
    return sliding(config, spec, [True] * len(spec.layers))


def _qwen_windows(config: Config, spec: Spec) -> Spec:
    if not config.flag("use_sliding_window"):
        return spec
    first = config.size("max_window_layers", 28, least=0)
    return sliding(config, spec, [i >= first for i in range(len(spec.layers))])


def _qwen2(config: Config) -> Spec:
    return replace(_qwen_windows(config, rotary(config)), qkv_bias=True)


def _qwen3(config: Config) -> Spec:
    return replace(_qwen_windows(config, attention_bias(config, rotary(config, head_dim=128))), qk_norm="head")


def _qwen3_vl(config: Config) -> Spec:
    """It has three axes of positions, which for text are all the same."""
    return replace(attention_bias(config, rotary(config, theta=5e5, head_dim=128)), qk_norm="head")


def _phi3(config: Config) -> Spec:
    section = rope_section(config)
    if section.get("rope_type", section.get("type")) in ("su", "yarn"):  # in this family, older names for LongRoPE
        config = config.updated(rope_scaling=section.values | {"rope_type": "longrope"})
    config = Config({"original_max_position_embeddings": 4096} | config.values)
    spec = rotary(config, eps=1e-5, share=1.0)
    if any(layer.rope and layer.rope.scaling not in ("default", "longrope") for layer in spec.attentions.values()):
        config.unsupported("rope_scaling", "Phi-3's only scaling is LongRoPE.")
    return sliding(config, spec, [True] * len(spec.layers), window=None)


def _olmo2(config: Config) -> Spec:
    return replace(attention_bias(config, rotary(config, eps=1e-5)), pre_norm=False, post_norm=True, qk_norm="all")


def _smollm3(config: Config) -> Spec:
    spec = attention_bias(config, rotary(config, theta=2e6, tied=True))
    interval = config.size("no_rope_layer_interval", 4)
    rotates = config.per_layer("no_rope_layers", (0, 1), [(i + 1) % interval != 0 for i in range(len(spec.layers))])
    still = [not on for on in rotates]
    spec = replace(in_layers(spec, still, rope=None), mlp_bias=config.flag("mlp_bias"))
    return sliding(config, spec, [config.flag("use_sliding_window") and each for each in still], window=None)


def _granite(config: Config) -> Spec:
    return replace(
        in_layers(_llama(config), scale=config.number("attention_multiplier", 1.0)),
        embed_scale=config.number("embedding_multiplier", 1.0),
        residual_scale=config.number("residual_multiplier", 1.0),
        logit_scale=1 / config.number("logits_scaling", 1.0),
        llama_tokenizer=False,
    )


def _granite4(config: Config) -> Spec:
    """Those of its models that have neither Mamba layers nor experts."""
    spec = _granite(config)
    kinds = config.get("layer_types")
    if not isinstance(kinds, list) or any(kind not in ("attention", "full_attention") for kind in kinds):
        config.unsupported("layer_types", "Mamba layers aren't: use a Granite 4 model without an h in its name.")
    if config.get("num_local_experts", 8) != 0:
        config.unsupported("num_local_experts", "Use a Granite 4 model without experts.")
    if config.get("position_embedding_type") != "rope":
        spec = in_layers(spec, rope=None)
    return replace(spec, mlp_widths=(config.size("shared_intermediate_size", 1024),) * len(spec.layers))


FAMILIES = {
    "llama": Family(_llama, LLAMA_NAMES),
    "mistral": Family(_mistral, LLAMA_NAMES),
    "qwen2": Family(_qwen2, LLAMA_NAMES),
    "qwen3": Family(_qwen3, LLAMA_NAMES),
    "qwen3_vl_text": Family(_qwen3_vl, LLAMA_NAMES),
    "smollm3": Family(_smollm3, LLAMA_NAMES),
    "phi3": Family(_phi3, LLAMA_NAMES | {"qkv": "self_attn.qkv_proj", "up": "mlp.gate_up_proj"}),
    "olmo2": Family(_olmo2, POST_NORM_NAMES),
    "granite": Family(_granite, LLAMA_NAMES),
    "granitemoehybrid": Family(
        _granite4, LLAMA_NAMES | {"up": "shared_mlp.input_linear", "down": "shared_mlp.output_linear"}
    ),
}

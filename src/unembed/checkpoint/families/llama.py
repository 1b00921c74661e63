"""Llama, and the families that differ from it in a few settings."""

from dataclasses import replace

from unembed.checkpoint.config import Config
from unembed.checkpoint.families.family import (
    LLAMA_NAMES,
    MOE_NAMES,
    POST_NORM_NAMES,
    Family,
    llama_spec,
    replace_in_layers,
    with_experts,
    with_full_attention_rope,
    with_sliding_rope,
    with_sliding_window,
)
from unembed.checkpoint.rope import rope_section
from unembed.checkpoint.spec import Spec


def _llama(config: Config) -> Spec:
    return replace(llama_spec(config), mlp_bias=config.flag("mlp_bias"), llama_tokenizer=True)


def _mistral(config: Config) -> Spec:
    spec = llama_spec(config, attention_bias=None)
    return with_sliding_window(config, spec, [True] * len(spec.layers))


def _ministral3(config: Config) -> Spec:
    """Ministral 3 is Mistral with queries that grow with the position, as Llama 4's do."""
    config = config.with_defaults(num_key_value_heads=8)
    section = rope_section(config)
    spec = llama_spec(config, eps=1e-5, attention_bias=None, head_dim=128)
    rope = spec.attentions[0].rope
    assert rope
    beta = 0.0 if section.get("llama_4_scaling_beta") == 0 else section.number("llama_4_scaling_beta")
    rope = replace(rope, query_beta=beta, trained_positions=section.size("original_max_position_embeddings"))
    return with_sliding_window(config, replace_in_layers(spec, rope=rope), [True] * len(spec.layers), window=None)


def _qwen_windows(config: Config, spec: Spec) -> Spec:
    if not config.flag("use_sliding_window"):
        return spec
    first = config.size("max_window_layers", 28, minimum=0)
    return with_sliding_window(config, spec, [i >= first for i in range(len(spec.layers))])


def _qwen2(config: Config) -> Spec:
    return replace(_qwen_windows(config, llama_spec(config, attention_bias=None)), qkv_bias=True)


def _qwen3(config: Config) -> Spec:
    return replace(_qwen_windows(config, llama_spec(config, head_dim=128)), qk_norm="head")


def _qwen3_vl(config: Config) -> Spec:
    """Qwen3-VL's M-RoPE has three position axes, which are equal for text, so it reduces to ordinary RoPE."""
    return replace(llama_spec(config, theta=5e5, head_dim=128), qk_norm="head")


def _qwen3_moe(config: Config) -> Spec:
    spec = replace(llama_spec(config.with_defaults(num_key_value_heads=4)), qk_norm="head")
    blocks = range(len(spec.layers))
    if config.flag("use_sliding_window"):
        spec = with_sliding_window(config.updated(layer_types=None), spec, [True] * len(blocks))
    dense, step = config.get("mlp_only_layers", []), config.size("decoder_sparse_step", 1)
    if not isinstance(dense, list):
        config.invalid("mlp_only_layers", "a list of layers")
    sparse = [block for block in blocks if block not in dense and (block + 1) % step == 0]
    width = config.size("moe_intermediate_size")
    return with_experts(config, spec, width=width, blocks=sparse, normalized=config.flag("norm_topk_prob"))


def _phi3(config: Config) -> Spec:
    section = rope_section(config)
    if section.get("rope_type", section.get("type")) in ("su", "yarn"):  # These are Phi-3's old names for LongRoPE.
        config = config.updated(rope_scaling=section.values | {"rope_type": "longrope"})
    config = config.updated(**{"original_max_position_embeddings": 4096} | config.values)
    spec = llama_spec(config, eps=1e-5, rotary_fraction=1.0, attention_bias=None)
    if any(layer.rope and layer.rope.scaling not in ("default", "longrope") for layer in spec.attentions.values()):
        config.unsupported("rope_scaling", "Phi-3's only scaling is LongRoPE.")
    return with_sliding_window(config, spec, [True] * len(spec.layers), window=None)


def _olmo2(config: Config) -> Spec:
    return replace(llama_spec(config, eps=1e-5), pre_norm=False, post_norm=True, qk_norm="all")


def _olmo3(config: Config) -> Spec:
    """OLMo 3 is OLMo 2 with a sliding window in three of every four layers. RoPE scaling applies only to the rest."""
    if not all(isinstance(value, dict | None) for value in config.section("rope_parameters").values.values()):
        config.invalid("rope_parameters", "an object with the keys full_attention and sliding_attention")
    config = config.with_defaults(rope_theta=5e5)
    spec = _olmo2(with_full_attention_rope(config))
    spec = with_sliding_window(config, spec, [(i + 1) % 4 != 0 for i in range(len(spec.layers))])
    return with_sliding_rope(config, spec, config.number("rope_theta"))


def _olmoe(config: Config) -> Spec:
    config.forbid("clip_qkv")
    spec = replace(llama_spec(config, eps=1e-5), qk_norm="all")
    return with_experts(config, spec, width=spec.mlp_widths[0], normalized=config.flag("norm_topk_prob"))


def _smollm3(config: Config) -> Spec:
    spec = llama_spec(config, theta=2e6, tied=True)
    interval = config.size("no_rope_layer_interval", 4)
    rotates = config.per_layer("no_rope_layers", (0, 1), [(i + 1) % interval != 0 for i in range(len(spec.layers))])
    no_rope = [not on for on in rotates]
    spec = replace(replace_in_layers(spec, no_rope, rope=None), mlp_bias=config.flag("mlp_bias"))
    is_sliding = [config.flag("use_sliding_window") and each for each in no_rope]
    return with_sliding_window(config, spec, is_sliding, window=None)


def _granite(config: Config) -> Spec:
    return replace(
        replace_in_layers(_llama(config), scale=config.number("attention_multiplier", 1.0)),
        embed_scale=config.number("embedding_multiplier", 1.0),
        residual_scale=config.number("residual_multiplier", 1.0),
        logit_scale=1 / config.number("logits_scaling", 1.0),
        llama_tokenizer=False,
    )


def _granite_moe(config: Config) -> Spec:
    spec = replace(_granite(config), mlp_bias=False)
    shared_width = config.size("shared_intermediate_size", 0, minimum=0)
    return with_experts(config, spec, width=spec.mlp_widths[0], shared_width=shared_width)


def _granite4(config: Config) -> Spec:
    """Read a Granite 4 config, and reject one that has Mamba layers."""
    config = config.with_defaults(shared_intermediate_size=1024)
    kinds = config.get("layer_types")
    if not isinstance(kinds, list) or any(kind not in ("attention", "full_attention") for kind in kinds):
        config.unsupported("layer_types", "Mamba layers can't be run: use a Granite 4 model without an h in its name.")
    if config.get("num_local_experts") == 0:
        spec = _granite(config.updated(intermediate_size=config.size("shared_intermediate_size")))
    else:
        spec = _granite_moe(config)
    return spec if config.get("position_embedding_type") == "rope" else replace_in_layers(spec, rope=None)


_GRANITE_MOE_NAMES = LLAMA_NAMES | {
    "up": "shared_mlp.input_linear",
    "down": "shared_mlp.output_linear",
    "router": "block_sparse_moe.router",
    "experts_up": "block_sparse_moe.input_linear.weight | block_sparse_moe.experts.gate_up_proj",
    "experts_down": "block_sparse_moe.output_linear.weight | block_sparse_moe.experts.down_proj",
}
_GRANITE_MOE_ALIASES = {"router.layer": "router"}
FAMILIES = {
    "llama": Family(_llama, LLAMA_NAMES),
    "mistral": Family(_mistral, LLAMA_NAMES),
    "ministral3": Family(_ministral3, LLAMA_NAMES),
    "qwen2": Family(_qwen2, LLAMA_NAMES),
    "qwen3": Family(_qwen3, LLAMA_NAMES),
    "qwen3_moe": Family(_qwen3_moe, MOE_NAMES),
    "qwen3_vl_text": Family(_qwen3_vl, LLAMA_NAMES),
    "smollm3": Family(_smollm3, LLAMA_NAMES),
    "phi3": Family(_phi3, LLAMA_NAMES | {"qkv": "self_attn.qkv_proj", "up": "mlp.gate_up_proj"}),
    "olmo2": Family(_olmo2, POST_NORM_NAMES),
    "olmo3": Family(_olmo3, POST_NORM_NAMES),
    "olmoe": Family(_olmoe, MOE_NAMES),
    "granite": Family(_granite, LLAMA_NAMES),
    "granitemoe": Family(_granite_moe, _GRANITE_MOE_NAMES, aliases=_GRANITE_MOE_ALIASES),
    "granitemoeshared": Family(_granite_moe, _GRANITE_MOE_NAMES, aliases=_GRANITE_MOE_ALIASES),
    "granitemoehybrid": Family(_granite4, _GRANITE_MOE_NAMES, aliases=_GRANITE_MOE_ALIASES),
}

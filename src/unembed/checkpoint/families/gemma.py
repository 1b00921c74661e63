"""The four generations of Gemma."""

from dataclasses import replace

from unembed.checkpoint.config import Config
from unembed.checkpoint.families.family import (
    LLAMA_NAMES,
    POST_NORM_NAMES,
    Family,
    activation,
    exact_quotient,
    llama_spec,
    norms_minus_one,
    replace_in_layers,
    with_experts,
    with_full_attention_rope,
    with_sliding_rope,
    with_sliding_window,
)
from unembed.checkpoint.rope import read_rope
from unembed.checkpoint.spec import AttentionSpec, Spec

_LAYER_TYPES = ("full_attention", "sliding_attention")
_GEMMA4_ROPES = {
    "sliding_attention": {"rope_theta": 1e4},
    "full_attention": {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1e6},
}


def _soft_cap(config: Config, key: str, default: float | None = None) -> float:
    """Read a soft cap, and return 0 for a null one, which turns it off."""
    return 0.0 if config.values.get(key, default) is None else config.number(key, default)


def _gemma_spec(config: Config, activation_key: str, theta: float = 1e4) -> Spec:
    spec = llama_spec(config.updated(hidden_act=None), theta=theta, tied=True, head_dim=256)
    function = activation(config, activation_key, "gelu_pytorch_tanh")
    return replace(spec, activation=function, embed_scale=spec.width**0.5, needs_bos=True)


def _gemma(config: Config) -> Spec:
    """The first Gemma's configs say `gelu`, but the model was trained with the tanh approximation."""
    spec = _gemma_spec(config, "hidden_act")
    return replace(spec, activation="gelu_tanh") if spec.activation == "gelu" else spec


def _gemma2(config: Config) -> Spec:
    spec = _gemma_spec(config, "hidden_activation")
    spec = with_sliding_window(config, spec, [i % 2 == 0 for i in range(len(spec.layers))])
    scale = config.number("query_pre_attn_scalar", 256) ** -0.5
    spec = replace_in_layers(spec, scale=scale, cap=_soft_cap(config, "attn_logit_softcapping", 50.0))
    return replace(spec, post_norm=True, logit_cap=_soft_cap(config, "final_logit_softcapping", 30.0))


def _gemma3(config: Config) -> Spec:
    config.forbid("attn_logit_softcapping")
    # Inside a multimodal config, the text model's section omits every setting that has its default value.
    config = config.with_defaults(
        vocab_size=262_208, num_attention_heads=8, num_key_value_heads=4, max_position_embeddings=131_072
    )
    spec = _gemma_spec(with_full_attention_rope(config), "hidden_activation", 1e6)
    pattern = config.size("sliding_window_pattern", 6)
    spec = with_sliding_window(config, spec, [(i + 1) % pattern != 0 for i in range(len(spec.layers))])
    spec = with_sliding_rope(config, spec, config.number("rope_local_base_freq", 1e4))
    spec = replace_in_layers(spec, scale=config.number("query_pre_attn_scalar", 256) ** -0.5)
    return replace(spec, post_norm=True, qk_norm="head", logit_cap=_soft_cap(config, "final_logit_softcapping"))


def _gemma4_layer_config(config: Config, block: int, is_sliding: bool) -> Config:
    """Return the config with one block's own sizes. Older files give one set for all full-attention blocks."""
    if "per_layer_config" in config.values:
        by_block = config.section("per_layer_config")
        keys = [key for key in by_block.values if key.lstrip("0") == str(block or "")]
        overrides = by_block.section(keys[0]).values if keys else {}
        if overrides.keys() - {"head_dim", "num_key_value_heads"}:
            config.unsupported("per_layer_config", "Only `head_dim` and `num_key_value_heads` may differ by layer.")
        return config.updated(**overrides)
    if is_sliding:
        return config
    overrides = {"head_dim": config.size("global_head_dim", 512)}
    if config.flag("attention_k_eq_v") and config.get("num_global_key_value_heads"):
        overrides["num_key_value_heads"] = config.size("num_global_key_value_heads")
    return config.updated(**overrides)


def _gemma4_attention(config: Config, block: int, is_sliding: bool) -> AttentionSpec:
    sizes = _gemma4_layer_config(config, block, is_sliding)
    exact_quotient(sizes, "num_attention_heads", "num_key_value_heads")
    head_dim = sizes.size("head_dim", 256)
    return AttentionSpec(
        heads=sizes.size("num_attention_heads"),
        kv_heads=sizes.size("num_key_value_heads"),
        head_dim=head_dim,
        scale=1.0,
        rope=read_rope(config, config.section("rope_parameters").section(_LAYER_TYPES[is_sliding]), head_dim, 1e4),
        window=config.size("sliding_window", 512) if is_sliding else 0,
        keys_as_values=config.flag("attention_k_eq_v") and not is_sliding,
    )


def _with_shared_kv(config: Config, layers: list[AttentionSpec], first_shared: int) -> list[AttentionSpec]:
    """Make each block from `first_shared` on read the KV cache of the last earlier block of its own kind."""
    last_of_kind = {layer: block for block, layer in enumerate(layers[:first_shared])}
    if any(layer not in last_of_kind for layer in layers):
        config.invalid("num_kv_shared_layers", "small enough to leave a layer of each kind with keys of its own")
    return layers[:first_shared] + [replace(layer, source=last_of_kind[layer]) for layer in layers[first_shared:]]


def _gemma4(config: Config) -> Spec:
    if config.get("use_bidirectional_attention") == "vision":  # This affects only an image's tokens.
        config = config.updated(use_bidirectional_attention=None)
    config = config.with_defaults(rope_parameters=_GEMMA4_ROPES, num_key_value_heads=4)
    spec = _gemma_spec(config.updated(rope_parameters=None), "hidden_activation")
    count = len(spec.layers)
    is_sliding = config.per_layer("layer_types", _LAYER_TYPES, [(i + 1) % 6 != 0 for i in range(count)])
    is_sliding[-1] = False  # Transformers forces this, whatever the config says.
    layers = [_gemma4_attention(config, block, is_sliding[block]) for block in range(count)]
    first_shared = count - config.size("num_kv_shared_layers", 0, minimum=0, maximum=count)
    mlp_width = spec.mlp_widths[0]
    shared_mlp_width = 2 * mlp_width if config.flag("use_double_wide_mlp") else mlp_width
    layer_input_width = config.size("hidden_size_per_layer_input", 256, minimum=0)
    if layer_input_width and config.size("vocab_size_per_layer_input", 262_144) != spec.vocab:
        config.invalid("vocab_size_per_layer_input", "the same as `vocab_size`")
    spec = replace(
        spec,
        layers=tuple(_with_shared_kv(config, layers, first_shared)),
        mlp_widths=tuple(mlp_width if block < first_shared else shared_mlp_width for block in range(count)),
        post_norm=True,
        qk_norm="head",
        value_norm=True,
        logit_cap=_soft_cap(config, "final_logit_softcapping"),
        layer_input_width=layer_input_width,
        stream_gains=True,
    )
    if not config.flag("enable_moe_block"):
        return spec
    width = config.size("moe_intermediate_size")
    mixture = with_experts(config, spec, width=width, chosen_key="top_k_experts", gains=True, own_norms=True)
    return replace(spec, experts=mixture.experts)  # Every MLP stays, as its block's shared expert.


def _gemma4_unified(config: Config) -> Spec:
    """The unified model's text part is Gemma 4 without per-layer embeddings."""
    return _gemma4(config.updated(hidden_size_per_layer_input=0).with_defaults(sliding_window=1024))


_GEMMA4_NAMES = POST_NORM_NAMES | {
    "layer_embed": "embed_tokens_per_layer",
    "layer_project": "per_layer_model_projection",
    "layer_norm": "per_layer_projection_norm",
    "input_gate": "per_layer_input_gate",
    "input_out": "per_layer_projection",
    "input_post_norm": "post_per_layer_input_norm",
    "gain.weight": "layer_scalar",
    "router_norm.weight": "router.scale",
    "router": "router.proj",
    "gating.gains": "router.per_expert_scale",
    "experts_norm": "pre_feedforward_layernorm_2",
    "experts_up": "experts.gate_up_proj",
    "experts_down": "experts.down_proj",
    "experts_post_norm": "post_feedforward_layernorm_2",
    "shared_post_norm": "post_feedforward_layernorm_1",
}
FAMILIES = {
    "gemma": Family(_gemma, LLAMA_NAMES, norms_minus_one(LLAMA_NAMES)),
    "gemma2": Family(_gemma2, POST_NORM_NAMES, norms_minus_one(POST_NORM_NAMES)),
    "gemma3_text": Family(_gemma3, POST_NORM_NAMES, norms_minus_one(POST_NORM_NAMES)),
    "gemma4_text": Family(_gemma4, _GEMMA4_NAMES),
    "gemma4_unified_text": Family(_gemma4_unified, _GEMMA4_NAMES),
}

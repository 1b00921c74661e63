"""The families with LayerNorm, biases and an MLP without a gate."""

from dataclasses import replace

from unembed.checkpoint.config import Config
from unembed.checkpoint.families.family import (
    LLAMA_NAMES,
    MAX_LAYERS,
    Family,
    activation,
    exact_quotient,
    llama_spec,
    replace_in_layers,
)
from unembed.checkpoint.spec import AttentionSpec, Spec


def _with_layer_norms(config: Config, spec: Spec, default_activation: str) -> Spec:
    return replace(
        spec,
        activation=activation(config, "hidden_act", default_activation),
        eps=config.number("layer_norm_eps", 1e-5),
        layer_norm=True,
        gated=False,
        mlp_bias=True,
        gpt2_tokenizer=True,
    )


def _gpt_neox(config: Config) -> Spec:
    theta, fraction = config.number("rotary_emb_base", 1e4), config.number("rotary_pct", 0.25)
    spec = llama_spec(config, theta=theta, rotary_fraction=fraction, attention_bias=True)
    spec = _with_layer_norms(config, spec, "gelu")
    return replace(spec, parallel=config.flag("use_parallel_residual", True))


def _phi(config: Config) -> Spec:
    spec = _with_layer_norms(config, llama_spec(config, rotary_fraction=0.5, attention_bias=None), "gelu_new")
    spec = replace(spec, parallel=True, qkv_bias=True, out_bias=True, head_bias=True)
    return replace(spec, qk_norm="head") if config.flag("qk_layernorm") else spec


def _gpt2_spec(config: Config, positions: str, width: str, heads: str, mlp_width: str, layers: str) -> Spec:
    """Read a GPT-2-style config. The strings are the family's config keys for these sizes."""
    head_dim = exact_quotient(config, width, heads)
    count = config.size(layers, maximum=MAX_LAYERS)
    return Spec(
        family=config.get("model_type"),
        vocab=config.size("vocab_size"),
        max_positions=config.size(positions),
        width=config.size(width),
        layers=(AttentionSpec(config.size(heads), config.size(heads), head_dim, head_dim**-0.5),) * count,
        mlp_widths=(config.size(mlp_width, 4 * config.size(width)),) * count,
        activation=activation(config, "activation_function", "gelu_new"),
        eps=config.number("layer_norm_epsilon", 1e-5),
        tied=config.flag("tie_word_embeddings", True),
        layer_norm=True,
        gated=False,
        learned_positions=True,
        qkv_bias=True,
        out_bias=True,
        mlp_bias=True,
        gpt2_tokenizer=True,
    )


def _gpt2(config: Config) -> Spec:
    config.forbid("add_cross_attention")
    spec = _gpt2_spec(config, "n_positions", "n_embd", "n_head", "n_inner", "n_layer")
    if not config.flag("scale_attn_weights", True):
        spec = replace_in_layers(spec, scale=1.0)
    if config.flag("scale_attn_by_inverse_layer_idx"):
        layers = (replace(layer, scale=layer.scale / (i + 1)) for i, layer in spec.attentions.items())
        spec = replace(spec, layers=tuple(layers))
    return spec


def _gpt_neo(config: Config) -> Spec:
    spec = _gpt2_spec(config, "max_position_embeddings", "hidden_size", "num_heads", "intermediate_size", "num_layers")
    count = len(spec.layers)
    try:
        runs = config.get("attention_types", [[["global", "local"], 12]])
        kinds = [kind for pattern, repeats in runs for kind in pattern * min(repeats, count)]
    except TypeError, ValueError:
        config.invalid("attention_types", "a list of [pattern, repeats] pairs")
    local = Config({"attention_types": kinds}).per_layer("attention_types", ("global", "local"), [False] * count)
    spec = replace_in_layers(replace_in_layers(spec, scale=1.0), local, window=config.size("window_size", 256))
    return replace(spec, qkv_bias=False)


def _opt(config: Config) -> Spec:
    config.forbid("_remove_final_layer_norm")
    spec = _gpt2_spec(
        config, "max_position_embeddings", "hidden_size", "num_attention_heads", "ffn_dim", "num_hidden_layers"
    )
    for key in ("do_layer_norm_before", "layer_norm_elementwise_affine"):
        if not config.flag(key, True):
            config.unsupported(key, "Of the OPT models, only the 350M is built so.")
    if config.size("word_embed_proj_dim", spec.width) != spec.width:
        config.unsupported("word_embed_proj_dim", "Of the OPT models, only the 350M is built so.")
    bias = config.flag("enable_bias", True)
    return replace(
        spec, activation=activation(config, "activation_function", "relu"), qkv_bias=bias, out_bias=bias, mlp_bias=bias
    )


_NEOX_NAMES = LLAMA_NAMES | {
    "embed": "embed_in",
    "norm": "final_layer_norm",
    "head": "embed_out",
    "qkv": "attention.query_key_value",
    "out": "attention.dense",
    "up": "mlp.dense_h_to_4h",
    "down": "mlp.dense_4h_to_h",
}
_PHI_NAMES = LLAMA_NAMES | {
    "norm": "final_layernorm",
    "q_norm": "self_attn.q_layernorm",
    "k_norm": "self_attn.k_layernorm",
    "out": "self_attn.dense",
    "mlp_norm": "input_layernorm",
    "up": "mlp.fc1",
    "down": "mlp.fc2",
}
_OPT_NAMES = LLAMA_NAMES | {
    "positions": "embed_positions",
    "norm": "final_layer_norm",
    "attn_norm": "self_attn_layer_norm",
    "out": "self_attn.out_proj",
    "mlp_norm": "final_layer_norm",
    "up": "fc1",
    "down": "fc2",
}
_GPT2_NAMES = {
    "embed": "wte",
    "positions": "wpe",
    "norm": "ln_f",
    "head": "lm_head",
    "attn_norm": "ln_1",
    "qkv": "attn.c_attn",
    "out": "attn.c_proj",
    "mlp_norm": "ln_2",
    "up": "mlp.c_fc",
    "down": "mlp.c_proj",
}
_NEO_NAMES = _GPT2_NAMES | {
    "qkv": "attn.attention.q_proj attn.attention.k_proj attn.attention.v_proj",
    "out": "attn.attention.out_proj",
}
FAMILIES = {
    "gpt2": Family(_gpt2, _GPT2_NAMES, dict.fromkeys(("qkv", "out", "up", "down"), "transposed"), blocks="h"),
    "gpt_neo": Family(_gpt_neo, _NEO_NAMES, blocks="h"),
    "gpt_neox": Family(_gpt_neox, _NEOX_NAMES, {"qkv": "qkv_by_head"}),
    "phi": Family(_phi, _PHI_NAMES),
    "opt": Family(_opt, _OPT_NAMES, {"positions": "after_two"}),
}

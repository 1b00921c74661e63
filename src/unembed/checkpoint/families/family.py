"""The declaration of a model family, and the helpers that translate its config."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from unembed.checkpoint.config import Config
from unembed.checkpoint.rope import read_rope, rope_section
from unembed.checkpoint.spec import ActivationName, AttentionSpec, ExpertsSpec, Quirk, Spec

MAX_LAYERS = 1024
MAX_EXPERTS = 1024
_ACTIVATIONS: dict[str, ActivationName] = {
    "silu": "silu",
    "swish": "silu",
    "gelu": "gelu",
    "gelu_new": "gelu_tanh",
    "gelu_fast": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
    "relu": "relu",
}
LLAMA_NAMES = {
    "embed": "embed_tokens",
    "norm": "norm",
    "head": "lm_head",
    "attn_norm": "input_layernorm",
    "qkv": "self_attn.q_proj self_attn.k_proj self_attn.v_proj",
    "q_norm": "self_attn.q_norm",
    "k_norm": "self_attn.k_norm",
    "out": "self_attn.o_proj",
    "mlp_norm": "post_attention_layernorm",
    "up": "mlp.gate_proj mlp.up_proj",
    "down": "mlp.down_proj",
}
POST_NORM_NAMES = LLAMA_NAMES | {
    "attn_post_norm": "post_attention_layernorm",
    "mlp_norm": "pre_feedforward_layernorm",
    "mlp_post_norm": "post_feedforward_layernorm",
}
MOE_NAMES = LLAMA_NAMES | {
    "router": "mlp.gate",
    "experts_up": "mlp.experts.gate_up_proj | mlp.experts.*.gate_proj.weight mlp.experts.*.up_proj.weight",
    "experts_down": "mlp.experts.down_proj | mlp.experts.*.down_proj.weight",
}


@dataclass(frozen=True)
class Family:
    """A family has a function that translates its config, and the fields of its `TensorLayout`."""

    translate: Callable[[Config], Spec]
    names: dict[str, str]
    quirks: dict[str, Quirk] = field(default_factory=dict)
    blocks: str = "layers"
    aliases: dict[str, str] = field(default_factory=dict)


def norms_minus_one(names: dict[str, str]) -> dict[str, Quirk]:
    """Return the quirks of a family that stores each norm's weight less one, as Gemma does."""
    return {name: "minus_one" for name in names if "norm" in name}


def activation(config: Config, key: str, default: str) -> ActivationName:
    return _ACTIVATIONS.get(str(config.get(key, default))) or config.unsupported(key)


def exact_quotient(config: Config, whole: str, parts: str) -> int:
    """Divide the setting `whole` by the setting `parts`, and reject the config if there is a remainder."""
    if config.size(whole) % config.size(parts):
        config.invalid(parts, f"a divisor of `{whole}`")
    return config.size(whole) // config.size(parts)


def llama_spec(
    config: Config,
    *,
    eps: float = 1e-6,
    theta: float = 1e4,
    tied: bool = False,
    attention_bias: bool | None = False,
    head_dim: int | None = None,
    rotary_fraction: float | None = None,
) -> Spec:
    """Read a Llama-style config, which most families then vary. The keywords are the family's defaults.

    If `attention_bias` is None, the family has no such setting, and the config's is ignored.
    """
    config.forbid("rope_interleaved", "use_bidirectional_attention")
    heads = config.size("num_attention_heads")
    config = config.with_defaults(num_key_value_heads=heads)
    exact_quotient(config, "num_attention_heads", "num_key_value_heads")
    if not config.get("head_dim", head_dim):
        head_dim = exact_quotient(config, "hidden_size", "num_attention_heads")
    head_dim = config.size("head_dim", head_dim)
    rope = read_rope(config, rope_section(config), head_dim, config.number("rope_theta", theta), rotary_fraction)
    max_positions = config.size("max_position_embeddings")
    count = config.size("num_hidden_layers", maximum=MAX_LAYERS)
    has_bias = attention_bias is not None and config.flag("attention_bias", attention_bias)
    return Spec(
        family=config.get("model_type"),
        vocab=config.size("vocab_size"),
        max_positions=min(max_positions, rope.trained_positions) if rope.scaling == "longrope" else max_positions,
        width=config.size("hidden_size"),
        layers=(AttentionSpec(heads, config.size("num_key_value_heads"), head_dim, head_dim**-0.5, rope),) * count,
        mlp_widths=(config.size("intermediate_size"),) * count,
        activation=activation(config, "hidden_act", "silu"),
        eps=config.number("rms_norm_eps", eps),
        tied=config.flag("tie_word_embeddings", tied),
        qkv_bias=has_bias,
        out_bias=has_bias,
    )


def replace_in_layers(spec: Spec, selected: Sequence[bool] | None = None, **changes: Any) -> Spec:
    """Change fields of the AttentionSpec in the layers where `selected` is true, or by default in every layer."""
    layers = (replace(x, **changes) if selected is None or selected[i] else x for i, x in enumerate(spec.layers))
    return replace(spec, layers=tuple(layers))


def with_experts(
    config: Config,
    spec: Spec,
    *,
    width: int,
    shared_width: int = 0,
    blocks: Sequence[int] | None = None,
    chosen_key: str = "num_experts_per_tok",
    **routing: Any,
) -> Spec:
    """Put experts of this `width` in place of the MLP of these `blocks`, or by default of every block.

    `shared_width` is the shared expert's width, if there is one. `routing` has any further fields of `ExpertsSpec`.
    """
    count_key = "num_local_experts" if config.get("num_local_experts") else "num_experts"
    count = config.size(count_key, minimum=2, maximum=MAX_EXPERTS)
    blocks = range(len(spec.layers)) if blocks is None else blocks
    experts = ExpertsSpec(tuple(blocks), count, config.size(chosen_key, maximum=count), width, **routing)
    mlp_widths = tuple(shared_width if block in blocks else dense for block, dense in enumerate(spec.mlp_widths))
    return replace(spec, experts=experts, mlp_widths=mlp_widths) if blocks else spec


def with_sliding_window(config: Config, spec: Spec, default: list[bool], window: int | None = 4096) -> Spec:
    """Give a sliding window to the layers that `layer_types` marks or, without that setting, that `default` marks.

    `window` is the default size. If the config's `sliding_window` is null, no layer gets a window.
    """
    if config.values.get("sliding_window", window) is None:
        return spec
    size = config.size("sliding_window", window)
    is_sliding = config.per_layer("layer_types", ("full_attention", "sliding_attention"), default)
    return replace_in_layers(spec, is_sliding, window=size)


def with_full_attention_rope(config: Config) -> Config:
    """Where RoPE differs by layer type, return the config with only the full-attention layers' settings."""
    full = config.section("rope_parameters").section("full_attention").values | config.section("rope_scaling").values
    return config.updated(rope_scaling=None, rope_parameters=full)


def with_sliding_rope(config: Config, spec: Spec, theta: float) -> Spec:
    """Give the layers that have a sliding window their own RoPE settings, in which `theta` is the default."""
    section = config.section("rope_parameters").section("sliding_attention")
    rope = read_rope(config, section, spec.attentions[0].head_dim, theta)
    return replace_in_layers(spec, [layer.window > 0 for layer in spec.attentions.values()], rope=rope)

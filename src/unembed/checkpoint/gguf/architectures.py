"""Translate a GGUF file's metadata into a Spec, by way of the config.json that the model's family reads.

What the metadata leaves out, such as which layers have biases, is read off the tensors' names and shapes.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from unembed.checkpoint.config import Config
from unembed.checkpoint.families import read_spec
from unembed.checkpoint.families.family import MAX_LAYERS
from unembed.checkpoint.gguf.header import raise_damaged, read_float32
from unembed.checkpoint.gguf.model_file import ModelFile
from unembed.checkpoint.gguf.tensors import gguf_layout
from unembed.checkpoint.spec import AttentionSpec, Spec
from unembed.errors import CheckpointError

type Settings = dict[str, Any]


def _optional_number(model: ModelFile, key: str) -> float | None:
    """Return a number, or None if it is missing or 0, as Ollama writes for one that isn't set."""
    return model.settings.number(key) if model.settings.get(key) else None


def _optional_size(model: ModelFile, key: str) -> int | None:
    return model.settings.size(key) if model.settings.get(key) else None


def _blocks(model: ModelFile) -> range:
    """Return the blocks' numbers, without those at the end that only predict further tokens for speculation."""
    count = model.settings.size("block_count", maximum=MAX_LAYERS)
    return range(count - model.settings.size("nextn_predict_layers", 0, minimum=0, maximum=count - 1))


def _kv_heads(model: ModelFile) -> list[int]:
    """Return each block's number of key-value heads, which is 0 for a block without attention."""
    key, count = "attention.head_count_kv", len(_blocks(model))
    heads = model.settings.get(key, model.settings.size("attention.head_count"))
    heads = heads[:count] if isinstance(heads, list) else [heads] * count
    if len(heads) < count:
        model.settings.invalid(key, f"a number, or a list with one for each of {count} layers")
    return [model.settings.updated(**{key: each}).size(key, minimum=0) for each in heads]


def _layer_types(model: ModelFile, period: int) -> list[str]:
    """Return each block's kind. Unless the file says otherwise, every `period`th attends to all positions."""
    key = "attention.sliding_window_pattern"
    if isinstance(model.settings.get(key), list):
        slides = model.settings.per_layer(key, (False, True), [False for _ in _blocks(model)])
    else:
        period = model.settings.size(key, period)
        slides = [(block + 1) % period != 0 for block in _blocks(model)]
    recurrent = {"shortconv.conv.weight": "conv", "ssm_a": "linear_attention"}
    return [
        next(
            (kind for name, kind in recurrent.items() if f"blk.{block}.{name}" in model.tensors),
            "sliding_attention" if slides[block] else "full_attention",
        )
        for block in _blocks(model)
    ]


def _rope(model: ModelFile) -> Settings:
    factor = _optional_number(model, "rope.scaling.factor") or _optional_number(model, "rope.scale_linear")
    scaling = model.settings.get("rope.scaling.type") or "linear"
    rope = {
        "rope_type": scaling if factor and scaling != "none" else "default",
        "rope_theta": _optional_number(model, "rope.freq_base"),
        "factor": factor,
        "original_max_position_embeddings": _optional_size(model, "rope.scaling.original_context_length"),
        "beta_fast": _optional_number(model, "rope.scaling.yarn_beta_fast"),
        "beta_slow": _optional_number(model, "rope.scaling.yarn_beta_slow"),
        "truncate": model.settings.flag("rope.scaling.yarn_truncate", True),
        "mscale": 1.0,
        "mscale_all_dim": _optional_number(model, "rope.scaling.yarn_log_multiplier"),
        "attention_factor": _optional_number(model, "rope.scaling.yarn_attn_factor")
        or _optional_number(model, "rope.scaling.attn_factor"),
    }
    if short := model.tensors.get("rope_factors_short.weight"):
        rope |= {"rope_type": "longrope", "short_factor": read_float32(short)}
    return rope


def _common(model: ModelFile) -> Settings:
    """Return the settings that every family reads."""
    settings = model.settings
    width, heads = settings.size("embedding_length"), settings.size("attention.head_count")
    head_dim = _optional_size(model, "attention.key_length") or width // heads or 1
    return {
        "vocab_size": model.record("token_embd.weight").shape[0],
        "max_position_embeddings": settings.size("context_length"),
        "hidden_size": width,
        "intermediate_size": 1,  # Each block's own is read off its tensors later.
        "num_hidden_layers": len(_blocks(model)),
        "num_attention_heads": heads,
        "num_key_value_heads": max(_kv_heads(model)),
        "head_dim": head_dim,
        "partial_rotary_factor": (_optional_size(model, "rope.dimension_count") or head_dim) / head_dim,
        "rope_parameters": _rope(model),
        "rms_norm_eps": _optional_number(model, "attention.layer_norm_rms_epsilon"),
        "layer_norm_eps": _optional_number(model, "attention.layer_norm_epsilon"),
        "sliding_window": _optional_size(model, "attention.sliding_window"),
        "final_logit_softcapping": _optional_number(model, "final_logit_softcapping"),
        "tie_word_embeddings": "output.weight" not in model.tensors,
    }


def _experts(model: ModelFile) -> Settings:
    routed = [block for block in _blocks(model) if f"blk.{block}.ffn_gate_inp.weight" in model.tensors]
    if not routed:
        return {"num_local_experts": 0}
    width = model.record(f"blk.{routed[0]}.ffn_down_exps.weight").shape[-1]
    chosen = model.settings.size("expert_used_count")
    return {
        "num_local_experts": model.settings.size("expert_count"),
        "num_experts_per_tok": chosen,
        "intermediate_size": width,
        "moe_intermediate_size": width,
        "shared_expert_intermediate_size": 1,
        "mlp_only_layers": [block for block in _blocks(model) if block not in routed],
        "num_dense_layers": routed[0],
        "use_expert_bias": model.has("exp_probs_b.bias"),
        "norm_topk_prob": model.settings.flag("norm_top_k_prob", model.architecture != "olmoe"),
        "routed_scaling_factor": _optional_number(model, "expert_weights_scale"),
        "enable_moe_block": True,
        "top_k_experts": chosen,
    }


def _with_sliding_layers(model: ModelFile, common: Settings, period: int, theta: float | None) -> Settings:
    """Return the settings of a family whose sliding-window layers have unscaled RoPE, by default with `theta`."""
    sliding = {"rope_theta": _optional_number(model, "rope.freq_base_swa") or theta}
    return {
        "layer_types": _layer_types(model, period),
        "rope_parameters": {"full_attention": common["rope_parameters"], "sliding_attention": sliding},
    }


def _mistral3(model: ModelFile, common: Settings) -> Settings:
    if beta := _optional_number(model, "attention.temperature_scale"):
        rope = common["rope_parameters"] | {"llama_4_scaling_beta": beta}
        return {"model_type": "ministral3", "rope_parameters": rope}
    return {}


def _smollm3(model: ModelFile, common: Settings) -> Settings:
    return {"no_rope_layers": model.settings.get("attention.rope_pattern")}


def _phi3(model: ModelFile, common: Settings) -> Settings:
    rope = common["rope_parameters"]
    settings = {"original_max_position_embeddings": rope["original_max_position_embeddings"]}
    if factors := rope.get("short_factor"):  # Ollama's files say that whole heads are rotated, even for Phi-4-mini.
        settings["partial_rotary_factor"] = 2 * len(factors) / common["head_dim"]
    return settings


def _olmo(model: ModelFile, common: Settings) -> Settings:
    if not common["sliding_window"]:
        return {}
    return {"model_type": "olmo3"} | _with_sliding_layers(model, common, 4, common["rope_parameters"]["rope_theta"])


def _granite(model: ModelFile, common: Settings) -> Settings:
    settings = {
        "attention_multiplier": _optional_number(model, "attention.scale") or common["head_dim"] ** -0.5,
        "embedding_multiplier": _optional_number(model, "embedding_scale"),
        "residual_multiplier": _optional_number(model, "residual_scale"),
        "logits_scaling": _optional_number(model, "logit_scale"),
    }
    if not model.settings.get("ssm.conv_kernel"):  # Every Granite 4 file has this, even without Mamba layers.
        return settings
    return settings | {
        "model_type": "granitemoehybrid",
        "layer_types": ["attention" if heads else "mamba" for heads in _kv_heads(model)],
        "position_embedding_type": "rope" if model.settings.flag("rope.scaling.finetuned", True) else "nope",
    }


def _query_scalar(common: Settings, blocks_of_27b: int) -> Settings:
    """Gemma's files omit this setting. As in llama.cpp, the 27B models, where it differs, are known by their depth."""
    is_27b = common["num_hidden_layers"] == blocks_of_27b
    scalar = common["hidden_size"] / common["num_attention_heads"] if is_27b else common["head_dim"]
    return {"query_pre_attn_scalar": scalar}


def _gemma2(model: ModelFile, common: Settings) -> Settings:
    return _query_scalar(common, 46) | {
        "layer_types": _layer_types(model, 2),
        "sliding_window": common["sliding_window"] or 4096,
        "attn_logit_softcapping": _optional_number(model, "attn_logit_softcapping") or 50.0,
        "final_logit_softcapping": common["final_logit_softcapping"] or 30.0,
    }


def _gemma3(model: ModelFile, common: Settings) -> Settings:
    rope = common["rope_parameters"]
    is_from_ollama = model.has_encoders or model.settings.get("rope.local.freq_base") or not common["rms_norm_eps"]
    if is_from_ollama and common["max_position_embeddings"] >= 131_072 and not rope["factor"]:
        rope = rope | {"rope_type": "linear", "factor": 8.0}  # Ollama's files omit the scaling of 4B and larger.
    return _query_scalar(common, 62) | _with_sliding_layers(model, common | {"rope_parameters": rope}, 6, 1e4)


def _gemma4(model: ModelFile, common: Settings) -> Settings:
    settings = _with_sliding_layers(model, common, 6, 1e4)
    head_dims = {
        "full_attention": common["head_dim"],
        "sliding_attention": model.settings.size("attention.key_length_swa"),
    }
    layers = list(enumerate(zip(settings["layer_types"], _kv_heads(model), strict=True)))
    full = next((block for block, (kind, _) in layers if kind == "full_attention"), 0)
    return settings | {
        "per_layer_config": {
            str(block): {"head_dim": head_dims.get(kind), "num_key_value_heads": heads}
            for block, (kind, heads) in layers
        },
        "attention_k_eq_v": f"blk.{full}.attn_k.weight" in model.tensors
        and f"blk.{full}.attn_v.weight" not in model.tensors,
        "num_kv_shared_layers": _optional_size(model, "attention.shared_kv_layers"),
        "hidden_size_per_layer_input": _optional_size(model, "embedding_length_per_layer_input") or 0,
        "vocab_size_per_layer_input": common["vocab_size"],
    }


def _convolutions(model: ModelFile, common: Settings) -> Settings:
    return {
        "norm_eps": common["rms_norm_eps"],
        "conv_L_cache": model.settings.size("shortconv.l_cache"),
        "conv_bias": model.has("shortconv.conv.bias"),
    }


def _lfm2(model: ModelFile, common: Settings) -> Settings:
    model.settings.forbid("attention.sliding_window")
    return _convolutions(model, common) | {"layer_types": _layer_types(model, 1), "block_auto_adjust_ff_dim": False}


def _lfm3(model: ModelFile, common: Settings) -> Settings:
    parts = {"use_attention_gate": "attn_gate.weight", "use_sandwich_norm": "post_ffw_norm.weight"}
    switches = {key: model.has(name) for key, name in parts.items()}
    return _convolutions(model, common) | _with_sliding_layers(model, common, 1, 1e4) | switches


def _qwen3_5(model: ModelFile, common: Settings) -> Settings:
    size = model.settings.size
    return {
        "layer_types": _layer_types(model, 1),
        "linear_conv_kernel_dim": size("ssm.conv_kernel"),
        "linear_num_key_heads": size("ssm.group_count"),
        "linear_key_head_dim": size("ssm.state_size"),
        "linear_num_value_heads": size("ssm.time_step_rank"),
        "linear_value_head_dim": size("ssm.inner_size") // size("ssm.time_step_rank"),
    }


def _gpt2(model: ModelFile, common: Settings) -> Settings:
    keys = {
        "n_positions": "max_position_embeddings",
        "n_embd": "hidden_size",
        "n_head": "num_attention_heads",
        "n_layer": "num_hidden_layers",
        "layer_norm_epsilon": "layer_norm_eps",
    }
    return {key: common[usual] for key, usual in keys.items()}


def _gpt_neox(model: ModelFile, common: Settings) -> Settings:
    return {"use_parallel_residual": model.settings.flag("use_parallel_residual", True)}


# Each of llama.cpp's architectures has its usual family, and may have a function that adds to the common settings.
ARCHITECTURES: dict[str, tuple[str, Callable[[ModelFile, Settings], Settings] | None]] = {
    "llama": ("llama", None),
    "mistral3": ("mistral", _mistral3),
    "smollm3": ("smollm3", _smollm3),
    "qwen2": ("qwen2", None),
    "qwen3": ("qwen3", None),
    "qwen3vl": ("qwen3_vl_text", None),
    "qwen3moe": ("qwen3_moe", None),
    "qwen35": ("qwen3_5_text", _qwen3_5),
    "qwen35moe": ("qwen3_5_moe_text", _qwen3_5),
    "gemma": ("gemma", None),
    "gemma2": ("gemma2", _gemma2),
    "gemma3": ("gemma3_text", _gemma3),
    "gemma4": ("gemma4_text", _gemma4),
    "phi2": ("phi", None),
    "phi3": ("phi3", _phi3),
    "olmo2": ("olmo2", _olmo),
    "olmo3": ("olmo2", _olmo),  # Only Ollama has this name.
    "olmoe": ("olmoe", None),
    "granite": ("granite", _granite),
    "granitemoe": ("granitemoe", _granite),
    "granitehybrid": ("granitemoehybrid", _granite),
    "lfm2": ("lfm2", _lfm2),
    "lfm2moe": ("lfm2_moe", _lfm2),
    "lfm3": ("lfm3", _lfm3),
    "gpt2": ("gpt2", _gpt2),
    "gptneox": ("gpt_neox", _gpt_neox),
}


def _with_frequency_divisors(model: ModelFile, spec: Spec) -> Spec:
    """Apply `rope_freqs`, which holds Llama 3's RoPE scaling or proportional RoPE, to the full-attention layers."""
    if (record := model.tensors.get("rope_freqs.weight")) is None:
        return spec
    divisors = tuple(read_float32(record))
    layers = list(spec.layers)
    for block, layer in enumerate(layers):
        if isinstance(layer, AttentionSpec) and layer.rope and not layer.window:
            if len(divisors) != layer.rope.dims // 2 or not all(each > 0 for each in divisors):
                raise_damaged(model.path, f"`{record.name}` must be {layer.rope.dims // 2} positive numbers")
            layers[block] = replace(layer, rope=replace(layer.rope, divisors=divisors))
    return replace(spec, layers=tuple(layers))


def _mlp_width(model: ModelFile, block: int) -> int:
    name = f"blk.{block}.ffn_down.weight"
    has_only_experts = name not in model.tensors and f"blk.{block}.ffn_gate_inp.weight" in model.tensors
    return 0 if has_only_experts else model.record(name).shape[-1]


def check_architecture(where: str, architecture: str) -> None:
    if architecture not in ARCHITECTURES:
        raise CheckpointError(
            f"{where} has the architecture {architecture[:60]!r}, which is not implemented. "
            f"Those implemented are {', '.join(ARCHITECTURES)}."
        )


def gguf_spec(model: ModelFile) -> Spec:
    """Return a GGUF model's Spec, or raise a CheckpointError that says why it can't be run."""
    check_architecture(str(model.path), model.architecture)
    family, translate = ARCHITECTURES[model.architecture]
    settings = {"model_type": family} | _common(model) | _experts(model)
    if translate:
        settings |= translate(model, settings)
    spec = read_spec(Config(settings, f"the metadata of {model.path.name}"))
    if settings["num_local_experts"] and not spec.experts:
        raise CheckpointError(f"{model.path} is a {model.architecture} model with experts, which is not implemented.")
    spec = replace(
        _with_frequency_divisors(model, spec),
        mlp_widths=tuple(_mlp_width(model, block) for block in _blocks(model)),
        qkv_bias=model.has("attn_q.bias") or model.has("attn_qkv.bias"),
        out_bias=model.has("attn_output.bias"),
        mlp_bias=model.has("ffn_down.bias"),
        head_bias="output.bias" in model.tensors,
    )
    return replace(spec, layout=gguf_layout(spec))

"""Convert a tiny checkpoint to GGUF as llama.cpp's converter does, and give Transformers its dequantised weights.

Tensor names come from the `gguf` package's own table, and nothing here uses the code under test.
"""

import json
from dataclasses import dataclass, field

import gguf
import numpy as np
import torch

from support.checkpoints import reference
from support.gguf_text import vocabulary

ARCHITECTURES = {
    "mistral": "llama",
    "ministral3": "mistral3",
    "olmo3": "olmo2",
    "phi": "phi2",
    "granitemoeshared": "granitemoe",
    "granitemoehybrid": "granite",
    "gemma4_unified_text": "gemma4",
}
KEYS = {
    "num_hidden_layers": "block_count",
    "max_position_embeddings": "context_length",
    "hidden_size": "embedding_length",
    "num_attention_heads": "attention.head_count",
    "num_key_value_heads": "attention.head_count_kv",
    "head_dim": "attention.key_length",
    "sliding_window": "attention.sliding_window",
    "rms_norm_eps": "attention.layer_norm_rms_epsilon",
    "norm_eps": "attention.layer_norm_rms_epsilon",
    "layer_norm_eps": "attention.layer_norm_epsilon",
    "layer_norm_epsilon": "attention.layer_norm_epsilon",
    "use_parallel_residual": "use_parallel_residual",
    "attn_logit_softcapping": "attn_logit_softcapping",
    "final_logit_softcapping": "final_logit_softcapping",
    "attention_multiplier": "attention.scale",
    "embedding_multiplier": "embedding_scale",
    "residual_multiplier": "residual_scale",
    "logits_scaling": "logit_scale",
    "no_rope_layers": "attention.rope_pattern",
    "num_kv_shared_layers": "attention.shared_kv_layers",
    "hidden_size_per_layer_input": "embedding_length_per_layer_input",
    "conv_L_cache": "shortconv.l_cache",
    "mamba_d_conv": "ssm.conv_kernel",
    "linear_conv_kernel_dim": "ssm.conv_kernel",
    "linear_key_head_dim": "ssm.state_size",
    "linear_num_key_heads": "ssm.group_count",
    "linear_num_value_heads": "ssm.time_step_rank",
    "num_local_experts": "expert_count",
    "num_experts": "expert_count",
    "num_experts_per_tok": "expert_used_count",
    "top_k_experts": "expert_used_count",
    "routed_scaling_factor": "expert_weights_scale",
}
ROPE_KEYS = {
    "rope_theta": "rope.freq_base",
    "factor": "rope.scaling.factor",
    "original_max_position_embeddings": "rope.scaling.original_context_length",
    "llama_4_scaling_beta": "attention.temperature_scale",
}
# The package's table lacks these names, or has them only for another architecture.
NAMES = {
    "mlp.experts.down_proj": "ffn_down_exps.weight",
    "experts.down_proj": "ffn_down_exps.weight",
    "experts.gate_up_proj": "ffn_gate_up_exps.weight",
    "router.weight": "ffn_gate_inp.weight",
    "router.scale": "ffn_gate_inp.scale",
    "router.per_expert_scale": "ffn_down_exps.scale",
    "feed_forward.expert_bias": "exp_probs_b.bias",
    "linear_attn.dt_bias": "ssm_dt.bias",
    "layer_scalar": "layer_output_scale.weight",
    "self_attn.g_proj.weight": "attn_gate.weight",
    "post_operator_norm.weight": "post_attention_norm.weight",
    "post_ffn_norm.weight": "post_ffw_norm.weight",
}


@dataclass
class Contents:
    """A test may change these before it writes them. The keys of `settings` lack the architecture's name."""

    architecture: str
    settings: dict
    tensors: dict
    metadata: dict
    blocks: dict = field(default_factory=dict)  # the type and bytes of tensors that are already quantised

    def write(self, path, types=lambda name: "F32", **options):
        """Write the file. `types` gives the type of each matrix, and `options` are GGUFWriter's."""
        writer = gguf.GGUFWriter(path, self.architecture, **options)
        own = {f"{self.architecture}.{key}": value for key, value in self.settings.items()}
        for key, value in (own | self.metadata).items():
            writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
        for name, values in self.tensors.items():
            kind = gguf.GGMLQuantizationType[types(name) if _is_matrix(name, values) else "F32"]
            kind, data = self.blocks.get(name) or (kind, gguf.quantize(np.ascontiguousarray(values), kind))
            writer.add_tensor(name, data, raw_dtype=kind)
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
        writer.close()
        return path

    def fuse(self, fused, *parts, axis=0):
        """Stack tensors in each block that has them all, as the converter may."""
        for block in range(self.settings["block_count"]):
            for kind in ("weight", "bias"):
                names = [f"blk.{block}.{part}.{kind}" for part in parts]
                if all(name in self.tensors for name in names):
                    stacked = np.concatenate([self.tensors.pop(name) for name in names], axis)
                    self.tensors[f"blk.{block}.{fused}.{kind}"] = stacked


def _is_matrix(name, values):
    return values.ndim > 1 and values.shape[-1] % 32 == 0 and "conv1d" not in name


@torch.no_grad()
def dequantized_reference(folder, kind):
    """Return the Transformers model with each matrix rounded as a file of this type holds it."""
    model, kind = reference(folder), gguf.GGMLQuantizationType[kind]
    for name, parameter in model.named_parameters():
        rows = parameter.t() if ".c_" in name else parameter  # GPT-2's matrices are stored transposed.
        if _is_matrix(name, rows):
            rows.copy_(torch.from_numpy(gguf.dequantize(gguf.quantize(rows.contiguous().numpy(), kind), kind)))
    return model


def _settings(config, architecture):
    values = {name: getattr(config, name, None) for name in ("num_hidden_layers", "num_attention_heads", "hidden_size")}
    values = {"max_position_embeddings": config.max_position_embeddings} | values | config.to_dict()
    settings = {key: values[name] for name, key in KEYS.items() if values.get(name) is not None}
    kinds = values.get("layer_types") or []
    if "sliding_attention" in kinds:
        settings["attention.sliding_window_pattern"] = [kind == "sliding_attention" for kind in kinds]
    if "conv" in kinds:
        settings["attention.head_count_kv"] = [0 if kind == "conv" else config.num_key_value_heads for kind in kinds]
    if architecture == "gemma4":
        layers, full = config.per_layer_config, kinds.index("full_attention")
        settings["attention.head_count_kv"] = [layers[i].num_key_value_heads for i in range(len(kinds))]
        settings |= {"attention.key_length_swa": layers[0].head_dim, "attention.key_length": layers[full].head_dim}
    if "ssm.group_count" in settings:
        settings["ssm.inner_size"] = config.linear_num_value_heads * config.linear_value_head_dim
    return settings


def _add_rope(contents, model):
    settings, config = contents.settings, model.config
    ropes = getattr(config, "rope_parameters", None) or {}
    rope = ropes.get("full_attention", ropes)
    scaling = rope.get("rope_type")
    head_dim = settings.get("attention.key_length", config.hidden_size // config.num_attention_heads)
    fraction = rope.get("partial_rotary_factor", 1.0)
    settings["rope.dimension_count"] = head_dim if scaling == "proportional" else int(fraction * head_dim)
    settings |= {key: rope[name] for name, key in ROPE_KEYS.items() if name in rope}
    if "sliding_attention" in ropes:
        settings["rope.freq_base_swa"] = ropes["sliding_attention"]["rope_theta"]
    if scaling in ("linear", "yarn"):
        settings["rope.scaling.type"] = scaling
    else:
        settings.pop("rope.scaling.factor", None)
    if scaling == "llama3":
        plain = rope["rope_theta"] ** -(np.arange(0, head_dim, 2) / head_dim)
        contents.tensors["rope_freqs.weight"] = plain / model.model.rotary_emb.inv_freq.numpy()
    if scaling == "proportional":
        contents.tensors["rope_freqs.weight"] = np.where(np.arange(head_dim // 2) < fraction * head_dim // 2, 1, 1e30)
    if scaling == "longrope":
        settings["rope.scaling.attn_factor"] = model.model.rotary_emb.attention_scaling
        contents.tensors |= {f"rope_factors_{x}.weight": np.array(rope[f"{x}_factor"]) for x in ("short", "long")}


def _regrouped(values, *groups):
    """Lay the rows out in a shape of `groups`, and swap its first two axes."""
    return values.reshape(*groups, -1).swapaxes(0, 1).reshape(values.shape)


def _with_tiled_values(config, name, values):
    groups = config.linear_num_key_heads, config.linear_num_value_heads // config.linear_num_key_heads
    if "out_proj" in name:
        return _regrouped(values.T, *groups).T
    start = 2 * config.linear_num_key_heads * config.linear_key_head_dim if "qkv" in name or "conv" in name else 0
    return np.concatenate([values[:start], _regrouped(values[start:], *groups)])


def _changed(config, architecture, name, values):
    if architecture in ("llama", "mistral3", "smollm3", "granite", "granitemoe") and "self_attn" in name:
        heads = {"q_proj": config.num_attention_heads, "k_proj": config.num_key_value_heads}.get(name.split(".")[-2])
        if heads:
            halves = [_regrouped(head, 2, len(head) // 2) for head in np.split(values, heads)]
            return np.concatenate(halves)
    if architecture == "gpt2" and ".c_" in name:
        return values.T
    if "query_key_value" in name:
        return _regrouped(values, config.num_attention_heads, 3)
    if values.ndim == 3 and "conv" in name:
        values = values[:, 0]
    if "linear_attn" in name:
        values = -np.exp(values) if name.endswith("A_log") else values
        return values if "norm" in name else _with_tiled_values(config, name, values)
    adds_one = architecture in ("gemma", "gemma2", "gemma3", "qwen35", "qwen35moe")
    return values + 1 if adds_one and name.endswith("norm.weight") else values


def _named(architecture, config, name, values):
    """Return a tensor by its name in GGUF, or its two halves if it is a gate's matrix stacked on another."""
    block = f"blk.{next((part for part in name.split('.') if part.isdigit()), '')}"
    shared = "" if architecture == "granite" else "_shexp"
    if name.endswith("shared_mlp.output_linear.weight"):
        return {f"{block}.ffn_down{shared}.weight": values}
    if name.endswith(("input_linear.weight", "experts.gate_up_proj")) and architecture != "gemma4":
        kind = shared if "shared_mlp" in name else "_exps"
        names = (f"{block}.ffn_{half}{kind}.weight" for half in ("gate", "up"))
        return dict(zip(names, np.split(values, 2, -2), strict=True))
    if ending := next((ending for ending in NAMES if name.endswith(ending)), None):
        return {f"{block}.{NAMES[ending]}": values}
    like = {"lfm3": "lfm2"}.get(architecture, architecture)
    [known] = [known for known, known_name in gguf.MODEL_ARCH_NAMES.items() if known_name == like]
    table = gguf.get_tensor_name_map(known, config.num_hidden_layers)
    new = "output.weight" if name == "lm_head.weight" else table.get_name(name, try_suffixes=(".weight", ".bias"))
    assert new, name
    return {new: values}


def converted(folder):
    """Return the contents of the GGUF file for a checkpoint that has the tests' byte-level tokenizer."""
    model, family = reference(folder), json.loads((folder / "config.json").read_text())["model_type"]
    config, architecture = model.config, ARCHITECTURES.get(family, family.removesuffix("_text").replace("_", ""))
    text = {
        key: value[: config.vocab_size] if isinstance(value, list) else value for key, value in vocabulary().items()
    }
    contents = Contents(architecture, _settings(config, architecture), {}, text)
    _add_rope(contents, model)
    for name, tensor in model.state_dict().items():
        if not (name == "lm_head.weight" and config.tie_word_embeddings):
            contents.tensors |= _named(architecture, config, name, _changed(config, architecture, name, tensor.numpy()))
    return contents

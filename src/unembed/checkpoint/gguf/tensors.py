"""Name a GGUF file's tensors for the decoder, and undo what llama.cpp's converter did to them.

Some of its changes need no undoing, since the decoder wants them too: GPT-2's matrices are transposed, GPT-NeoX's
queries, keys and values are regrouped, and 1 is added to the norms of Gemma 1 to 3 and Qwen3.5.
"""

import re
from collections.abc import Iterable
from dataclasses import replace
from itertools import pairwise

import numpy as np

from unembed.arrays import Ints
from unembed.checkpoint.gguf.blocks import GgufTensor
from unembed.checkpoint.gguf.header import raise_damaged
from unembed.checkpoint.gguf.model_file import ModelFile
from unembed.checkpoint.spec import AttentionSpec, DeltaNet, Spec, TensorLayout

_NAMES = {
    "embed": "token_embd",
    "positions": "position_embd",
    "norm": "output_norm",
    "head": "output",
    "attn_norm": "attn_norm",
    "qkv": "attn_q attn_k attn_v",
    "q_norm": "attn_q_norm",
    "k_norm": "attn_k_norm",
    "head_gate": "attn_gate",
    "out": "attn_output",
    "attn_post_norm": "post_attention_norm",
    "mlp_norm": "ffn_norm",
    "up": "ffn_gate ffn_up",
    "down": "ffn_down",
    "mlp_post_norm": "post_ffw_norm",
    # Short convolutions and Gated DeltaNet
    "conv_in": "shortconv.in_proj",
    "conv": "shortconv.conv",
    "conv_out": "shortconv.out_proj",
    "delta_in": "attn_qkv attn_gate ssm_beta ssm_alpha",
    "delta.log_rate": "ssm_a",
    "delta.step_bias": "ssm_dt.bias",
    "delta_norm": "ssm_norm",
    "delta_out": "ssm_out",
    # Gemma 4's per-layer embeddings and gains
    "layer_embed": "per_layer_token_embd",
    "layer_project": "per_layer_model_proj",
    "layer_norm": "per_layer_proj_norm",
    "input_gate": "inp_gate",
    "input_out": "proj",
    "input_post_norm": "post_norm",
    "gain.weight": "layer_output_scale.weight",
    # Mixtures of experts
    "router": "ffn_gate_inp",
    "router_norm.weight": "ffn_gate_inp.scale",
    "gating.bias": "exp_probs_b.bias",
    "gating.gains": "ffn_down_exps.scale",
    "experts_norm": "pre_ffw_norm_2",
    "experts_up": "ffn_gate_exps.weight ffn_up_exps.weight | ffn_gate_up_exps.weight",
    "experts_down": "ffn_down_exps.weight",
    "experts_post_norm": "post_ffw_norm_2",
    "shared_gate": "ffn_gate_inp_shexp",
    "shared_post_norm": "post_ffw_norm_1",
}
# In these architectures RoPE rotates neighbouring dimensions, where the decoder's pairs are half a head apart.
_ROTATES_NEIGHBOURS = ("llama", "mistral3", "smollm3", "granite", "granitemoe", "granitehybrid")
_ROPE_TENSORS = ("rope_freqs.weight", "rope_factors_short.weight", "rope_factors_long.weight")  # The Spec has these.
_IN_BLOCK = re.compile(r"blk\.(\d{1,9})\.(.+)", re.ASCII)


def gguf_layout(spec: Spec) -> TensorLayout:
    """Return the layout of the tensors that `gguf_tensors` gives. `spec` has its family's usual layout."""
    names = dict(_NAMES)
    if not spec.gated:
        names["up"] = "ffn_up"
    if spec.family == "phi":
        names["mlp_norm"] = "attn_norm"
    if spec.family.startswith("qwen3_5"):
        names |= {"mlp_norm": "post_attention_norm", "conv": "ssm_conv1d"}
    return TensorLayout(names, blocks="blk", converted_from=spec.layout)


def _fused_parts(spec: Spec, block: int, module: str, height: int) -> dict[str, int]:
    """If a module of this height stacks several of the layout's, return their heights. The last takes what is left."""
    layer = spec.layers[block]
    if module == "attn_qkv" and isinstance(layer, AttentionSpec):
        queries = layer.heads * layer.head_dim * (2 if layer.gated else 1)
        return {"attn_q": queries, "attn_k": layer.kv_heads * layer.head_dim, "attn_v": 0}
    if module == "ffn_up" and spec.gated and height == 2 * spec.mlp_widths[block]:
        return {"ffn_gate": height // 2, "ffn_up": 0}
    if module == "attn_qkv_gate" and isinstance(layer, DeltaNet):
        return {"attn_qkv": 2 * layer.key_heads * layer.key_dim + layer.heads * layer.head_dim, "attn_gate": 0}
    if module == "ssm_beta_alpha":
        return {"ssm_beta": height // 2, "ssm_alpha": 0}
    return {}


def _unfused(spec: Spec, block: int, name: str, tensor: GgufTensor) -> dict[str, GgufTensor]:
    module, _, kind = name.rpartition(".")
    heights = _fused_parts(spec, block, module, tensor.shape[0])
    if not heights or sum(heights.values()) >= tensor.shape[0]:
        return {name: tensor}
    parts, start = {}, 0
    for part, height in heights.items():
        parts[f"{part}.{kind}"] = tensor.part(start, height or tensor.shape[0] - start)
        start += height
    return parts


def _swapped(*shape: int) -> Ints:
    """Return the order that swaps the middle two axes of indices that are laid out in a shape of four axes."""
    return np.arange(np.prod(shape)).reshape(shape).swapaxes(1, 2).ravel()


def _attention_tensor(layer: AttentionSpec, name: str, tensor: GgufTensor, rotates_neighbours: bool) -> GgufTensor:
    """Reorder a tensor's rows. One of the wrong height is left as it is, for the loader to report."""
    height, module = tensor.shape[0], name.rpartition(".")[0]
    if module in ("attn_q", "attn_k") and rotates_neighbours and height % layer.head_dim == 0 == layer.head_dim % 2:
        return tensor.with_rows(_swapped(height // layer.head_dim, layer.head_dim // 2, 2, 1))
    if module == "attn_q" and layer.gated and height == 2 * layer.heads * layer.head_dim:
        return tensor.with_rows(_swapped(1, layer.heads, 2, layer.head_dim))  # Queries and gates alternate by head.
    if module == "attn_gate" and height == layer.heads:
        return tensor.with_rows(np.arange(height).repeat(layer.head_dim))  # A head's gate is for all its dimensions.
    return tensor


def _with_grouped_values(layer: DeltaNet, name: str, tensor: GgufTensor) -> GgufTensor:
    """Put the value heads that share a key head side by side again. In the file, the key heads take turns."""
    is_by_head = name in ("ssm_beta.weight", "ssm_alpha.weight", "ssm_a", "ssm_dt.bias")
    head_dim = 1 if is_by_head else layer.head_dim
    before = 2 * layer.key_heads * layer.key_dim if name in ("attn_qkv.weight", "ssm_conv1d.weight") else 0
    axis = -1 if name == "ssm_out.weight" else 0
    has_values = is_by_head or before or name in ("attn_gate.weight", "ssm_out.weight")
    if not has_values or tensor.shape[axis] != before + layer.heads * head_dim:
        return tensor
    order = np.r_[:before, before + _swapped(1, layer.heads // layer.key_heads, layer.key_heads, head_dim)]
    return replace(tensor, columns=tuple(order.tolist())) if axis else tensor.with_rows(order)


def _restored(model: ModelFile, spec: Spec, block: int, name: str, tensor: GgufTensor) -> GgufTensor:
    layer = spec.layers[block]
    if name in ("shortconv.conv.weight", "ssm_conv1d.weight"):
        tensor = replace(tensor, shape=(tensor.shape[0], 1, tensor.shape[-1])) if len(tensor.shape) == 2 else tensor
    elif name == "ffn_gate_inp_shexp.weight" and len(tensor.shape) == 1:
        tensor = replace(tensor, shape=(1, *tensor.shape), row_bytes=tensor.size)
    elif name == "ssm_a":
        tensor = replace(tensor, is_minus_exp=True)
    if isinstance(layer, AttentionSpec):
        return _attention_tensor(layer, name, tensor, model.architecture in _ROTATES_NEIGHBOURS)
    if isinstance(layer, DeltaNet) and layer.heads > layer.key_heads:
        return (
            _with_grouped_values(layer, name, tensor) if model.settings.flag("ssm.v_head_reordered", True) else tensor
        )
    return tensor


def _check_apart(tensors: Iterable[GgufTensor]) -> None:
    """Refuse tensors that overlap, as they do if a type, a shape or an offset in the header is wrong."""
    for first, second in pairwise(sorted(tensors, key=lambda tensor: (tensor.file, tensor.offset))):
        if first.file == second.file and first.offset + first.size > second.offset:
            raise_damaged(first.file, f"`{first.name}` overlaps `{second.name}`")


def gguf_tensors(model: ModelFile, spec: Spec) -> dict[str, GgufTensor]:
    """Return the decoder's tensors, by their names in `gguf_layout`, after checking that the file holds them whole."""
    stored = {name: GgufTensor.of(record) for name, record in model.tensors.items()}
    _check_apart(stored.values())
    tensors = {}
    for name, tensor in stored.items():
        match = _IN_BLOCK.fullmatch(name)
        if match and (block := int(match[1])) < len(spec.layers):
            for own_name, part in _unfused(spec, block, match[2], tensor).items():
                tensors[f"blk.{block}.{own_name}"] = _restored(model, spec, block, own_name, part)
        elif name not in _ROPE_TENSORS and not (match and block < model.settings.size("block_count")):
            tensors[name] = tensor
    return tensors

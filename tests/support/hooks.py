"""The decoder's sites, as hooks on a Transformers model."""

import re
import sys
from contextlib import ExitStack, contextmanager
from unittest.mock import patch

import torch

_BLOCKS = ("layers", "h", "decoder.layers")
_PROJECTIONS = ("self_attn.o_proj", "attn.c_proj", "attention.dense", "attn.attention.out_proj")
_PROJECTIONS += ("self_attn.out_proj", "self_attn.dense", "conv.out_proj", "linear_attn.out_proj")
_DOWN_PROJECTIONS = ("mlp.down_proj", "mlp.c_proj", "mlp.dense_4h_to_h", "mlp.fc2", "fc2", "feed_forward.w2")
_DOWN_PROJECTIONS += ("shared_mlp.output_linear", "mlp.shared_expert.down_proj")


def _first(module, paths):
    names = dict(module.named_modules())
    return next(names[path] for path in paths if path in names)


def blocks_of(model):
    return _first(model.base_model, _BLOCKS)


def projection_of(block):
    return _first(block, _PROJECTIONS)


def final_norm(model):
    return _first(
        model.base_model,
        ("norm", "ln_f", "final_layer_norm", "final_layernorm", "embedding_norm", "decoder.final_layer_norm"),
    )


def head_count(model, block):
    if hasattr(block, "conv"):
        return 0
    return model.config.linear_num_value_heads if hasattr(block, "linear_attn") else model.config.num_attention_heads


def post_norms_of(block):
    """Return the norms that follow a block's attention and its MLP, or two Nones if it has no such norms."""
    if hasattr(block, "post_feedforward_layernorm"):
        return block.post_attention_layernorm, block.post_feedforward_layernorm
    return getattr(block, "post_operator_norm", None), getattr(block, "post_ffn_norm", None)


def _module_of(block, part):
    after_attention, after_mlp = post_norms_of(block)
    if part == "attn":
        return after_attention or projection_of(block)
    if part == "mlp":
        return after_mlp or _first(block, ("mlp", "shared_mlp", "block_sparse_moe", "feed_forward", "fc2"))
    return block


def _in_part(change, index):
    """Make a change of some rows or columns into a change of the whole."""

    def change_whole(x):
        x = x.clone()
        x[index] = change(x[index].clone())
        return x

    return change_whole


def _input_hook(module, change):
    def before(_, inputs):
        return change(inputs[0].flatten(0, -2)).view(inputs[0].shape), *inputs[1:]

    return module.register_forward_pre_hook(before)


def _attention_hook(model, block, head, part, change):
    """Change queries, keys or values as they enter attention. That is done in place, for the blocks that share them."""
    attention = _first(block, ("self_attn", "attn.attention", "attn", "attention"))
    scale = attention.scaling if model.config.model_type == "opt" and part == "q" else 1

    def edit(*qkv):
        x = qkv["qkv".index(part)][0]
        if head is not None:
            x = x[head * len(x) // qkv[0].shape[1]][None]
        rows = x.transpose(0, 1)
        rows.copy_(change(rows.flatten(1) / scale).view(rows.shape) * scale)

    is_method = hasattr(attention, "_attn")
    owner, name = (attention, "_attn") if is_method else (sys.modules[attention.__module__], "eager_attention_forward")
    attend = getattr(owner, name)

    def attend_changed(*arguments, **keywords):
        if is_method or arguments[0] is attention:
            edit(*(arguments[:3] if is_method else arguments[1:4]))
        return attend(*arguments, **keywords)

    return patch.object(owner, name, attend_changed)


def _hook(model, site, change):
    """Register a hook at a site. `change` maps its (positions, width) activations to new ones."""
    site, _, position = site.partition("@")
    if position:
        change = _in_part(change, [int(position)])
    if site == "embed" and model.config.model_type.startswith("gemma4"):  # Its blocks' own embeddings are made from it.
        return model.get_input_embeddings().register_forward_hook(lambda _, inputs, output: change(output[0])[None])
    if site == "embed":
        return _input_hook(blocks_of(model)[0], change)
    number, _, part = site.partition(".")
    block = blocks_of(model)[int(number)]
    if found := re.fullmatch(r"(?:(\d+)\.)?([qkv])", part):
        return _attention_hook(model, block, found[1] and int(found[1]), found[2], change)
    if part.startswith("n"):
        neurons = slice(None) if part == "neurons" else [int(part[1:])]
        return _input_hook(_first(block, _DOWN_PROJECTIONS), _in_part(change, (slice(None), neurons)))
    if part.isdigit():

        def before(_, inputs):
            heads = inputs[0].clone().unflatten(-1, (head_count(model, block), -1))
            heads[0, :, int(part)] = change(heads[0, :, int(part)].clone())
            return heads.flatten(-2)

        return projection_of(block).register_forward_pre_hook(before)

    scale = getattr(block, "residual_multiplier", 1) if part else 1

    def after(module, inputs, output):
        if isinstance(output, tuple):
            return change(output[0][0])[None], *output[1:]
        # Granite adds its experts' output to its shared MLP's in the block itself.
        is_shared = module is getattr(block, "shared_mlp", None) and getattr(block, "block_sparse_moe", None)
        routed = block.block_sparse_moe(*inputs) if is_shared else 0
        return change((output + routed).flatten(0, -2) * scale).view(output.shape) / scale - routed

    return _module_of(block, part).register_forward_hook(after)


@contextmanager
def hooked(model, changes):
    with ExitStack() as stack:
        for site, change in changes.items():
            stack.enter_context(_hook(model, site, change))
        yield


def logits_with(model, ids, changes=None):
    with hooked(model, changes or {}):
        return model(torch.tensor([ids])).logits[0]


def values_at(model, ids, sites, changes=None):
    seen = {}
    with hooked(model, changes or {}):
        logits_with(model, ids, {site: lambda x, site=site: seen.setdefault(site, x.clone()) for site in sites})
    return seen

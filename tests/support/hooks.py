"""The decoder's sites, as hooks on a Transformers model."""

from contextlib import ExitStack, contextmanager

import torch

_BLOCKS = ("layers", "h", "decoder.layers")
_PROJECTIONS = ("self_attn.o_proj", "attn.c_proj", "attention.dense", "attn.attention.out_proj")
_PROJECTIONS += ("self_attn.out_proj", "self_attn.dense", "conv.out_proj", "linear_attn.out_proj")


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
        return after_mlp or _first(block, ("mlp", "shared_mlp", "feed_forward", "fc2"))
    return block


def _hook(model, site, change):
    """Register a hook at a site. `change` maps its (positions, width) activations to new ones."""
    number, _, part = site.partition(".")
    block = blocks_of(model)[int(number)]
    if part.isdigit():

        def before(_, inputs):
            heads = inputs[0].clone().unflatten(-1, (head_count(model, block), -1))
            heads[0, :, int(part)] = change(heads[0, :, int(part)].clone())
            return heads.flatten(-2)

        return projection_of(block).register_forward_pre_hook(before)

    scale = getattr(block, "residual_multiplier", 1) if part else 1

    def after(_, inputs, output):
        if isinstance(output, tuple):
            return change(output[0][0])[None], *output[1:]
        return change(output.flatten(0, -2) * scale).view(output.shape) / scale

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


def values_at(model, ids, sites):
    seen = {}
    logits_with(model, ids, {site: lambda x, site=site: seen.setdefault(site, x.clone()) for site in sites})
    return seen

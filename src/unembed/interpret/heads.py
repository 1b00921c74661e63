"""Each attention head's direct share of the followed logit."""

import math

import numpy as np

from unembed.arrays import Floats
from unembed.backends.base import Backend
from unembed.backends.edits import Edit
from unembed.engine.requests import ForwardRequest, Work, forward
from unembed.interpret.attribution import Readout, stream_sites
from unembed.results.interpretability import AttentionShare, HeadShare, TargetLogit


def _what_follows(backend: Backend, inputs: dict[str, Floats], sites: list[str]) -> Work[dict[str, Floats]]:
    """What comes out at some sites for rows that are put in at others. One pass applies every block's weights."""
    count = len(next(iter(inputs.values())))
    at_once = backend.spec.max_positions
    parts = []
    for top in range(0, count, at_once):
        edits = tuple(Edit(site, rows[top : top + at_once], overwrites=True) for site, rows in inputs.items())
        ids = [0] * min(at_once, count - top)
        parts.append((yield from forward(ForwardRequest(ids, len(ids), tuple(sites), edits, cacheable=False))).sites)
    return {site: np.concatenate([part[site] for part in parts]) for site in sites}


def _gains_after_projection(backend: Backend, outputs: dict[int, Floats]) -> Work[dict[int, Floats]]:
    """An RMSNorm or a constant after attention scales each dimension by one factor, for all heads alike."""
    inputs = {f"{block}.out": output[None] for block, output in outputs.items()}
    normed = yield from _what_follows(backend, inputs, [f"{block}.attn" for block in outputs])
    return {block: normed[f"{block}.attn"][0] / np.where(output, output, 1) for block, output in outputs.items()}


def head_shares(
    backend: Backend, ids: list[int], edits: tuple[Edit, ...], followed: TargetLogit
) -> Work[tuple[list[HeadShare], list[AttentionShare]]]:
    spec = backend.spec
    blocks = [block for block, layer in enumerate(spec.layers) if layer.heads]
    final = stream_sites(backend)[-1]
    sites = final, *(f"{block}.{part}" for block in blocks for part in ("heads", "out", "attn"))
    states = yield from forward(ForwardRequest(ids, sites=sites, edits=edits))
    values = {site: rows[0] for site, rows in states.sites.items()}
    readout = Readout(backend, values[final], edits, followed)

    # A row for each head alone, and a last with none, which gives the bias.
    rows = max(layer.heads for layer in spec.layers) + 1
    alone = {}
    for block in blocks:
        by_head = values[f"{block}.heads"].reshape(spec.layers[block].heads, -1)
        alone[f"{block}.heads"] = (np.eye(rows, len(by_head))[..., None] * by_head).reshape(rows, -1)
    projected = yield from _what_follows(backend, alone, [f"{block}.out" for block in blocks])
    gains: dict[int, Floats] = {}
    if spec.post_norm or spec.residual_scale != 1:
        gains = yield from _gains_after_projection(backend, {block: values[f"{block}.out"] for block in blocks})

    overwritten = {edit.site for edit in edits if edit.overwrites}
    heads = []
    totals = []
    for block in blocks:
        *outputs, bias = projected[f"{block}.out"]
        outputs = outputs[: spec.layers[block].heads]
        shares = [readout.share((output - bias) * gains.get(block, 1), block) for output in outputs]
        if overwritten & {f"{block}.out", f"{block}.attn"}:
            shares = [0.0] * len(shares)
        heads += [HeadShare(block, head, share) for head, share in enumerate(shares)]
        total = readout.share(values[f"{block}.attn"], block)
        totals.append(AttentionShare(block, total - math.fsum(shares), total))
    return heads, totals

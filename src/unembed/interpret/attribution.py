"""Direct logit attribution: how much each block, or each attention head, adds directly to the target logit.

The residual stream is the sum of the embedding and of every block's outputs, so a logit can be split among them.
"""

import math

import numpy as np

from unembed.arrays import Floats
from unembed.backends.base import Backend
from unembed.backends.edits import Edit
from unembed.engine.requests import ForwardRequest, Work, forward
from unembed.interventions.sites import stream_sites
from unembed.results.interpretability import AttentionShare, Attribution, HeadShare, Part, TargetLogit

_COMPONENTS = {"attn": "attention", "mlp": "mlp", "embed": "block_embedding"}


def component_sites(backend: Backend) -> dict[str, tuple[int, str]]:
    """Map each site that is added to the residual stream to its block and its name as a Part."""
    blocks = range(len(backend.spec.layers))
    every = {f"{block}.{site}": (block, name) for block in blocks for site, name in _COMPONENTS.items()}
    return {site: part for site, part in every.items() if site in backend.sites}


def _logit_direction(target: TargetLogit, backend: Backend) -> Floats:
    """Return the target token's row of the output head, minus the row of `versus` or else the average row.

    Softmax ignores what is added to every logit, so a lone token is measured against the average one.
    """
    row = backend.rows("head", [target.id])[0].astype(np.float64)
    baseline = (
        backend.vector("mean_head_row") if target.versus_id is None else backend.rows("head", [target.versus_id])[0]
    )
    direction: Floats = row - baseline
    return direction


class _Readout:
    """Maps a vector in the residual stream to its contribution to the target logit.

    The final norm's divisor is frozen at its real value, which makes the map linear.
    """

    def __init__(self, backend: Backend, final_stream: Floats, edits: tuple[Edit, ...], target: TargetLogit) -> None:
        spec = backend.spec
        weight, bias = backend.vector("norm_weight"), backend.vector("norm_bias")
        stream = final_stream.astype(np.float64)
        if spec.layer_norm:
            stream -= stream.mean()
        divisor = math.sqrt(np.mean(stream**2) + spec.eps)
        direction = _logit_direction(target, backend) * spec.logit_scale
        self._weights = direction * weight / divisor  # the logit per unit of each dimension of the stream
        if spec.layer_norm:
            self._weights -= self._weights.mean()
        self.bias = float(direction @ bias)
        self.shift = float((stream / divisor * weight + bias) @ backend.vector("mean_head_row")) * spec.logit_scale

        # The fraction of the stream that survives to the end, from after the embedding and from after each block.
        self._gains = backend.vector("stream_gains").tolist()
        overwritten = {edit.site for edit in edits if edit.overwrites}
        passed_on = [0.0 if str(block) in overwritten else gain for block, gain in enumerate(self._gains)]
        self._surviving = [math.prod(passed_on[block:]) for block in range(len(passed_on) + 1)]

    def contribution(self, output: Floats, block: int) -> float:
        """Measure an output that is added within `block`, or after the last block if that is the number of blocks."""
        return float(output @ self._weights) * self._surviving[block]

    def edit_contribution(self, before: Floats, after: Floats, block: int, overwrites: bool) -> float:
        """Measure an intervention on the stream after `block`. `before` doesn't yet have the block's own gain."""
        return self.contribution(after if overwrites else after - before * self._gains[block], block + 1)


def _stream_parts(
    backend: Backend, values: dict[str, Floats], edits: tuple[Edit, ...], readout: _Readout
) -> list[Part]:
    streams = [values[site] for site in stream_sites(backend)]
    components = component_sites(backend)
    parts = [Part("embedding", None, None, readout.contribution(streams[0], 0))]
    for block in range(len(backend.spec.layers)):
        outputs = {name: values[site] for site, (own_block, name) in components.items() if own_block == block}
        parts += [Part(name, block, block, readout.contribution(vector, block)) for name, vector in outputs.items()]
        if own_edits := [edit for edit in edits if edit.site == str(block)]:
            before = sum(outputs.values(), streams[block])
            share = readout.edit_contribution(
                before, streams[block + 1], block, any(edit.overwrites for edit in own_edits)
            )
            parts.append(Part("intervention", block, block, share))
    return parts


def attribute_blocks(
    backend: Backend, values: dict[str, Floats], edits: tuple[Edit, ...], target: TargetLogit, logit: float
) -> Attribution:
    """Split `logit` among the blocks.

    `values` has the last position's `stream_sites` and `component_sites`, and `edits` are those that reach it.
    """
    spec = backend.spec
    readout = _Readout(backend, values[stream_sites(backend)[-1]], edits, target)
    parts = _stream_parts(backend, values, edits, readout)
    shift = readout.shift
    if spec.layer_norm:
        parts.append(Part("bias", None, None, readout.bias))
    if spec.head_bias:
        biases = backend.vector("head_bias") * spec.logit_scale
        average = float(biases.mean()) if target.versus is None else 0.0
        parts.append(Part("head_bias", None, None, target.value(biases) - average))
        shift += average
    if target.versus is None:
        parts.append(Part("shift", None, None, shift))
    if spec.logit_cap or backend.is_quantized:  # with both, the cap's part includes the rounding
        rest = logit - math.fsum(part.logit for part in parts)
        parts.append(Part("cap" if spec.logit_cap else "rounding", None, None, rest))
    return Attribution(target.id, target.token, logit, parts, target.versus)


def _run_between_sites(backend: Backend, inputs: dict[str, Floats], sites: list[str]) -> Work[dict[str, Floats]]:
    """Put rows in at some sites and read the later `sites`, which applies the weights between them on any backend."""
    count = len(next(iter(inputs.values())))
    chunk_size = backend.spec.max_positions
    parts = []
    for start in range(0, count, chunk_size):
        edits = tuple(Edit(site, rows[start : start + chunk_size], overwrites=True) for site, rows in inputs.items())
        ids = [0] * min(chunk_size, count - start)
        parts.append((yield from forward(ForwardRequest(ids, len(ids), tuple(sites), edits, cacheable=False))).sites)
    return {site: np.concatenate([part[site] for part in parts]) for site in sites}


def attribute_heads(
    backend: Backend, ids: list[int], edits: tuple[Edit, ...], target: TargetLogit
) -> Work[tuple[list[HeadShare], list[AttentionShare]]]:
    """Measure each head's output `z`, after the output projection, and each block's attention as a whole."""
    spec = backend.spec
    blocks = [block for block, layer in enumerate(spec.layers) if layer.heads]
    final = stream_sites(backend)[-1]
    sites = final, *(f"{block}.{part}" for block in blocks for part in ("heads", "out", "attn"))
    states = yield from forward(ForwardRequest(ids, sites=sites, edits=edits))
    values = {site: rows[0] for site, rows in states.sites.items()}
    edits = tuple(edit for edit in edits if edit.reaches(len(ids) - 1))
    readout = _Readout(backend, values[final], edits, target)

    # The output projection gets a row for each head's `z` alone, and then a row of zeros, which gives its bias.
    rows = max(layer.heads for layer in spec.layers) + 1
    alone = {}
    for block in blocks:
        by_head = values[f"{block}.heads"].reshape(spec.layers[block].heads, -1)
        alone[f"{block}.heads"] = (np.eye(rows, len(by_head))[..., None] * by_head).reshape(rows, -1)
    projected = yield from _run_between_sites(backend, alone, [f"{block}.out" for block in blocks])
    gains: dict[int, Floats] = {}
    if spec.post_norm or spec.residual_scale != 1:
        # An RMSNorm or a constant after attention scales each dimension by one factor, for all heads alike.
        raw = {block: values[f"{block}.out"] for block in blocks}
        inputs = {f"{block}.out": output[None] for block, output in raw.items()}
        scaled = yield from _run_between_sites(backend, inputs, [f"{block}.attn" for block in blocks])
        gains = {block: scaled[f"{block}.attn"][0] / np.where(output, output, 1) for block, output in raw.items()}

    overwritten = {edit.site for edit in edits if edit.overwrites}
    heads = []
    totals = []
    for block in blocks:
        *outputs, bias = projected[f"{block}.out"]
        outputs = outputs[: spec.layers[block].heads]
        shares = [readout.contribution((output - bias) * gains.get(block, 1), block) for output in outputs]
        if overwritten & {f"{block}.out", f"{block}.attn"}:
            shares = [0.0] * len(shares)
        heads += [HeadShare(block, head, share) for head, share in enumerate(shares)]
        total = readout.contribution(values[f"{block}.attn"], block)
        totals.append(AttentionShare(block, total - math.fsum(shares), total))
    return heads, totals

"""Who wrote a logit. The last position's stream is a sum of what the embedding and each block wrote to it."""

import math

import numpy as np

from unembed.arrays import Floats
from unembed.backends.base import Backend
from unembed.backends.edits import Edit
from unembed.results.interpretability import Attribution, Part, TargetLogit

_WRITERS = {"attn": "attention", "mlp": "mlp", "embed": "block_embedding"}


def stream_sites(backend: Backend) -> tuple[str, ...]:
    """The residual stream after the embedding and after each block."""
    return "embed", *map(str, range(len(backend.spec.layers)))


def writer_sites(backend: Backend) -> dict[str, tuple[int, str]]:
    """What the blocks add to the stream, each with its block and the name of its part."""
    blocks = range(len(backend.spec.layers))
    every = {f"{block}.{site}": (block, name) for block in blocks for site, name in _WRITERS.items()}
    return {site: writer for site, writer in every.items() if site in backend.sites}


def _logit_direction(target: TargetLogit, backend: Backend) -> Floats:
    """Softmax ignores what is added to every logit, so a lone token is measured against the average one."""
    row = backend.rows("head", [target.id])[0].astype(np.float64)
    rival = backend.vector("mean_head_row") if target.versus_id is None else backend.rows("head", [target.versus_id])[0]
    direction: Floats = row - rival
    return direction


class Readout:
    """The final norm is linear once its divisor is fixed at the real one, so each writer has its own share."""

    def __init__(self, backend: Backend, final_stream: Floats, edits: tuple[Edit, ...], followed: TargetLogit) -> None:
        spec = backend.spec
        weight, bias = backend.vector("norm_weight"), backend.vector("norm_bias")
        stream = final_stream.astype(np.float64)
        if spec.layer_norm:
            stream -= stream.mean()
        divisor = math.sqrt(np.mean(stream**2) + spec.eps)
        direction = _logit_direction(followed, backend) * spec.logit_scale
        self._worth = direction * weight / divisor  # of one unit in each dimension of the stream
        if spec.layer_norm:
            self._worth -= self._worth.mean()
        self.bias = float(direction @ bias)
        self.shift = float((stream / divisor * weight + bias) @ backend.vector("mean_head_row")) * spec.logit_scale

        # How much of the stream after the embedding and after each block is left at the end.
        self._gains = backend.vector("stream_gains").tolist()
        overwritten = {edit.site for edit in edits if edit.overwrites}
        passed_on = [0.0 if str(block) in overwritten else gain for block, gain in enumerate(self._gains)]
        self._left = [math.prod(passed_on[block:]) for block in range(len(passed_on) + 1)]

    def share(self, written: Floats, block: int) -> float:
        """Of what is written to the stream within a block. After the last, that is the count of blocks."""
        return float(written @ self._worth) * self._left[block]

    def edit_share(self, before: Floats, after: Floats, block: int, overwrites: bool) -> float:
        """Of an edit to the stream, which was `before` without the block's own gain."""
        return self.share(after if overwrites else after - before * self._gains[block], block + 1)


def _stream_parts(backend: Backend, values: dict[str, Floats], edits: tuple[Edit, ...], readout: Readout) -> list[Part]:
    streams = [values[site] for site in stream_sites(backend)]
    writers = writer_sites(backend)
    parts = [Part("embedding", None, None, readout.share(streams[0], 0))]
    for block in range(len(backend.spec.layers)):
        written = {name: values[site] for site, (own_block, name) in writers.items() if own_block == block}
        parts += [Part(name, block, block, readout.share(vector, block)) for name, vector in written.items()]
        if own_edits := [edit for edit in edits if edit.site == str(block)]:
            before = sum(written.values(), streams[block])
            share = readout.edit_share(before, streams[block + 1], block, any(edit.overwrites for edit in own_edits))
            parts.append(Part("intervention", block, block, share))
    return parts


def attribute(
    backend: Backend, values: dict[str, Floats], edits: tuple[Edit, ...], followed: TargetLogit, logit: float
) -> Attribution:
    """`values` has the last position's vector for each of the stream's and the writers' sites."""
    spec = backend.spec
    readout = Readout(backend, values[stream_sites(backend)[-1]], edits, followed)
    parts = _stream_parts(backend, values, edits, readout)
    shift = readout.shift
    if spec.layer_norm:
        parts.append(Part("bias", None, None, readout.bias))
    if spec.head_bias:
        biases = backend.vector("head_bias") * spec.logit_scale
        average = float(biases.mean()) if followed.versus is None else 0.0
        parts.append(Part("head_bias", None, None, followed.value(biases) - average))
        shift += average
    if followed.versus is None:
        parts.append(Part("shift", None, None, shift))
    if spec.logit_cap or backend.is_quantized:  # with both, the cap's part has the rounding in it
        rest = logit - math.fsum(part.logit for part in parts)
        parts.append(Part("cap" if spec.logit_cap else "rounding", None, None, rest))
    return Attribution(followed.id, followed.token, logit, parts, followed.versus)

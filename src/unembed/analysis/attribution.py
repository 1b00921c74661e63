"""Who wrote a logit. The last position's stream is a sum of what the embedding and each block wrote to it."""

import math
from dataclasses import dataclass, field

import numpy as np

from unembed.analysis.followed import Followed
from unembed.arrays import Floats
from unembed.backends.base import Backend
from unembed.backends.edits import Edit
from unembed.records import OPTIONAL, Record


@dataclass(slots=True)
class Part(Record):
    """What something adds to the followed logit, beyond what it adds to the average token's."""

    name: str  # embedding, attention, mlp, intervention, bias (the final norm's), shift (common to all) or rounding
    layer: int | None  # 0 is the embedding
    block: int | None  # one less
    logit: float


@dataclass(slots=True)
class Attribution(Record):
    id: int
    token: str
    logit: float
    parts: list[Part]
    versus: str | None = field(default=None, metadata=OPTIONAL)  # then the logit is the lead over this token's


def stream_sites(backend: Backend) -> tuple[str, ...]:
    """The residual stream after the embedding and after each block."""
    return "embed", *map(str, range(len(backend.spec.layers)))


def writer_sites(backend: Backend) -> tuple[str, ...]:
    return tuple(f"{block}.{part}" for block in range(len(backend.spec.layers)) for part in ("attn", "mlp"))


class Readout:
    """The final norm is linear once its divisor is fixed at the real one, so each writer has its own share."""

    def __init__(self, backend: Backend, final_stream: Floats, followed: Followed) -> None:
        spec = backend.spec
        weight, bias = backend.final_norm()
        stream = final_stream.astype(np.float64)
        if spec.layer_norm:
            stream -= stream.mean()
        divisor = math.sqrt(np.mean(stream**2) + spec.eps)
        direction = followed.direction(backend)
        self._worth = direction * weight / divisor  # of one unit in each dimension of the stream
        if spec.layer_norm:
            self._worth -= self._worth.mean()
        self.bias = float(direction @ bias)
        self.shift = float((stream / divisor * weight + bias) @ backend.mean_head_row())

    def share(self, written: Floats) -> float:
        return float(written @ self._worth)


def attribute(
    backend: Backend, values: dict[str, Floats], edits: tuple[Edit, ...], followed: Followed, logit: float
) -> Attribution:
    """`values` has the last position's vector for each of the stream's and the writers' sites."""
    streams = [values[site] for site in stream_sites(backend)]
    readout = Readout(backend, streams[-1], followed)
    parts = [Part("embedding", 0, None, readout.share(streams[0]))]
    for block in range(len(backend.spec.layers)):
        attended, transformed = values[f"{block}.attn"], values[f"{block}.mlp"]
        parts.append(Part("attention", block + 1, block, readout.share(attended)))
        parts.append(Part("mlp", block + 1, block, readout.share(transformed)))
        if any(edit.site == str(block) for edit in edits):
            change = streams[block + 1] - (streams[block] + attended + transformed)
            parts.append(Part("intervention", block + 1, block, readout.share(change)))
    if backend.spec.layer_norm:
        parts.append(Part("bias", None, None, readout.bias))
    if followed.versus is None:
        parts.append(Part("shift", None, None, readout.shift))
    if backend.is_quantized:
        parts.append(Part("rounding", None, None, logit - math.fsum(part.logit for part in parts)))
    return Attribution(followed.id, followed.token, logit, parts, followed.versus)

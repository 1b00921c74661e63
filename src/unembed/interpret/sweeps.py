"""What changing each of many sites, one at a time, does to the followed logit. The variants share their passes."""

from typing import Literal

import numpy as np

from unembed.arrays import Floats
from unembed.backends.base import MAX_ROWS, Backend
from unembed.backends.edits import Edit
from unembed.decoding.distribution import Distribution
from unembed.engine.interventions import ablation
from unembed.engine.requests import (
    MAX_LOGIT_ROWS,
    Emit,
    ForwardRequest,
    Progress,
    Work,
    forward,
    forward_together,
    next_logits,
    project,
)
from unembed.engine.sites import heads_of, resolve_site
from unembed.results.interpretability import Effect, TargetLogit
from unembed.text.tokenizer import Tokenizer

type SweepKind = Literal["heads", "blocks"]


def _sites(kind: SweepKind, backend: Backend) -> dict[str, tuple[int, int | None]]:
    """By name, each with its layer and any head."""
    if kind == "heads":
        return {f"{block}.{head}": (block, head) for block, head in heads_of(backend)}
    return {f"{block}.{part}": (block, None) for block in range(len(backend.spec.layers)) for part in ("attn", "mlp")}


def sweep(
    backend: Backend,
    tokenizer: Tokenizer,
    ids: list[int],
    kind: SweepKind,
    other: list[int] | None,
    followed: TargetLogit,
    progress: bool,
) -> Work[list[Effect]]:
    """Each site is zeroed, or given the values that it has for the `other` prompt."""
    swept = _sites(kind, backend)
    names = list(swept)
    places = {name: resolve_site(name, backend) for name in names}
    baseline = Distribution((yield from next_logits(ids)), tokenizer)
    others: dict[str, Floats] = {}
    if other:
        sites = tuple({place.site for place in places.values()})
        others = (yield from forward(ForwardRequest(other, wanted=len(other), sites=sites))).sites

    def variant(name: str) -> ForwardRequest:
        place = places[name]
        edit = ablation(name, backend)
        if other:
            edit = Edit(place.site, others[place.site][:, place.columns], True, place.first_column)
        return ForwardRequest(ids, edits=(edit,), cacheable=False)

    effects: list[Effect] = []
    at_once = max(1, min(MAX_LOGIT_ROWS, MAX_ROWS // len(ids)))
    for start in range(0, len(names), at_once):
        some = names[start : start + at_once]
        states = yield from forward_together([variant(name) for name in some])
        logits = yield from project(np.concatenate([each.hidden for each in states]))
        for name, row in zip(some, logits, strict=True):
            change = followed.value(row.values) - followed.value(baseline.logits)
            logprob = Distribution(row, tokenizer).logprob(followed.id)
            effects.append(Effect(name, *swept[name], change, logprob - baseline.logprob(followed.id)))
        if progress:
            yield Emit(Progress(len(effects), len(names)))
    return effects

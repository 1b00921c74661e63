"""Ablation and activation patching: change each of many sites in turn, and measure the effect on the target logit.

A kind of sweep is a function in `SWEEPS` that lists its sites. Results and views go by the sites, not by the kind.
"""

from collections.abc import Callable
from dataclasses import replace
from itertools import batched

import numpy as np

from unembed.arrays import Floats
from unembed.backends.base import MAX_ROWS, Backend
from unembed.decoding.distribution import Distribution
from unembed.engine.requests import (
    MAX_LOGIT_ROWS,
    Emit,
    ForwardRequest,
    Progress,
    Work,
    forward,
    forward_together,
    project,
)
from unembed.errors import InputError, SettingError
from unembed.interventions import ablation, heads_of, resolve_site
from unembed.results.interpretability import Effect, TargetLogit
from unembed.text.tokenizer import Tokenizer

type SweptSites = dict[str, tuple[int, int | None]]  # each site's layer and any head, by the site's name


def _heads(backend: Backend) -> SweptSites:
    """List each attention head's output `z`."""
    return {f"{block}.{head}": (block, head) for block, head in heads_of(backend)}


def _blocks(backend: Backend) -> SweptSites:
    """List what each block's attention and MLP add to the residual stream."""
    return {f"{block}.{part}": (block, None) for block in range(len(backend.spec.layers)) for part in ("attn", "mlp")}


SWEEPS: dict[str, Callable[[Backend], SweptSites]] = {"heads": _heads, "blocks": _blocks}


class Sweep:
    """Zeroes each site in turn, or with `source_ids` patches in the activations that the site has for that prompt."""

    def __init__(self, backend: Backend, kind: str, ids: list[int], source_ids: list[int] | None) -> None:
        self._backend = backend
        self._ids = ids
        self._source_ids = source_ids
        self._sites = SWEEPS[kind](backend)
        if not self._sites:
            raise InputError(f"This model has no {kind}.")
        if source_ids is not None and len(source_ids) != len(ids):
            raise SettingError(
                f"The prompt has {len(ids)} tokens and `patch_from` has {len(source_ids)}. Activations are patched "
                "position by position, so the two need equally many."
            )

    def _request(self, name: str, source: dict[str, Floats]) -> ForwardRequest:
        edit = ablation(name, self._backend)
        if source:
            edit = replace(edit, values=source[edit.site][:, edit.columns])
        return ForwardRequest(self._ids, edits=(edit,), cacheable=False)

    def run(self, tokenizer: Tokenizer, target: TargetLogit, base: Distribution, progress: bool) -> Work[list[Effect]]:
        """Measure each site's effect against `base`, the prompt's own distribution. The runs share forward passes."""
        source: dict[str, Floats] = {}
        if source_ids := self._source_ids:
            sites = tuple({resolve_site(name, self._backend).site for name in self._sites})
            source = (yield from forward(ForwardRequest(source_ids, len(source_ids), sites))).sites
        effects: list[Effect] = []
        for names in batched(self._sites, max(1, min(MAX_LOGIT_ROWS, MAX_ROWS // len(self._ids))), strict=False):
            states = yield from forward_together([self._request(name, source) for name in names])
            logits = yield from project(np.concatenate([each.hidden for each in states]))
            for name, row in zip(names, logits, strict=True):
                change = target.value(row.values) - target.value(base.logits)
                logprob_change = Distribution(row, tokenizer).logprob(target.id) - base.logprob(target.id)
                effects.append(Effect(name, *self._sites[name], change, logprob_change))
            if progress:
                yield Emit(Progress(len(effects), len(self._sites)))
        return effects

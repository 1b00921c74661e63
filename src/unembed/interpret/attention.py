"""Attention patterns. The backends never hold a whole pattern, so it is computed here from the queries and keys."""

import re
from collections.abc import Sequence

import numpy as np

from unembed.arrays import Floats, Mask
from unembed.backends.base import Backend
from unembed.engine.requests import ForwardRequest, Work, forward
from unembed.errors import SettingError
from unembed.interventions.sites import canonical_head_name, heads_of
from unembed.results.interpretability import Attention

MAX_ATTENTION_WEIGHTS = 50_000_000


def chosen_heads(names: Sequence[str], backend: Backend, positions: int) -> list[tuple[int, int]]:
    """Resolve names to (block, head) pairs. A name is a head, a block (for all its heads) or "all"."""
    attentions = backend.spec.attentions
    every = [(block, head) for block, head in heads_of(backend) if block in attentions]
    chosen = []
    for name in map(canonical_head_name, names):
        block_name = re.sub(r"\.(attn|heads)$", "", name)
        named = [(b, h) for b, h in every if name in ("all", f"{b}.{h}") or block_name == str(b)]
        if not named:
            if len(attentions) < len(backend.spec.layers):
                raise SettingError(
                    f"`attention` can't show {name[:40]!r}. This model attends only in the blocks "
                    f"{', '.join(map(str, attentions)) or 'none'}: the others are recurrent, with no pattern."
                )
            last = "{}.{}".format(*every[-1])
            raise SettingError(f"`attention` takes a head from 0.0 to {last}, a block or all, not {name[:40]!r}.")
        chosen += named
    chosen = list(dict.fromkeys(chosen))
    if (count := len(chosen) * positions**2) > MAX_ATTENTION_WEIGHTS:
        raise SettingError(
            f"That is {count:,} attention weights, and the limit is {MAX_ATTENTION_WEIGHTS:,}. "
            "Give `attention` fewer heads, or shorten the prompt."
        )
    return chosen


def _mean_weight(pattern: Floats, targets: Mask) -> float | None:
    positions = np.count_nonzero(targets.any(axis=1))
    return float(pattern.sum(where=targets, dtype=np.float64) / positions) if positions else None


def attention_patterns(backend: Backend, ids: list[int], heads: list[tuple[int, int]]) -> Work[list[Attention]]:
    """Compute the pattern of each (block, head), with its previous-token, duplicate-token and induction scores."""
    layers = backend.spec.attentions
    key_sites = {block: f"{block if layers[block].source is None else layers[block].source}.k" for block, _ in heads}
    sites = *(f"{block}.q" for block in key_sites), *key_sites.values()
    states = yield from forward(ForwardRequest(ids, wanted=len(ids), sites=sites))

    count = len(ids)
    causal = np.tri(count, dtype=bool)
    previous = np.eye(count, k=-1, dtype=bool)
    duplicates = np.tril(np.equal.outer(ids, ids), -1)
    induction = np.roll(duplicates, 1, axis=1)

    results = []
    for block, head in heads:
        layer = layers[block]
        queries = states.sites[f"{block}.q"].reshape(count, layer.heads, -1)[:, head]
        kv_head = head * layer.kv_heads // layer.heads
        keys = states.sites[key_sites[block]].reshape(count, layer.kv_heads, -1)[:, kv_head]
        visible = np.triu(causal, 1 - layer.window) if layer.window else causal
        scores = queries @ keys.T * layer.scale
        if layer.cap:
            scores = np.tanh(scores / layer.cap) * layer.cap
        scores = np.where(visible, scores, -np.inf)
        weights: Floats = np.exp(scores - scores.max(axis=1, keepdims=True))
        weights /= weights.sum(axis=1, keepdims=True)
        means = [_mean_weight(weights, targets) for targets in (previous, duplicates, induction)]
        results.append(Attention(block, head, weights, *means))
    return results

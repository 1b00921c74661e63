"""Where heads look. The back ends never hold a whole pattern, so it is worked out from the queries and keys."""

import re
from collections.abc import Sequence

import numpy as np

from unembed.arrays import Floats, Mask
from unembed.backends.base import Backend
from unembed.engine.requests import ForwardRequest, Work, forward
from unembed.engine.sites import dotted, heads_of
from unembed.errors import SettingError
from unembed.results.interpretability import Attention

MAX_WEIGHTS = 50_000_000


def chosen_heads(names: Sequence[str], backend: Backend, positions: int) -> list[tuple[int, int]]:
    """A name is a head, a block for all its heads, or `all`."""
    attentions = backend.spec.attentions
    every = [(block, head) for block, head in heads_of(backend) if block in attentions]
    chosen = []
    for name in map(dotted, names):
        block_name = re.sub(r"\.(attn|heads)$", "", name)
        named = [
            (block, head) for block, head in every if name in ("all", f"{block}.{head}") or block_name == str(block)
        ]
        if not named:
            if not attentions.keys() >= {*range(len(backend.spec.layers))}:
                raise SettingError(
                    f"`attention` can't show {name[:40]!r}. This model attends only in the blocks "
                    f"{', '.join(map(str, attentions)) or 'none'}: the others carry a state along, and have no pattern."
                )
            block, head = every[-1]
            raise SettingError(
                f"`attention` takes a head from 0.0 to {block}.{head}, a block or all, not {name[:40]!r}."
            )
        chosen += named
    chosen = list(dict.fromkeys(chosen))
    if (count := len(chosen) * positions**2) > MAX_WEIGHTS:
        raise SettingError(
            f"That is {count:,} attention weights, and the limit is {MAX_WEIGHTS:,}. "
            "Give `attention` fewer heads, or shorten the prompt."
        )
    return chosen


def _mean_weight(pattern: Floats, targets: Mask) -> float | None:
    positions = np.count_nonzero(targets.any(axis=1))
    return float(pattern.sum(where=targets, dtype=np.float64) / positions) if positions else None


def attention_patterns(backend: Backend, ids: list[int], heads: list[tuple[int, int]]) -> Work[list[Attention]]:
    layers = backend.spec.attentions
    key_sites = {block: f"{block if layers[block].source is None else layers[block].source}.k" for block, _ in heads}
    sites = *(f"{block}.q" for block in key_sites), *key_sites.values()
    states = yield from forward(ForwardRequest(ids, wanted=len(ids), sites=sites))

    count = len(ids)
    causal = np.tri(count, dtype=bool)
    previous = np.eye(count, k=-1, dtype=bool)
    duplicates = np.tril(np.equal.outer(ids, ids), -1)
    followers = np.roll(duplicates, 1, axis=1)

    def pattern_of(block: int, head: int) -> Floats:
        layer = layers[block]
        queries = states.sites[f"{block}.q"].reshape(count, layer.heads, -1)[:, head]
        keys = states.sites[key_sites[block]].reshape(count, layer.kv_heads, -1)[
            :, head * layer.kv_heads // layer.heads
        ]
        visible = np.triu(causal, 1 - layer.window) if layer.window else causal
        scores = queries @ keys.T * layer.scale
        if layer.cap:
            scores = np.tanh(scores / layer.cap) * layer.cap
        scores = np.where(visible, scores, -np.inf)
        weights: Floats = np.exp(scores - scores.max(axis=1, keepdims=True))
        weights /= weights.sum(axis=1, keepdims=True)
        return weights

    results = []
    for block, head in heads:
        pattern = pattern_of(block, head)
        scores = [_mean_weight(pattern, targets) for targets in (previous, duplicates, followers)]
        results.append(Attention(block, head, pattern, *scores))
    return results

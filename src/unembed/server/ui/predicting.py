"""The calls that describe one token's prediction: its candidates, and the arithmetic of the output layer."""

from typing import Any

import numpy as np

from unembed.server.ui.calls import Call
from unembed.server.ui.commands import command_after, options_for, token_options
from unembed.server.ui.sampling import inspecting_keywords
from unembed.server.ui.writing import end_ids, ids_of

_MAX_CANDIDATES = 1000
_BINS = 120


def _inspect(call: Call, *options: object, **analyses: Any) -> dict[str, Any]:
    """Inspect the prediction after the body's `ids`, with its `token`. The `options` ask for the same `analyses`."""
    ids, token, keywords = ids_of(call), call.get("token", int), inspecting_keywords(call)
    inspection = call.model.inspect(ids, tokens=[token], **analyses, **keywords)
    options = *token_options(call.served, token), *options_for(keywords), *options
    command = command_after("inspect-logits", call.served, ids, *options)
    return {"inspection": inspection, "command": command, "end_ids": sorted(end_ids(call))}


def candidates(call: Call) -> object:
    if "top" not in call.body:
        return _inspect(call)
    top = min(max(call.get("top", int), 1), _MAX_CANDIDATES)
    return _inspect(call, "--top", top, top=top)


def output_layer(call: Call) -> object:
    """Explain the prediction, and add a histogram of all its logits."""
    answer = _inspect(call, "--explain", explain=True, logits=True)
    logits = answer["inspection"].logits[0].astype(float)
    counts, edges = np.histogram(logits, _BINS)
    return answer | {"spread": {"low": edges[0], "high": edges[-1], "median": np.median(logits), "counts": counts}}

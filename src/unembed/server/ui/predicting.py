"""The calls that describe one token's prediction: its candidates, and the arithmetic of the output layer."""

from unembed.server.ui.calls import Call
from unembed.server.ui.commands import command_after, options_for, token_options
from unembed.server.ui.sampling import inspecting_keywords
from unembed.server.ui.writing import end_ids


def _inspect(call: Call, top: int, explain: bool) -> object:
    """Inspect the prediction after the body's `ids`, with its `token` among the candidates."""
    ids, token, keywords = call.get("ids", list), call.get("token", int), inspecting_keywords(call)
    inspection = call.model.inspect(ids, tokens=[token], top=top, explain=explain, **keywords)
    options = [*token_options(call.served, token), *options_for(keywords | ({} if top == 10 else {"top": top}))]
    command = command_after("inspect-logits", call.served, ids, *options, *(["--explain"] if explain else []))
    return {"inspection": inspection, "command": command, "end_ids": sorted(end_ids(call))}


def candidates(call: Call) -> object:
    return _inspect(call, min(max(call.get("top", int, 10), 1), 1000), explain=False)


def output_layer(call: Call) -> object:
    return _inspect(call, 10, explain=True)

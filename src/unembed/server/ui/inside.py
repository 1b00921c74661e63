"""The call of the Inside view."""

from typing import Any

from unembed.results.page_records import page_record
from unembed.server.ui.calls import Call
from unembed.server.ui.commands import command_after, token_options
from unembed.server.ui.writing import ids_of

_TOP = 3


def inspect(call: Call) -> object:
    """Inspect the prediction of the body's `token` after its `ids`. Its other keys are those of `Model.inspect`."""
    ids, token = ids_of(call), call.get("token", int)
    switches: dict[str, Any] = {name: True for name in ("layers", "heads", "why") if call.get(name, bool, False)}
    sites: dict[str, Any] = {name: call.get(name, list, []) for name in ("attention", "ablate")}
    positions: Any = call.get("positions", str, "last")
    result = call.model.inspect(
        ids, tokens=[token], top=_TOP, positions=positions, progress=call.progress, **switches, **sites
    )

    options = [*token_options(call.served, token), *(f"--{name}" for name in switches)]
    options += [word for name, chosen in sites.items() for site in chosen for word in (f"--{name}", site)]
    options += ["--positions", positions] if positions != "last" else []
    return {
        "inspection": page_record(result),
        "attending_layers": list(call.model.checkpoint.spec.attentions),
        "command": command_after("inspect-logits", call.served, ids, *options, "--top", _TOP),
    }

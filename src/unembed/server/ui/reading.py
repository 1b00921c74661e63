"""The calls of the Reading view."""

from collections.abc import Sequence

from unembed.errors import InputError
from unembed.server.ui.calls import Call, ServedModel
from unembed.server.ui.commands import can_be_typed, command_line

MAX_CHARACTERS = 100_000  # which a link can still hold
_MAX_TYPED_CHARACTERS = 2_000
_TOP = 5


def _text(call: Call) -> str:
    """Return the body's text without any final newlines, so that it is the same when it is read from a file."""
    text = call.get("text", str).rstrip("\n")
    if len(text) > MAX_CHARACTERS:
        raise InputError(
            f"The text has {len(text):,} characters, and the page reads at most {MAX_CHARACTERS:,}. "
            "Shorten it, or use `unembed score -f FILE` in a terminal."
        )
    return text


def _command(program: str, models: Sequence[ServedModel], text: str) -> dict[str, str]:
    if len(text) <= _MAX_TYPED_CHARACTERS and can_be_typed(text):
        return {"command": command_line(program, models, "--top", _TOP, text=text)}
    return {"command": command_line(program, models, "--top", _TOP, "-f", "text.txt"), "file": "text.txt"}


def read(call: Call) -> object:
    """Score the body's `text`."""
    text = _text(call)
    result = call.model.score(text, top=_TOP, progress=call.progress)
    return {"score": result} | _command("unembed score", [call.served], text)


def compare(call: Call) -> object:
    """Compare the two models on the body's `text`."""
    if len(call.models) < 2:
        raise InputError("This server has only one model. To compare two, give `-m` twice.")
    text, (first, second) = _text(call), call.models
    result = first.model.compare(second.model, text, top=_TOP, progress=call.progress)
    return {"comparison": result} | _command("unembed compare", call.models, text)

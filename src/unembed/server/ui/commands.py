"""Writes the command line that gives the same result as one of the page's views."""

import shlex
from collections.abc import Mapping, Sequence
from typing import Any

from unembed.server.ui.calls import ServedModel
from unembed.settings.runtime import RUNTIME

_DECIDING_RESULTS = ("adapter", "tokenizer", "backend", "device", "quantize")
_FOR_EACH_MODEL = ("adapter", "quantize")  # as `unembed compare` takes them


def command_line(program: str, models: Sequence[ServedModel], *options: object, text: str | None = None) -> str:
    """Quote a command for a POSIX shell, with the options that load its `models`. `text` is the input."""
    words = program.split()
    for index, (model, name) in enumerate(models):
        words += ["-m", name]
        for setting in _FOR_EACH_MODEL if index else _DECIDING_RESULTS:
            if (value := getattr(model.runtime, setting)) != RUNTIME[setting].default:
                words += [f"--{setting}", value]
    words += map(str, options)
    if text is not None:
        words += ["--", text] if text.startswith("-") else [text]
    return shlex.join(words)


def command_after(program: str, served: ServedModel, ids: list[int], *options: object) -> str:
    """Quote a command whose prompt is these tokens: as text if that gives the very same tokens, and else as ids."""
    model = served.model
    for start in (len(model.tokenizer.added_bos_ids), 0):
        text = model.tokenizer.token_bytes.bytes_of(ids[start:]).decode(errors="replace")
        text = text.removeprefix(" ") if model.tokenizer.adds_space else text
        if can_be_typed(text):
            encoded = model.prompts.encode_text(text, bos=None, heal_space=True)
            if encoded.ids == ids and not encoded.strips_space:
                return command_line(program, [served], *options, text=text)
    return command_line(program, [served], *options, "--ids", ",".join(map(str, ids)))


def can_be_typed(text: str) -> bool:
    """Return whether a text survives being pasted into a terminal as a command's TEXT, where `-` means stdin."""
    return text not in ("", "-") and text.replace("\n", "").isprintable()


def token_options(served: ServedModel, token: int) -> list[object]:
    """Return the options of `inspect-logits` that name a token: by its text if that means it alone, and else by id."""
    tokenizer = served.model.tokenizer
    text = tokenizer.piece(token).text
    is_plain = text.isprintable() and "\\" not in text and tokenizer.encode_continuation(text) == [token]
    return ["--token", text] if is_plain else ["--token-id", token]


def options_for(settings: Mapping[str, Any]) -> list[object]:
    """Return the options that give these numeric settings, and any `logit_bias`."""
    options: list[object] = []
    for name, value in settings.items():
        for each in [f"{token}={bias}" for token, bias in value.items()] if name == "logit_bias" else [value]:
            options += [f"--{name.replace('_', '-')}", each]
    return options

"""Writes the command line that gives the same result as one of the page's views."""

import shlex
from collections.abc import Sequence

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

"""What a command runs with: flags and environment variables first, then the preset."""

from dataclasses import asdict
from typing import Any

from unembed.api import Model
from unembed.backends.choose import Runtime
from unembed.checkpoint.catalog import default_model
from unembed.cli.options import Input, ModelOptions, Sampling
from unembed.decoding.settings import CONSTRAINTS, NAMES, Settings
from unembed.errors import InputError
from unembed.presets import RUNTIME_NAMES, read_preset
from unembed.text.prompts import Prompt, conversation


def _biases(pairs: list[str]) -> dict[str, float]:
    biases = {}
    for pair in pairs:
        token, _, amount = pair.rpartition("=")
        try:
            biases[token] = float(amount if token else "")
        except ValueError as error:
            raise InputError(f"--logit-bias takes TOKEN=NUMBER, such as ' mat=-5', not {pair!r}.") from error
    return biases


class Session:
    def __init__(self, source: Input, model: ModelOptions, sampling: Sampling | None = None, **more: Any) -> None:
        flags = asdict(model) | (asdict(sampling) if sampling else {}) | more
        flags |= {"chat": source.chat, "system": source.system}
        flags["logit_bias"] = _biases(sampling.logit_bias) if sampling and sampling.logit_bias else None
        values = read_preset(model.config) if model.config else {}
        if any(flags.get(name) for name in CONSTRAINTS):
            values = {name: value for name, value in values.items() if name not in CONSTRAINTS}
        values |= {name: value for name, value in flags.items() if value is not None}
        self.system: str | None = None if source.chat is False else values.get("system")
        self.chat = bool(values.get("chat")) or self.system is not None
        self.settings: dict[str, Any] = {name: values[name] for name in NAMES if name in values}
        Settings().but(self.settings)  # refuse a bad setting before any download
        self._runtime = Runtime(**{name: values[name] for name in RUNTIME_NAMES if name in values})
        self._model_name: str = values.get("model", default_model(self.chat))

    def open_model(self) -> Model:
        model = Model(self._model_name, self._runtime)
        if self.chat:
            _ = model.prompts.template  # without one, fail once and not at every row
        return model

    def prompt(self, text: str) -> Prompt:
        return conversation(text, self.system) if self.chat else text

    def chat_row(self, row: dict[str, Any], key: str) -> dict[str, Any]:
        """Apply --chat to a batch row's text, and --system to messages that have none."""
        if isinstance(row.get(key), str):
            return row | {key: self.prompt(row[key])}
        match row.get("messages"):
            case [{"role": role}, *_] as messages if role != "system" and self.system is not None:
                return row | {"messages": [{"role": "system", "content": self.system}, *messages]}
        return row

"""What a command runs with: options and environment variables first, then the preset."""

from collections.abc import Collection
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from unembed.checkpoint.catalog import default_model
from unembed.cli.options import ModelChoice
from unembed.settings.call import SETTINGS, Settings, checked, overridden
from unembed.settings.presets import read_preset
from unembed.settings.runtime import RUNTIME, Runtime

if TYPE_CHECKING:
    from unembed.api.model import Model


class Setup:
    """Making one refuses any bad setting, before anything is read or downloaded."""

    def __init__(self, choice: ModelChoice, typed: dict[str, Any], applicable: Collection[str] = SETTINGS) -> None:
        """A preset may hold settings that are for other commands. Only the `applicable` ones are taken."""
        preset = read_preset(choice.config) if choice.config else {}
        self.settings = overridden(
            {name: value for name, value in preset.items() if name in applicable},
            checked({name: value for name, value in typed.items() if name not in RUNTIME}),
        )
        self.is_chat = Settings(**self.settings).is_chat
        self.runtime = Runtime(**{name: value for name, value in (preset | typed).items() if name in RUNTIME})
        self.model_name: str = preset.get("model", default_model(self.is_chat))
        if choice.model is not None:
            self.model_name = choice.model
        elif "model" not in preset and self.runtime.adapter:  # which then names its own base
            self.model_name = self.runtime.adapter
            self.runtime = replace(self.runtime, adapter=None)
        if self.is_chat:
            from unembed.chat import sandbox

            sandbox.warm_up()

    def open_model(self) -> Model:
        from unembed.api.model import Model

        return Model(self.model_name, self.runtime)

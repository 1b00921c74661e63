"""Presets: TOML files of settings, from `configs/` or a path."""

import tomllib
from dataclasses import fields
from pathlib import Path
from typing import Any

from unembed.backends.choose import Runtime
from unembed.checkpoint.catalog import CONFIGS, MODELS
from unembed.decoding import settings
from unembed.errors import InputError

RUNTIME_NAMES = [option.name for option in fields(Runtime)]
_TEXTS = ("model", "system")


def preset_names() -> list[str]:
    return sorted(path.stem for path in CONFIGS.glob("*.toml") if path != MODELS)


def read_preset(name: str) -> dict[str, Any]:
    """Keys are the long options' names, with dashes or underscores."""
    path = CONFIGS / f"{name}.toml" if name in preset_names() else Path(name).expanduser()
    if not path.exists():
        path = Path("configs", f"{name}.toml")
    try:
        with path.open("rb") as file:
            values = tomllib.loads(file.read(1 << 20).decode("utf-8-sig"))
    except FileNotFoundError as error:
        raise InputError(f"No preset {name!r}. Give a TOML file, or one of {', '.join(preset_names())}.") from error
    except (OSError, ValueError) as error:
        raise InputError(f"The preset {path} can't be read as UTF-8 TOML ({error}).") from error
    values = {key.replace("-", "_"): value for key, value in values.items()}
    try:
        if not all(isinstance(values.get(key, ""), str) for key in _TEXTS) or values.get("chat") not in (
            None,
            True,
            False,
        ):
            raise InputError("model and system must be strings, and chat true or false.")
        others = (*_TEXTS, "chat", *RUNTIME_NAMES)
        settings.Settings().but({key: value for key, value in values.items() if key not in others})
    except InputError as error:
        raise InputError(f"In the preset {path}: {error}") from error
    return values

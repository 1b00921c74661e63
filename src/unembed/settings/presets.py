"""Reads presets, which are TOML files of settings, from `configs/` or a path."""

import tomllib
from pathlib import Path
from typing import Any

from unembed.checkpoint.catalog import CONFIGS, MODELS
from unembed.errors import InputError
from unembed.settings.call import SETTINGS, Settings, checked
from unembed.settings.runtime import RUNTIME

_MAX_FILE_BYTES = 1 << 20


def preset_names() -> list[str]:
    return sorted(path.stem for path in CONFIGS.glob("*.toml") if path != MODELS)


def _find(name: str) -> Path:
    if name in preset_names():
        return CONFIGS / f"{name}.toml"
    path = Path(name).expanduser()
    return path if path.exists() else Path("configs", f"{name}.toml")


def _read(name: str, path: Path) -> dict[str, Any]:
    try:
        with path.open("rb") as file:
            data = file.read(_MAX_FILE_BYTES + 1)
        if len(data) <= _MAX_FILE_BYTES:
            return tomllib.loads(data.decode("utf-8-sig"))
    except FileNotFoundError as error:
        raise InputError(f"No preset {name!r}. Give a TOML file, or one of {', '.join(preset_names())}.") from error
    except (OSError, ValueError) as error:
        raise InputError(f"The preset {path} can't be read as UTF-8 TOML ({error}).") from error
    raise InputError(f"The preset {path} is over the limit of 1 MiB.")


def read_preset(name: str) -> dict[str, Any]:
    """Return a preset's checked settings, and its `model` if it has one. Keys may have dashes or underscores."""
    path = _find(name)
    written = _read(name, path)
    values = {key.replace("-", "_"): value for key, value in written.items()}
    try:
        if len(values) < len(written):
            raise InputError("A setting is given twice, once with dashes and once with underscores.")
        if not isinstance(values.get("model", ""), str):
            raise InputError("`model` must be a string.")
        for key in values.keys() & RUNTIME.keys():
            values[key] = RUNTIME[key].check(values[key])
        call_settings = {key: value for key, value in values.items() if key not in ("model", *RUNTIME)}
        call_settings = checked(call_settings, [*SETTINGS, "model", *RUNTIME])
        Settings(**call_settings)
    except InputError as error:
        raise InputError(f"In the preset {path}: {error}") from error
    return {key: value for key, value in values.items() if key not in SETTINGS} | call_settings

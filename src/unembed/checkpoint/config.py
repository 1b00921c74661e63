"""Read a checkpoint's JSON files, and check each setting's type and range."""

import json
from pathlib import Path
from typing import Any, NoReturn

from unembed.errors import CheckpointError

MAX_DIMENSION = 1 << 24
MAX_JSON_BYTES = 64 << 20


def check_not_lfs_pointer(path: Path) -> None:
    with path.open("rb") as file:
        if file.read(23) == b"version https://git-lfs":
            raise CheckpointError(f"{path} is a Git LFS pointer, not the file itself. Run `git lfs pull` beside it.")


def read_json(path: Path) -> dict[str, Any]:
    """Return the object in a JSON file, or an empty dict if there is no such file."""
    if not path.is_file():
        return {}
    if path.stat().st_size > MAX_JSON_BYTES:
        raise CheckpointError(f"{path} is over {MAX_JSON_BYTES >> 20} MiB, too large to be a settings file.")
    check_not_lfs_pointer(path)
    try:
        values = json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise CheckpointError(f"{path} is not valid JSON ({error}). Repair it or fetch it again.") from error
    if not isinstance(values, dict):
        raise CheckpointError(f"{path} must hold a JSON object. Repair it or fetch it again.")
    return values


class Config:
    """A Config wraps one object of a config file. A getter's `default` replaces a missing or null setting."""

    def __init__(self, values: dict[str, Any], file: str = "config.json") -> None:
        self.values = values
        self._file = file

    def get(self, key: str, default: Any = None) -> Any:
        value = self.values.get(key)
        return default if value is None else value

    def updated(self, **values: Any) -> Config:
        return Config(self.values | values, self._file)

    def with_defaults(self, **defaults: Any) -> Config:
        return self.updated(**{key: self.get(key, default) for key, default in defaults.items()})

    def invalid(self, key: str, wanted: str) -> NoReturn:
        state = f"is {json.dumps(self.values[key])[:60]}" if key in self.values else "is missing"
        raise CheckpointError(f"In {self._file}, `{key}` {state}; it must be {wanted}.")

    def unsupported(self, key: str, hint: str = "") -> NoReturn:
        value = json.dumps(self.values.get(key))[:60]
        raise CheckpointError(f"{self._file} sets `{key}` to {value}, which is not implemented. {hint}".strip())

    def forbid(self, *keys: str, hint: str = "") -> None:
        """Reject the config if any of these settings is turned on."""
        for key in keys:
            if self.get(key):
                self.unsupported(key, hint)

    def size(self, key: str, default: int | None = None, minimum: int = 1, maximum: int = MAX_DIMENSION) -> int:
        value = self.get(key, default)
        if type(value) is not int or not minimum <= value <= maximum:
            self.invalid(key, f"a whole number from {minimum} to {maximum:,}")
        return value

    def number(self, key: str, default: float | None = None) -> float:
        value = self.get(key, default)
        if type(value) not in (int, float) or not 0 < value < 1e30:
            self.invalid(key, "a positive number")
        return float(value)

    def flag(self, key: str, default: bool = False) -> bool:
        value = self.get(key, default)
        if value not in (True, False):
            self.invalid(key, "true or false")
        return bool(value)

    def section(self, key: str) -> Config:
        value = self.get(key, {})
        if not isinstance(value, dict):
            self.invalid(key, "an object")
        return Config(value, self._file)

    def per_layer(self, key: str, choices: tuple[Any, Any], default: list[bool]) -> list[bool]:
        """Read a list that has one of two `choices` for each layer, and return which layers have the second."""
        values = self.get(key)
        if values is None:
            return default
        if not isinstance(values, list) or len(values) < len(default) or any(v not in choices for v in values):
            self.invalid(key, f"a list with {choices[0]!r} or {choices[1]!r} for each of {len(default)} layers")
        return [value == choices[1] for value in values[: len(default)]]

"""Declares a setting as a dataclass field that knows its type of value, its help and its command-line option."""

import math
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import field, fields
from numbers import Integral, Real
from pathlib import Path
from typing import Any, NamedTuple

from unembed.errors import SettingError


class ValueType(NamedTuple):
    """Describes the values that a setting accepts."""

    description: str  # This completes the sentence "The setting must be ...".
    convert: Callable[[Any], Any]  # This converts a value to plain Python types, or raises ValueError.
    option_type: Any  # The command line parses the option as this type.
    metavar: str | None = None

    def check(self, name: str, value: Any) -> Any:
        """Return the value in plain Python types, or raise a SettingError that says what `name` must be."""
        try:
            return self.convert(value)
        except SettingError:  # This already says which part of the value is wrong.
            raise
        except ValueError:
            raise SettingError(f"`{name}` must be {self.description}, not {repr(value)[:60]}.") from None


class Declaration(NamedTuple):
    name: str
    default: Any
    kind: ValueType
    group: str
    help: str
    flags: tuple[str, ...]  # If there are none, the flag is the name with dashes.
    env: bool  # If true, the environment variable UNEMBED_<NAME> sets the option.

    def check(self, value: Any) -> Any:
        return self.kind.check(self.name, value)


def setting(group: str, default: Any, kind: ValueType, help: str, *flags: str, env: bool = False) -> Any:
    about = {"default": default, "kind": kind, "group": group, "help": help, "flags": flags, "env": env}
    return field(default_factory=lambda: default, metadata=about)


def declarations(settings_class: Any) -> dict[str, Declaration]:
    return {each.name: Declaration(each.name, **each.metadata) for each in fields(settings_class)}


def _require(condition: object) -> None:
    if not condition:
        raise ValueError


def integer(least: int = 0, most: int = 2**63 - 1, description: str = "") -> ValueType:
    def convert(value: Any) -> int:
        if isinstance(value, float) and value.is_integer() and abs(value) < 2**53:  # pandas exports 3 as 3.0.
            value = int(value)
        _require(isinstance(value, Integral) and not isinstance(value, bool) and least <= int(value) <= most)
        return int(value)

    return ValueType(description or f"a whole number, {least} or more", convert, int, "N")


def number(least: float, most: float, description: str) -> ValueType:
    def convert(value: Any) -> float:
        _require(isinstance(value, Real) and not isinstance(value, bool))
        _require(least <= value <= most)
        return float(value)

    return ValueType(description, convert, float, "X")


def _instance(kind: Any) -> Callable[[Any], Any]:
    def convert(value: Any) -> Any:
        _require(isinstance(value, kind))
        return value

    return convert


def text(metavar: str) -> ValueType:
    return ValueType("a string", _instance(str), str, metavar)


def name_or_path(metavar: str) -> ValueType:
    return ValueType("a name or a path", lambda value: os.fspath(_instance(str | os.PathLike)(value)), str, metavar)


def one_of(*names: str) -> ValueType:
    def convert(value: Any) -> Any:
        _require(isinstance(value, str) and value in names)
        return value

    return ValueType(f"one of {', '.join(names)}", convert, str, "NAME")


def _switch(value: Any) -> Any:
    return _instance(bool)(value.tolist() if hasattr(value, "tolist") else value)  # NumPy has a bool of its own.


def _texts(value: Any) -> tuple[str, ...]:
    if hasattr(value, "tolist"):  # It is a NumPy array or a pandas column.
        value = value.tolist()
    if isinstance(value, str):
        value = [value]
    _require(isinstance(value, Sequence) and all(isinstance(item, str) and item for item in value))
    return tuple(value)


def _biases(value: Any) -> dict[int | str, float]:
    _require(isinstance(value, Mapping))
    for token, bias in value.items():
        _require(isinstance(token, str | Integral) and isinstance(bias, Real))
        _require(abs(bias) <= 1e6 or bias == -math.inf)
    return {token if isinstance(token, str) else int(token): float(bias) for token, bias in value.items()}


def _named_values(value: Any) -> dict[str, Any]:
    _require(isinstance(value, Mapping) and all(isinstance(key, str) for key in value))
    return dict(value)


def _site_name(value: Any) -> str:
    # Floats are rejected, since the heads 9.1 and 9.10 would be equal.
    _require(isinstance(value, str | Integral) and not isinstance(value, bool))
    return str(value)


def _site_names(value: Any) -> tuple[str, ...]:
    if hasattr(value, "tolist"):
        value = value.tolist()
    return tuple(dict.fromkeys(map(_site_name, value if isinstance(value, list | tuple | range) else [value])))


def _site_values(value: Any) -> dict[str, Any]:
    import numpy as np

    _require(isinstance(value, Mapping))
    arrays = {}
    for site, given in value.items():
        # NumPy can't take a torch tensor directly if it is bfloat16 or requires a gradient.
        array = np.asarray(given.tolist() if hasattr(given, "detach") else given)
        while array.ndim > 2 and len(array) == 1:
            array = array[0]
        _require(array.ndim in (1, 2) and array.size and array.dtype.kind in "fiu")
        _require(np.abs(array).max() < np.float64(1e30))
        arrays[_site_name(site)] = array.astype(np.float32)
    return arrays


def _prompts(value: Any) -> tuple[Any, ...]:
    """Check only that this is a list of texts or of lists. Each prompt is checked when it is tokenized."""
    if hasattr(value, "tolist"):
        value = value.tolist()
    _require(isinstance(value, list | tuple) and value)
    prompts = tuple(each.tolist() if hasattr(each, "tolist") else each for each in value)
    _require(all(isinstance(each, str | list | tuple) and each for each in prompts))
    return prompts


PROMPTS = ValueType("a list of prompts", _prompts, Path, "FILE")
SITES = ValueType("a site's name in a string, or a list of them", _site_names, list[str], "SITE")
SITE_VALUES = ValueType(
    "sites, each with a vector or a matrix of numbers within ±1e30", _site_values, list[str], "SITE:FILE"
)
SWITCH = ValueType("true or false", _switch, bool)
TEXTS = ValueType("a non-empty string, or a list of them", _texts, list[str], "TEXT")
BIASES = ValueType("tokens with numbers from -1e6 to 1e6, or -inf", _biases, list[str], "TOKEN=X")
SCHEMA = ValueType("an object", _named_values, str, "SCHEMA")
VARIABLES = ValueType("an object", _named_values, list[str], "KEY=JSON")

"""The settings of a generation, checked in one place wherever they come from."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from numbers import Integral, Real
from typing import Any, TypedDict

from unembed.errors import InputError

CONSTRAINTS: dict[str, Any] = {"choice": (), "regex": None, "json_schema": None}  # each with its value when off
_BIG = 2**63 - 1
# name: (type, least, most, the same in words)
_RANGES: dict[str, tuple[Any, float, float, str]] = {
    "max_tokens": (Integral, 0, _BIG, "a whole number, 0 or more"),
    "temperature": (Real, 0, 1e6, "a number from 0 to 1e6"),
    "top_k": (Integral, 0, _BIG, "a whole number, 0 or more"),
    "top_p": (Real, 5e-324, 1, "above 0 and at most 1"),
    "min_p": (Real, 0, 1, "from 0 to 1"),
    "repeat_penalty": (Real, 1e-6, 1e6, "a number from 1e-6 to 1e6"),
    "presence_penalty": (Real, -1e6, 1e6, "a number from -1e6 to 1e6"),
    "frequency_penalty": (Real, -1e6, 1e6, "a number from -1e6 to 1e6"),
    "seed": (Integral, 0, 2**64 - 1, "a whole number from 0 to 2^64 - 1"),
    "top": (Integral, 0, _BIG, "a whole number, 0 or more"),
}


class Options(TypedDict, total=False):
    """The fields of Settings as keyword arguments."""

    max_tokens: int
    temperature: float
    top_k: int
    top_p: float
    min_p: float
    repeat_penalty: float
    presence_penalty: float
    frequency_penalty: float
    logit_bias: Mapping[Any, float]
    seed: int | None
    stop: Sequence[str]
    ignore_eos: bool
    choice: Sequence[str]
    regex: str | None
    json_schema: Mapping[str, Any] | None
    top: int
    speculate: bool


def _wrong(name: str, wanted: str, value: object) -> InputError:
    return InputError(f"{name} (--{name.replace('_', '-')}) must be {wanted}, not {repr(value)[:60]}.")


def check_range(name: str, value: Any) -> None:
    kind, least, most, wanted = _RANGES[name]
    if isinstance(value, bool) or not isinstance(value, kind) or not least <= value <= most:
        raise _wrong(name, wanted, value)


@dataclass(frozen=True)
class Settings:
    max_tokens: int = 128
    temperature: float = 0.8
    top_k: int = 40
    top_p: float = 0.95
    min_p: float = 0.0
    repeat_penalty: float = 1.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    logit_bias: Mapping[int | str, float] = field(default_factory=dict)  # by token id, or by a token's text
    seed: int | None = None
    stop: Sequence[str] = ()
    ignore_eos: bool = False
    choice: Sequence[str] = ()
    regex: str | None = None
    json_schema: Mapping[str, Any] | None = None
    top: int = 5  # candidates recorded at each position
    speculate: bool = True

    def __post_init__(self) -> None:
        for name in _RANGES:
            if name != "seed" or self.seed is not None:
                check_range(name, value := getattr(self, name))
                object.__setattr__(
                    self, name, int(value) if isinstance(value, Integral) else float(value)
                )  # not NumPy's
        for name in ("stop", "choice"):
            texts = getattr(self, name)
            texts = [texts] if isinstance(texts, str) else texts
            if not isinstance(texts, Sequence) or not all(isinstance(text, str) and text for text in texts):
                raise _wrong(name, "text that isn't empty", texts)
            object.__setattr__(self, name, tuple(texts))
        kinds = {"ignore_eos": bool, "speculate": bool, "regex": str | None, "json_schema": Mapping | None}
        for (name, kind), wanted in zip(kinds.items(), ["true or false"] * 2 + ["a string", "an object"], strict=True):
            if not isinstance(getattr(self, name), kind):
                raise _wrong(name, wanted, getattr(self, name))
        if not isinstance(self.logit_bias, Mapping) or not all(
            isinstance(bias, Real) and (abs(float(bias)) <= 1e6 or bias == -math.inf)
            for bias in self.logit_bias.values()
        ):
            raise _wrong("logit_bias", "tokens with numbers from -1e6 to 1e6, or -inf", self.logit_bias)
        if bool(self.choice) + (self.regex is not None) + (self.json_schema is not None) > 1:
            raise InputError("Give only one of --choice, --regex and --json-schema.")
        if self.constrained and (self.stop or self.ignore_eos):
            raise InputError("A constraint decides where the text ends, so it doesn't go with --stop or --ignore-eos.")

    @property
    def constrained(self) -> bool:
        return bool(self.choice) or self.regex is not None or self.json_schema is not None

    def but(self, changes: Mapping[str, Any]) -> "Settings":
        if unknown := [name for name in changes if name not in NAMES]:
            raise InputError(f"No setting {unknown[0]!r}. The settings are {', '.join(NAMES)}.")
        cleared = CONSTRAINTS if any(changes.get(name) for name in CONSTRAINTS) else {}  # a new one replaces the old
        return replace(self, **{**cleared, **changes})


NAMES = [setting.name for setting in fields(Settings)]
_THEIR_NAMES = {"max_new_tokens": "max_tokens", "repetition_penalty": "repeat_penalty"}
_THEIR_NAMES |= {name: name for name in ("temperature", "top_k", "top_p", "min_p")}


def model_defaults(generation_config: Mapping[str, Any]) -> Settings:
    """Our defaults, with what a checkpoint's generation_config.json says about sampling."""
    given = {ours: generation_config.get(theirs) for theirs, ours in _THEIR_NAMES.items()}
    if generation_config.get("do_sample") is False:
        given["temperature"] = 0.0
    if given["top_k"] == -1:  # how vLLM spells "off"
        given["top_k"] = 0
    try:
        return Settings().but({name: value for name, value in given.items() if value is not None})
    except InputError as error:
        raise InputError(f"In the model's generation_config.json: {error}") from error

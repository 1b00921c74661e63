"""What a caller wants to know about a prompt, checked."""

from collections.abc import Sequence
from dataclasses import dataclass, fields
from typing import Any, Literal

from unembed.errors import InputError, SettingError
from unembed.interpret.sweeps import SweepKind
from unembed.prompts import Prompt
from unembed.settings.call import INSPECTING, checked
from unembed.settings.declaring import SITES, TEXTS, ValueType


def row_settings(has_sweep: bool) -> list[str]:
    """The keys that a batch's row may set. Without a sweep, a `patch_from` is only data."""
    return [*INSPECTING, "token", "versus", *(["patch_from"] if has_sweep else [])]


def _tidy(value: object, kind: ValueType, what: str) -> tuple[str, ...]:
    try:
        texts: tuple[str, ...] = kind.tidy(value)
    except ValueError:
        raise SettingError(f"{what} must be {kind.wanted}.") from None
    return texts


@dataclass
class Question:
    tokens: Sequence[str] = ()  # texts to find. Analyses follow the first one, or else the likeliest token.
    versus: str | None = None
    positions: Literal["last", "all"] = "last"
    layers: bool = False
    explain: bool = False
    heads: bool = False
    attention: Sequence[str] = ()
    sweep: SweepKind | None = None
    patch_from: Prompt | None = None
    sites: Sequence[str] = ()
    logits: bool = False

    def __post_init__(self) -> None:
        self.tokens = _tidy(self.tokens, TEXTS, "The tokens to find")
        self.attention = _tidy(self.attention, SITES, "`attention`")
        self.sites = _tidy(self.sites, SITES, "The sites to read")
        if self.positions not in ("last", "all"):
            raise InputError(f"positions must be last or all, not {self.positions!r}.")
        if self.sweep not in (None, "heads", "blocks"):
            raise SettingError(f"`sweep` must be heads or blocks, not {self.sweep!r}.")
        if self.sweep and self.positions == "all":
            raise SettingError("`sweep` follows the logit at the last position, so it doesn't go with `positions` all.")
        if self.patch_from is not None and not self.sweep:
            raise SettingError("`patch_from` gives a sweep its values, so add `sweep` heads or blocks.")
        if self.versus is not None and not (isinstance(self.versus, str) and self.versus):
            raise SettingError("`versus` must be text that isn't empty.")


def question_and_settings(keywords: dict[str, Any]) -> tuple[Question, dict[str, Any]]:
    names = [each.name for each in fields(Question)]
    question = Question(**{name: value for name, value in keywords.items() if name in names and value is not None})
    settings = {name: value for name, value in keywords.items() if name not in names}
    return question, checked(settings, [*names, *INSPECTING])

"""The analyses that a call to `inspect` asks for."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields
from numbers import Integral
from typing import Any, Literal

from unembed.errors import SettingError
from unembed.interpret.sweeps import SWEEPS
from unembed.prompts import Prompt
from unembed.settings.call import INSPECTING, checked
from unembed.settings.declaring import SITES, SWITCH, one_of

_VALUE_TYPES = {
    "positions": one_of("last", "all"),
    "sweep_site": one_of("attn", "mlp"),
    **dict.fromkeys(("attention", "sites", "to"), SITES),
    **dict.fromkeys(("layers", "explain", "heads", "experts", "noise", "why", "logits"), SWITCH),
}


def row_settings(has_sweep: bool, has_noise: bool) -> list[str]:
    """List the keys that a batch's row may set. A `patch_from` or `subject` that has no use is the user's own data."""
    return [*INSPECTING, "token", "versus", *(["patch_from"] if has_sweep else []), *(["subject"] if has_noise else [])]


def _texts_and_ids(value: Any) -> tuple[str | int, ...]:
    items = value.tolist() if hasattr(value, "tolist") else value
    items = items if isinstance(items, list | tuple) else [items]
    if not all(isinstance(item, str | Integral) and not isinstance(item, bool) and item != "" for item in items):
        raise SettingError("The tokens to find must be non-empty strings or token ids.")
    return tuple(item if isinstance(item, str) else int(item) for item in items)


@dataclass
class InspectRequest:
    """The keywords of `Model.inspect` that aren't settings, which are checked here and documented there."""

    tokens: Sequence[str | int] = ()  # the first gives the target logit, which is otherwise the top token's
    versus: str | None = None
    positions: Literal["last", "all"] = "last"
    layers: bool = False
    explain: bool = False
    heads: bool = False
    attention: Sequence[str] = ()
    experts: bool = False
    sweep: str | None = None  # a key of SWEEPS
    sweep_site: Literal["attn", "mlp"] | None = None
    patch_from: Prompt | None = None
    noise: bool = False
    subject: str | None = None
    to: Sequence[str] = ()
    why: bool = False
    sites: Sequence[str] = ()
    logits: bool = False

    def __post_init__(self) -> None:
        self.tokens = _texts_and_ids(self.tokens)
        for name, kind in _VALUE_TYPES.items():
            if (value := getattr(self, name)) is not None:
                setattr(self, name, kind.check(name, value))
        for name in ("versus", "subject"):
            if (text := getattr(self, name)) is not None and not (isinstance(text, str) and text):
                raise SettingError(f"`{name}` must be text that isn't empty.")
        self._check_sweep()

    def _check_sweep(self) -> None:
        if self.sweep is not None:
            one_of(*SWEEPS).check("sweep", self.sweep)
        if (self.sweep or self.why) and self.positions == "all":
            name = "sweep" if self.sweep else "why"
            raise SettingError(
                f"`{name}` measures only the last position, so it can't be combined with `positions` all."
            )
        if self.patch_from is not None and not self.sweep:
            raise SettingError("`patch_from` is the source of a sweep's activations, so add `sweep`, such as heads.")
        if (self.sweep_site or self.noise) and self.sweep != "positions":
            raise SettingError(f"`{'noise' if self.noise else 'sweep_site'}` needs `sweep` positions.")
        if self.noise and self.patch_from is not None:
            raise SettingError("Give only one of `noise` and `patch_from`.")
        if self.subject is not None and not self.noise:
            raise SettingError("`subject` says which tokens get noise, so add `noise`.")
        if self.to and self.sweep != "heads":
            raise SettingError("`to` patches the paths from each head, so it needs `sweep` heads.")


def split_keywords(keywords: Mapping[str, Any]) -> tuple[InspectRequest, dict[str, Any]]:
    """Split the keywords of `Model.inspect` into the analyses and the checked settings."""
    names = [each.name for each in fields(InspectRequest)]
    analyses = {name: value for name, value in keywords.items() if name in names and value is not None}
    settings = {name: value for name, value in keywords.items() if name not in names}
    return InspectRequest(**analyses), checked(settings, [*names, *INSPECTING])

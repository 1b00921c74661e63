"""Turns the page's sampling controls into settings, so that its bars, its draws and its commands all agree."""

from typing import Any

from unembed.server.ui.calls import Call
from unembed.settings.call import PENALTIES, UNFILTERED, Settings, checked, names_in

CONTROLS = [*names_in("sampling"), "repeat_penalty", "seed"]
_SAMPLER = [*names_in("sampling"), *PENALTIES]
# These count only generated tokens, so they would depend on where a branch began, and not only on its text.
_UNUSED = {"presence_penalty": 0.0, "frequency_penalty": 0.0}


def settings_of(call: Call) -> Settings:
    """Lay the body's `sampling` over any preset's sampling settings, and those over the model's own."""
    preset = {name: value for name, value in call.defaults.items() if name in (*_SAMPLER, "seed")}
    given = checked(call.get("sampling", dict, {}), CONTROLS)
    return call.model.defaults.settings(preset | given | _UNUSED, sampling=True)


def _keywords_over(base: Settings, settings: Settings) -> dict[str, Any]:
    """Return the keywords that turn the `base` sampler into that of `settings`. The temperature is always one."""
    names = [name for name in _SAMPLER if name == "temperature" or getattr(settings, name) != getattr(base, name)]
    return {name: getattr(settings, name) for name in names} | {"seed": settings.seed or 0}


def generating_keywords(call: Call) -> dict[str, Any]:
    return _keywords_over(call.model.defaults.settings({}, sampling=True), settings_of(call))


def inspecting_keywords(call: Call) -> dict[str, Any]:
    return _keywords_over(Settings(**UNFILTERED), settings_of(call))

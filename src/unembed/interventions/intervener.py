"""Turns a call's settings into edits."""

from collections.abc import Callable, Collection

import numpy as np

from unembed.arrays import Floats
from unembed.backends.edits import Edit
from unembed.engine.engine import Engine
from unembed.errors import SettingError
from unembed.interventions.means import SiteMeans
from unembed.interventions.sites import SiteSlice, resolve_site
from unembed.settings.call import TOKENIZING, Settings


def _shaped(setting: str, name: str, values: Floats, place: SiteSlice, length: int | None) -> Floats:
    """Check the values for a site, and return them as a vector or as a row for each token of the prompt."""
    if values.shape[-1] != place.width:
        raise SettingError(f"The site {name} is {place.width} wide, but `{setting}` has {values.shape[-1]} numbers.")
    if values.ndim == 2 and len(values) == 1 and (setting == "steer" or length != 1):
        values = values[0]  # A single row is meant as a vector, unless it replaces a whole prompt of one token.
    if values.ndim == 2 and length not in (None, len(values)):
        raise SettingError(
            f"`{setting}` has {len(values)} rows for the site {name}. "
            f"Give one vector, or a row for each of the prompt's {length} tokens."
        )
    return values


class Intervener:
    """Makes the edits for one model's calls. `encode` gives a prompt's ids under a call's settings.

    A mean is measured by running the engine, so call these methods before the work starts, and never within it.
    """

    def __init__(self, engine: Engine, encode: Callable[[object, Settings], list[int]]) -> None:
        self._engine = engine
        self._encode = encode
        # The last call's means are kept with the settings that they depend on, since a batch's rows share them.
        self._latest: tuple[list[object], SiteMeans] | None = None

    def ablated_values(self, places: Collection[SiteSlice], settings: Settings) -> list[Floats]:
        """Return the vector that ablation puts at each place: zeros, or its mean over the prompts in `mean_from`."""
        if not (settings.mean_from and places):
            return [np.zeros(place.width, np.float32) for place in places]
        key = [getattr(settings, name) for name in ("mean_from", *TOKENIZING)]
        latest = self._latest
        if latest is None or latest[0] != key:
            prompts = [self._encode(prompt, settings) for prompt in settings.mean_from]
            self._latest = latest = key, SiteMeans(self._engine, prompts)
        return latest[1].of(places)

    def edits(self, settings: Settings, length: int | None, following: int = 0) -> tuple[Edit, ...]:
        """Return the edits that the settings ask for, with steering last.

        `length` is the prompt's, or None to check the settings before there is a prompt. A position that counts from
        the start may also be among the `following` tokens.
        """
        backend = self._engine.backend

        def edit(place: SiteSlice, values: Floats, overwrites: bool) -> Edit:
            if length is not None and place.position is not None:
                place = place.in_prompt(length if place.position < 0 else length + following)
            return place.edit(values, overwrites)

        places = [resolve_site(name, backend) for name in settings.ablate]
        edits = [edit(*each, True) for each in zip(places, self.ablated_values(places, settings), strict=True)]
        for setting in ("replace", "steer"):
            for name, values in getattr(settings, setting).items():
                place = resolve_site(name, backend)
                edits.append(edit(place, _shaped(setting, name, values, place, length), setting == "replace"))
        return tuple(edits)

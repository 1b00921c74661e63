"""Interventions, which turn the settings `ablate`, `replace` and `steer` into edits of the model's activations."""

from dataclasses import replace
from typing import Any

import numpy as np

from unembed.arrays import Floats
from unembed.backends.base import Backend
from unembed.backends.edits import Edit
from unembed.engine.requests import Work
from unembed.engine.sites import resolve_site
from unembed.errors import SettingError
from unembed.settings.call import Settings


def ablation(name: str, backend: Backend) -> Edit:
    """Return the edit that sets the named site to zero."""
    target = resolve_site(name, backend)
    return Edit(target.site, np.zeros(target.width), overwrites=True, first_column=target.first_column)


def _edit(setting: str, name: str, values: Floats, backend: Backend, length: int | None) -> Edit:
    target = resolve_site(name, backend)
    if values.shape[-1] != target.width:
        raise SettingError(f"The site {name} is {target.width} wide, but `{setting}` has {values.shape[-1]} numbers.")
    if values.ndim == 2 and len(values) == 1 and (setting == "steer" or length != 1):
        values = values[0]  # A single row is meant as a vector, unless it replaces a whole prompt of one token.
    if values.ndim == 2 and length not in (None, len(values)):
        raise SettingError(
            f"`{setting}` has {len(values)} rows for the site {name}. "
            f"Give one vector, or a row for each of the prompt's {length} tokens."
        )
    return Edit(target.site, values, overwrites=setting == "replace", first_column=target.first_column)


def edits_for(settings: Settings, backend: Backend, length: int | None = None) -> tuple[Edit, ...]:
    """Return the edits that the settings ask for, with steering last. `length` is the prompt's, if that is known."""
    edits = [ablation(name, backend) for name in settings.ablate]
    edits += [_edit("replace", name, values, backend, length) for name, values in settings.replace.items()]
    edits += [_edit("steer", name, values, backend, length) for name, values in settings.steer.items()]
    return tuple(edits)


def edited[T](work: Work[T], edits: tuple[Edit, ...]) -> Work[T]:
    """Run the work with these edits added to each of its forward requests."""
    if not edits:
        return (yield from work)

    def changed(request: Any) -> Any:
        if isinstance(request, list):
            return [replace(each, edits=edits + each.edits) for each in request]
        return request

    try:
        request = next(work)
        while True:
            request = work.send((yield changed(request)))
    except StopIteration as end:
        result: T = end.value
        return result

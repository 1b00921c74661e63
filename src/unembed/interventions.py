"""Interventions, which turn the settings `ablate`, `replace` and `steer` into edits of the model's activations.

A site is an activation in the decoder that users can name. Layers and heads count from 0.
"""

import re
from typing import NamedTuple

import numpy as np

from unembed.arrays import Floats
from unembed.backends.base import Backend
from unembed.backends.edits import Edit
from unembed.errors import InputError, SettingError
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


class SiteSlice(NamedTuple):
    """A range of columns of one of the backend's sites."""

    site: str
    first_column: int
    width: int

    @property
    def columns(self) -> slice:
        return slice(self.first_column, self.first_column + self.width)


def heads_of(backend: Backend) -> list[tuple[int, int]]:
    """Return every attention head, as its layer and its number in that layer."""
    return [(index, head) for index, layer in enumerate(backend.spec.layers) for head in range(layer.heads)]


def canonical_head_name(name: str) -> str:
    """Rewrite a head's name such as L9H6 as 9.6, and leave other names alone."""
    return re.sub(r"^L(\d+)H(\d+)$", r"\1.\2", name, flags=re.IGNORECASE)


def resolve_site(name: str, backend: Backend) -> SiteSlice:
    """Return the columns that a site's name stands for. A head, such as 9.6, is its part of the site 9.heads."""
    if name in backend.sites:
        return SiteSlice(name, 0, backend.sites[name])
    layers = backend.spec.layers
    heads = heads_of(backend)
    head_name = canonical_head_name(name)
    for index, head in heads:
        if head_name == f"{index}.{head}":
            width = backend.sites[f"{index}.heads"] // layers[index].heads
            return SiteSlice(f"{index}.heads", head * width, width)
    last = len(layers) - 1
    hint = f"Its layers are 0 to {last}, and their heads 0 to {layers[0].heads - 1}."
    if len({layer.heads for layer in layers}) > 1:
        hint = f"Its layers have {', '.join(str(layer.heads) for layer in layers)} heads, all counted from 0."
    layer_name = name.partition(".")[0]
    if parts := [site for site in backend.sites if site.startswith(f"{layer_name}.")]:
        hint += f" Layer {layer_name} has {', '.join(parts)}."
    a_head = f"a head as {heads[-1][0]}.0, or else " if heads else ""
    raise InputError(
        f"This model has no site {name[:40]!r}. {hint} Name {a_head}{last}.attn, {last}.mlp, "
        f"{last} (the residual stream after that layer) or embed."
    )

"""The names that users give to activations in the decoder, which are called sites. Layers and heads count from 0."""

import re
from typing import NamedTuple

from unembed.backends.base import Backend
from unembed.errors import InputError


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


def dotted(name: str) -> str:
    """Rewrite a head's name such as L9H6 as 9.6, and leave other names alone."""
    return re.sub(r"^L(\d+)H(\d+)$", r"\1.\2", name, flags=re.IGNORECASE)


def resolve_site(name: str, backend: Backend) -> SiteSlice:
    """Return the columns that a site's name stands for. A head, such as 9.6, is its part of the site 9.heads."""
    if name in backend.sites:
        return SiteSlice(name, 0, backend.sites[name])
    layers = backend.spec.layers
    heads = heads_of(backend)
    head_name = dotted(name)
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

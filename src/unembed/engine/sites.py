"""The names that users give to places in the decoder. Blocks and heads count from 0."""

import re
from typing import NamedTuple

from unembed.backends.base import Backend
from unembed.errors import InputError


class SiteSlice(NamedTuple):
    """Some columns of one of the back end's sites."""

    site: str
    first_column: int
    width: int

    @property
    def columns(self) -> slice:
        return slice(self.first_column, self.first_column + self.width)


def heads_of(backend: Backend) -> list[tuple[int, int]]:
    """Each head, as its block and its number there."""
    return [(block, head) for block, layer in enumerate(backend.spec.layers) for head in range(layer.heads)]


def dotted(name: str) -> str:
    """L9H6 is another spelling of the head 9.6."""
    return re.sub(r"^L(\d+)H(\d+)$", r"\1.\2", name, flags=re.IGNORECASE)


def resolve_site(name: str, backend: Backend) -> SiteSlice:
    """A head, such as 9.6, is its part of the site 9.heads."""
    if name in backend.sites:
        return SiteSlice(name, 0, backend.sites[name])
    layers = backend.spec.layers
    heads = heads_of(backend)
    head_name = dotted(name)
    for block, head in heads:
        if head_name == f"{block}.{head}":
            width = backend.sites[f"{block}.heads"] // layers[block].heads
            return SiteSlice(f"{block}.heads", head * width, width)
    last = len(layers) - 1
    which = f"Its blocks are 0 to {last}, and their heads 0 to {layers[0].heads - 1}."
    if len({layer.heads for layer in layers}) > 1:
        which = f"Its blocks have {', '.join(str(layer.heads) for layer in layers)} heads, all counted from 0."
    block_name = name.partition(".")[0]
    if parts := [site for site in backend.sites if site.startswith(f"{block_name}.")]:
        which += f" Block {block_name} has {', '.join(parts)}."
    a_head = f"a head as {heads[-1][0]}.0, or else " if heads else ""
    raise InputError(
        f"This model has no site {name[:40]!r}. {which} Name {a_head}{last}.attn, {last}.mlp, "
        f"{last} (the stream after that block) or embed."
    )

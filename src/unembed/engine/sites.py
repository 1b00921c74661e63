"""The names that users give to places in the decoder. Blocks and heads count from 0."""

import re
from typing import NamedTuple

from unembed.backends.base import Backend
from unembed.errors import InputError


class Place(NamedTuple):
    """Some columns of one of the back end's sites."""

    site: str
    first_column: int
    width: int

    @property
    def columns(self) -> slice:
        return slice(self.first_column, self.first_column + self.width)


def heads_of(backend: Backend) -> list[tuple[int, int]]:
    """Each attention head, as its block and its number there."""
    spec = backend.spec
    return [(block, head) for block in range(len(spec.layers)) for head in range(spec.heads)]


def place_of(name: str, backend: Backend) -> Place:
    """A head, such as 9.6, is its part of the site 9.heads."""
    spec = backend.spec
    if name in backend.sites:
        return Place(name, 0, backend.sites[name])
    match = re.fullmatch(r"([0-9]{1,6})\.([0-9]{1,6})", name)
    if match and (int(match[1]), int(match[2])) in heads_of(backend):
        return Place(f"{int(match[1])}.heads", int(match[2]) * spec.head_dim, spec.head_dim)
    last = len(spec.layers) - 1
    raise InputError(
        f"This model has no site {name[:40]!r}. Its blocks are 0 to {last}, and their heads 0 to {spec.heads - 1}. "
        f"Name a head as {last}.0, or else {last}.attn, {last}.mlp, {last} (the stream after that block) or embed."
    )

"""The names of sites. A site is an activation in the decoder that users can read and edit.

A backend has whole activations, such as 9.heads. A name may pick some of their columns, and one position.
"""

import re
from typing import NamedTuple

from unembed.arrays import Floats
from unembed.backends.base import Backend
from unembed.backends.edits import Edit
from unembed.errors import InputError

_NUMBER = r"(0|[1-9][0-9]{0,8})"


class SiteSlice(NamedTuple):
    """A range of columns of one of the backend's sites."""

    site: str
    first_column: int
    width: int
    position: int | None = None  # is None for every position, and counts from the end if it is negative

    @property
    def columns(self) -> slice:
        return slice(self.first_column, self.first_column + self.width)

    def in_prompt(self, length: int) -> SiteSlice:
        """Count any position from the start of a prompt of `length` tokens, and reject one that is outside it."""
        if self.position is None:
            return self
        if not -length <= self.position < length:
            raise InputError(
                f"There is no position {self.position}. The prompt's are 0 to {length - 1}, or -{length} to -1."
            )
        return self._replace(position=self.position % length)

    def edit(self, values: Floats, overwrites: bool = True) -> Edit:
        """Make the edit that puts in, or adds, a vector or the slice's own part of a row for each position."""
        if self.position is not None:
            values = values[None] if values.ndim == 1 else values[self.position : self.position + 1]
        return Edit(self.site, values, overwrites, self.first_column, self.position or 0)


def stream_sites(backend: Backend) -> tuple[str, ...]:
    """Name the residual stream after the embedding and after each block. Item i is what block i reads."""
    return "embed", *map(str, range(len(backend.spec.layers)))


def layer_of(site: str) -> int | None:
    """Return the block that one of the backend's sites belongs to, or None for the embedding."""
    return None if site == "embed" else int(site.partition(".")[0])


def heads_of(backend: Backend) -> list[tuple[int, int]]:
    """Return every attention head, as its layer and its number in that layer."""
    return [(index, head) for index, layer in enumerate(backend.spec.layers) for head in range(layer.heads)]


def canonical_head_name(name: str) -> str:
    """Rewrite a head's name such as L9H6 as 9.6, also at the start of a longer name, and leave other names alone."""
    return re.sub(r"^L(\d+)H(\d+)(?=$|[.@])", r"\1.\2", name, flags=re.IGNORECASE)


def _head(layer: int, head: int, part: str, backend: Backend) -> SiteSlice | None:
    """Return one head's output, queries, keys or values. Heads that share their keys and values get the same ones."""
    site = f"{layer}.{part}"
    if site not in backend.sites or head >= (count := backend.spec.layers[layer].heads):
        return None
    if part in ("k", "v"):
        kv_heads = backend.spec.attentions[layer].kv_heads
        head, count = head * kv_heads // count, kv_heads
    width = backend.sites[site] // count
    return SiteSlice(site, head * width, width)


def _columns(name: str, backend: Backend) -> SiteSlice | None:
    if name in backend.sites:
        return SiteSlice(name, 0, backend.sites[name])
    if head := re.fullmatch(rf"{_NUMBER}\.{_NUMBER}(?:\.([qkv]))?", name):
        return _head(int(head[1]), int(head[2]), head[3] or "heads", backend)
    neuron = re.fullmatch(rf"{_NUMBER}\.n{_NUMBER}", name)
    if neuron and int(neuron[2]) < backend.sites.get(f"{neuron[1]}.neurons", 0):
        return SiteSlice(f"{neuron[1]}.neurons", int(neuron[2]), 1)
    return None


def _unknown_site(name: str, backend: Backend) -> InputError:
    layers = backend.spec.layers
    last = len(layers) - 1
    hint = f"Its layers are 0 to {last}, and their heads 0 to {layers[0].heads - 1}."
    if len({layer.heads for layer in layers}) > 1:
        hint = f"Its layers have {', '.join(str(layer.heads) for layer in layers)} heads, all counted from 0."
    layer = canonical_head_name(name).partition(".")[0]
    if parts := [site for site in backend.sites if site.startswith(f"{layer}.")]:
        if neurons := backend.sites.get(f"{layer}.neurons"):
            parts.append(f"and the neurons {layer}.n0 to {layer}.n{neurons - 1}")
        hint += f" Layer {layer} has {', '.join(parts)}."
    a_head = f"a head as {heads[-1][0]}.0, or else " if (heads := heads_of(backend)) else ""
    return InputError(
        f"This model has no site {name[:40]!r}. {hint} Name {a_head}{last}.attn, {last}.mlp, "
        f"{last} (the residual stream after that layer) or embed, and add @4 or @-1 for one position."
    )


def resolve_site(name: str, backend: Backend) -> SiteSlice:
    """Return what a site's name stands for. For example, the head 9.6 is its part of the backend's site 9.heads."""
    parts = re.fullmatch(rf"([^@]*)(?:@(-?{_NUMBER}))?", canonical_head_name(name))
    if not (parts and (columns := _columns(parts[1], backend))):
        raise _unknown_site(name, backend)
    return columns._replace(position=int(parts[2])) if parts[2] else columns

"""How the records of heads and sweeps are named and laid out, in the terminal and in figures alike."""

import heapq
from collections.abc import Sequence
from typing import Any, NamedTuple

from unembed.results.summary import ROLES, Mean, MeanTrace


class SiteGrid(NamedTuple):
    """Records in a row for each layer. A column is a head, a position, a token's role, or a part such as the MLP."""

    across: str  # "head", "position", "role" or "part"
    layers: list[str]
    columns: list[Any]
    cells: list[list[Any]]  # None where a layer has no such site


def layer_name(layer: int | None) -> str:
    return "embed" if layer is None else str(layer)


def site_name(record: Any) -> str:
    if isinstance(record, MeanTrace):
        return f"{record.layer} at {record.role}"
    return getattr(record, "site", None) or f"{record.layer}.{record.head}"


def _column(record: Any) -> tuple[str, Any]:
    for name in ("head", "position", "role"):
        if (column := getattr(record, name, None)) is not None:
            return name, column
    return "part", record.site.partition(".")[2]


def site_grid(records: Sequence[Any]) -> SiteGrid | None:
    """Lay out the records of heads or of a sweep, or return None for neurons, of which only a few are measured."""
    if getattr(records[0], "neuron", None) is not None:
        return None
    by_place = {(record.layer, _column(record)[1]): record for record in records}
    layers = sorted({layer for layer, _ in by_place}, key=lambda layer: -1 if layer is None else layer)
    across = _column(records[0])[0]
    columns = sorted(
        {column for _, column in by_place}, key=lambda each: ROLES.index(each) if across == "role" else each
    )
    cells = [[by_place.get((layer, column)) for column in columns] for layer in layers]
    return SiteGrid(across, list(map(layer_name, layers)), columns, cells)


def largest(records: Sequence[Any], field: str, count: int) -> list[Any]:
    """Pick the records whose field is furthest from zero. A mean counts once for each row behind it."""

    def size(record: Any) -> float:
        value = getattr(record, field)
        return float(abs(value.mean * value.count if isinstance(value, Mean) else value))

    return heapq.nlargest(count, records, size)

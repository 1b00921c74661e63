"""How the records of heads and sweeps are named and laid out, in the terminal and in figures alike."""

from collections.abc import Sequence
from typing import Any, NamedTuple


class SiteGrid(NamedTuple):
    """Records in a row for each layer. A column is a head, a position, or a part of a block such as its MLP."""

    across: str  # "head", "position" or "part"
    layers: list[str]
    columns: list[Any]
    cells: list[list[Any]]  # None where a layer has no such site


def layer_name(layer: int | None) -> str:
    return "embed" if layer is None else str(layer)


def site_name(record: Any) -> str:
    return getattr(record, "site", None) or f"{record.layer}.{record.head}"


def _column(record: Any) -> tuple[str, Any]:
    for name in ("head", "position"):
        if (number := getattr(record, name, None)) is not None:
            return name, number
    return "part", record.site.partition(".")[2]


def site_grid(records: Sequence[Any]) -> SiteGrid | None:
    """Lay out the records of heads or of a sweep, or return None for neurons, of which only a few are measured."""
    if getattr(records[0], "neuron", None) is not None:
        return None
    by_place = {(record.layer, _column(record)[1]): record for record in records}
    layers = sorted({layer for layer, _ in by_place}, key=lambda layer: -1 if layer is None else layer)
    columns = sorted({column for _, column in by_place})
    cells = [[by_place.get((layer, column)) for column in columns] for layer in layers]
    return SiteGrid(_column(records[0])[0], list(map(layer_name, layers)), columns, cells)

"""Heat maps: a grid of shaded cells, whose text says the same without colour."""

import math
from collections.abc import Sequence

from rich.cells import cell_len

from unembed.views.lines import Line, Span, clip


def short_number(value: float) -> str:
    """Format a signed number in four characters, if it is under 100,000."""
    if abs(value) < 0.005:
        return "·"
    if abs(value) < 0.995:
        return f"{value:+.2f}".replace("0.", ".")
    if abs(value) >= 999.5:
        return f"{value / 1000:+.0f}k"
    return f"{value:+.1f}" if abs(value) < 9.95 else f"{value:+.0f}"


def _fitted(text: str, size: int, align: str) -> str:
    text = clip(text, size)
    padding = " " * (size - cell_len(text))
    return padding + text if align == ">" else text + padding


def columns_across(count: int, size: int, room: int) -> int:
    """Count the columns in each band, when a map of `count` columns is split into equal bands that fit in `room`."""
    bands = math.ceil(count / max(1, room // (size + 1)))
    return math.ceil(count / bands)


def heat_map(
    titles: Sequence[str], rows: Sequence[tuple[str, Sequence[Span]]], size: int, width: int, align: str = ">"
) -> list[Line]:
    """Lay out cells that are `size` wide, continuing below if they don't fit. The first title heads the row names."""
    names = [titles[0], *(name for name, _ in rows)]
    margin = max(map(cell_len, names))
    cells = [[(title, "dim") for title in titles[1:]], *(row for _, row in rows)]
    across = columns_across(len(titles) - 1, size, width - margin)
    lines: list[Line] = []
    for start in range(0, len(titles) - 1, across):
        if start:
            lines.append([])
        for name, row in zip(names, cells, strict=True):
            line = [(_fitted(name, margin, ">"), "dim")]
            for text, style in row[start : start + across]:
                line += [(" ", ""), (_fitted(text, size, align), style)]
            lines.append(line)
    return lines

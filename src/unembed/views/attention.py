"""Views of attention patterns: a grid for each of a few heads, or an overview of many."""

import heapq
from itertools import groupby

import numpy as np

from unembed.results.interpretability import Attention
from unembed.views.colours import shade, shade_legend, solid
from unembed.views.escape import visible
from unembed.views.heat_map import heat_map
from unembed.views.lines import Column, Line, Span, facts, section, short_token, stacked, table

_MAX_GRIDS = 6
_MAX_GRID_COLUMNS = 200
SCORES = {"previous_token": "previous token", "duplicate_token": "duplicate token", "induction": "induction"}


def _cell(weight: float, size: int) -> Span:
    """Show a weight as a percentage if there is room, and otherwise as a shaded block."""
    style = shade(weight)
    if size > 1:
        return f"{round(100 * weight) or '·':>{size}}", style
    if style == "dim":
        return "·", style
    return "█▓▒░"[shade.styles.index(style)], solid(style)


def _ruler(count: int, size: int) -> str:
    if size > 1:
        return "".join(f"{i:>{size}}" for i in range(count))
    return "".join(f"{i:<10}" for i in range(0, count, 10))[:count]


def _grid(head: Attention, tokens: list[str], width: int) -> list[Line]:
    count = len(tokens)
    names = [short_token(token, 10) for token in tokens]
    room = min(_MAX_GRID_COLUMNS, width - 18)
    columns = [Column("", [(str(i), "dim") for i in range(count)]), Column("", names, "<")]
    intro = "Each row is a token looking back."
    if count <= room:
        size = 3 if 3 * count <= room else 1
        grid = [[_cell(weight, size) for weight in row[: i + 1]] for i, row in enumerate(head.pattern.tolist())]
        columns.append(Column(_ruler(count, size), grid, "<"))
        weight_as = "a percentage" if size > 1 else "a shade"
        intro = f"Each row is a token looking back, with its weight on each position as {weight_as}."
    strongest = np.argsort(-head.pattern, axis=1, kind="stable")[:, : 1 if count <= room else 3]
    for place, keys in enumerate(strongest.T.tolist()):
        weights = [float(head.pattern[query, key]) for query, key in enumerate(keys)]
        cells = [
            [(f"{weight:4.0%}", shade(weight)), (f" {key} ", "dim"), (names[key], "")] if weight else []
            for key, weight in zip(keys, weights, strict=True)
        ]
        columns.append(Column("then" if place else "most", cells, "<", drop=1 if count <= room else place))
    scores = [f"{title} {score:.0%}" for name, title in SCORES.items() if (score := getattr(head, name)) is not None]
    return [
        *section(f"Attention of head {head.layer}.{head.head}", width, intro),
        *table(columns, width),
        shade_legend("weight"),
        *(facts(width, *scores) if scores else []),
    ]


def _overview(heads: list[Attention], tokens: list[str], width: int) -> list[Line]:
    numbers = sorted({each.head for each in heads})
    rows = []
    for block, group in groupby(sorted(heads, key=lambda each: each.layer), lambda each: each.layer):
        last_rows = {each.head: each.pattern[-1] for each in group}
        cells = {
            number: (visible(tokens[int(row.argmax())]), shade(float(row.max()))) if row.argmax() else ("·", "dim")
            for number, row in last_rows.items()
        }
        rows.append((str(block), [cells.get(number, ("", "")) for number in numbers]))
    size = max(5, min(8, (width - 5) // len(numbers) - 1))
    intro = "A dot is the first position, where heads rest when they find nothing. Name a head to see its grid."
    lines = [
        *section(f"Attention: where each head looks most from the last {short_token(tokens[-1], 12)}", width, intro),
        *heat_map(["block", *(f".{number}" for number in numbers)], rows, size, width, "<"),
        shade_legend("weight"),
    ]
    for name, title in SCORES.items():
        if getattr(heads[0], name) is not None:
            best = heapq.nlargest(5, heads, key=lambda each: getattr(each, name))
            named = [f"{each.layer}.{each.head} {getattr(each, name):.0%}" for each in best]
            lines += facts(width, f"{title}: {named[0]}", *named[1:], style="")
    return lines


def attention_lines(heads: list[Attention], tokens: list[str], width: int) -> list[Line]:
    if len(heads) > _MAX_GRIDS:
        return _overview(heads, tokens, width)
    return stacked(_grid(head, tokens, width) for head in heads)

"""Figures of attention: the patterns of a few heads, or the scores of many."""

import math

import numpy as np
from matplotlib.figure import SubFigure

from unembed.results.interpretability import Attention
from unembed.views.attention import SCORES
from unembed.views.figures.canvas import Panel
from unembed.views.figures.charts import Ticks, colour_bar, draw_grid, heat_map, side_inches, token_ticks
from unembed.views.figures.predictions import shares
from unembed.views.sites import site_grid

_MAX_PATTERNS = 16
_MAX_INCHES = 12.0  # across all the patterns in a row


def _patterns(heads: list[Attention], tokens: list[str]) -> Panel:
    columns = len(heads) if len(heads) <= 3 else math.ceil(math.sqrt(len(heads)))
    rows = math.ceil(len(heads) / columns)
    side = min(
        side_inches(len(tokens), 0.2 if len(heads) == 1 else 0.14, 2.6 / math.sqrt(columns)), _MAX_INCHES / columns
    )
    keys = token_ticks("key", tokens, side)
    is_later = ~np.tri(len(tokens), dtype=bool)

    def draw(part: SubFigure) -> None:
        grid, scale = part.subplots(rows, columns, squeeze=False).ravel(), shares(None)
        for i, (axes, head) in enumerate(zip(grid, heads, strict=False)):
            pattern = np.ma.masked_array(head.pattern, is_later)
            draw_grid(axes, pattern, scale, keys, keys._replace(title="query"), (side, side))
            axes.set_title(f"head {head.layer}.{head.head}" if len(heads) > 1 else "")
            if i % columns:
                axes.set(yticks=[], ylabel="")
            if i + columns < len(heads):
                axes.set(xticks=[], xlabel="")
        for axes in grid[len(heads) :]:
            axes.set_axis_off()
        colour_bar(part, list(grid), scale, "attention weight", rows * side)

    title = f"Attention of head {heads[0].layer}.{heads[0].head}" if len(heads) == 1 else "Attention"
    margin = keys.label_inches + 0.4
    return Panel(
        title,
        columns * (side + 0.1) + margin + 0.9,
        rows * (side + 0.3) + margin * (1 + bool(len(heads) % columns)),
        draw,
    )


def attention_panels(heads: list[Attention], tokens: list[str]) -> list[Panel]:
    if len(heads) <= _MAX_PATTERNS:
        return [_patterns(heads, tokens)]
    grid = site_grid(heads)
    assert grid
    x, y = Ticks("head", list(map(str, grid.columns))), Ticks("layer", grid.layers)
    panels = []
    for name, title in SCORES.items():
        if name == "previous_token" or getattr(heads[0], name) is not None:
            scores = [[getattr(each, name, None) for each in row] for row in grid.cells]
            panels.append(heat_map(f"Attention: each head's {title} score", scores, shares, "attention weight", x, y))
    return panels

"""Figures of what each site does to the target logit: direct logit attribution and sweeps, alone or averaged."""

import math
from collections.abc import Sequence
from typing import Any

from unembed.results.interpretability import Attribution
from unembed.results.summary import Mean
from unembed.views.circuits import target_label
from unembed.views.figures.canvas import Panel
from unembed.views.figures.charts import Series, Ticks, bar_chart, heat_map, token_ticks
from unembed.views.figures.colours import signed
from unembed.views.sites import largest, site_grid, site_name

_MEASURES = {
    "logit": "contribution to the logit",
    "change": "change in logit difference",  # which is drawn only if there is a second token
    "logprob_change": "change in log-probability",
    "recovered": "share recovered",
}
_LARGEST_SITES = 10
_LARGEST_NEURONS = 20
PART_NAMES = {"attn": "attention", "mlp": "MLP", "block_embedding": "per-layer embedding"}


def _series(name: str, records: Sequence[Any], field: str) -> Series:
    """Collect a field of the records, which holds numbers or means. A record of None is a gap."""
    values: list[Any] = [math.nan if each is None else getattr(each, field) for each in records]
    if not any(isinstance(each, Mean) for each in values):
        return Series(name, values)
    errors = [math.nan if getattr(each, "se", None) is None else each.se for each in values]
    return Series(name, [getattr(each, "mean", each) for each in values], errors)


def site_bars(title: str, records: Sequence[Any], field: str, labels: Sequence[str] = ()) -> Panel:
    """Draw a bar for each record, in the order given."""
    ticks = Ticks("", labels or [site_name(each) for each in records])
    return bar_chart(title, [_series("", records, field)], _MEASURES[field], ticks, sideways=True)


def site_panels(title: str, records: Sequence[Any], field: str, tokens: Sequence[str]) -> list[Panel]:
    """Chart a `field` of the records of heads or of a sweep, in the way that suits their sites.

    A heat map can't show standard errors, so one of means is followed by the bars of its largest.
    """
    grid = site_grid(records)
    if grid is None:
        return [site_bars(title, largest(records, field, _LARGEST_NEURONS), field)]
    layers, measure = Ticks("layer", grid.layers), _MEASURES[field]
    by_column = list(zip(*grid.cells, strict=True))
    if grid.across == "part":
        series = [_series(PART_NAMES[part], cells, field) for part, cells in zip(grid.columns, by_column, strict=True)]
        return [bar_chart(title, series, measure, layers)]
    rows: Sequence[Sequence[Any]]
    if grid.across == "head":
        rows, x, y = grid.cells, Ticks("head", list(map(str, grid.columns))), layers
    elif grid.across == "role":
        rows, x, y = by_column, layers, Ticks("", grid.columns)
    else:
        y = token_ticks("token", tokens)
        rows, x, y = by_column, layers, y._replace(labels=[y.labels[position] for position in grid.columns])
        if grid.layers == ["embed"]:
            return [bar_chart(title, [_series("", grid.cells[0], field)], measure, y)]
    panels = [heat_map(title, [_series("", row, field).values for row in rows], signed, measure, x, y)]
    if isinstance(getattr(records[0], field), Mean):
        panels.append(
            site_bars("The largest means, with their standard errors", largest(records, field, _LARGEST_SITES), field)
        )
    return panels


def attribution_panel(attribution: Attribution) -> Panel:
    by_part: dict[str, dict[int, float]] = {}
    for part in attribution.parts:
        if part.layer is not None:
            by_part.setdefault(part.name, {})[part.layer] = part.logit
    layers = list(by_part["mlp"])
    series = [Series(PART_NAMES.get(name, name), [own.get(i, 0) for i in layers]) for name, own in by_part.items()]
    title = f"Direct logit attribution: {target_label(attribution)}"
    others = [f"{part.name.replace('_', ' ')} {part.logit:+.2f}" for part in attribution.parts if part.layer is None]
    panel = bar_chart(title, series, _MEASURES["logit"], Ticks("layer", list(map(str, layers))))
    return panel._replace(note=f"with {', '.join(others)}, the total is {attribution.logit:.2f}")

"""The kinds of chart: heat maps, bars and lines. They take numbers and labels, and know nothing of results."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.cm import ScalarMappable
from matplotlib.figure import SubFigure
from matplotlib.ticker import MaxNLocator, NullLocator, StrMethodFormatter
from rich.cells import cell_len

from unembed.views.figures.canvas import Panel
from unembed.views.figures.colours import ink_on, series_colour
from unembed.views.lines import short_token

LETTER_INCHES = 0.07  # about the width of a letter in a tick's label
_LABEL_INCHES = 0.14  # the least distance between two ticks' labels
_MAX_SIDE_INCHES = 9.0  # of a chart's data, unless its cells have text
_MAX_TEXT_COLUMNS = 32
_MAX_TEXT_ROWS = 80


class Ticks(NamedTuple):
    """An axis with a label for each row, column or bar."""

    title: str
    labels: Sequence[str]

    @property
    def label_inches(self) -> float:
        return LETTER_INCHES * max(map(cell_len, self.labels), default=0)


class Series(NamedTuple):
    name: str
    values: Sequence[float]  # NaN where there is none
    errors: Sequence[float] | None = None


def token_ticks(title: str, tokens: Sequence[str], inches: float = _MAX_SIDE_INCHES) -> Ticks:
    """Label tokens, with their positions too if there are so many that some labels may be left out."""
    labels = [short_token(token) for token in tokens]
    is_long = len(tokens) * _LABEL_INCHES > inches + 1e-6
    return Ticks(title, [f"{label} @{i}" for i, label in enumerate(labels)] if is_long else labels)


def _is_upright(ticks: Ticks, inches: float) -> bool:
    """Return whether labels along the bottom can stay level. Numbers always do, since some may be left out."""
    is_numeric = all(label.isdigit() for label in ticks.labels[1:]) and ticks.title in (
        "layer",
        "head",
        "expert",
        "position",
    )
    return is_numeric or ticks.label_inches + 0.05 <= inches / len(ticks.labels)


def _bottom_inches(ticks: Ticks, inches: float) -> float:
    return 0.5 if _is_upright(ticks, inches) else 0.4 + ticks.label_inches


def _set_ticks(axes: Axes, side: str, ticks: Ticks, inches: float) -> None:
    """Label as many evenly spaced places as fit along `inches`."""
    is_level = side == "x" and _is_upright(ticks, inches)
    needed = max(_LABEL_INCHES, ticks.label_inches + 0.04) if is_level else _LABEL_INCHES
    step = math.ceil(len(ticks.labels) * needed / inches - 1e-6)
    axis = axes.xaxis if side == "x" else axes.yaxis
    rotation = 90 if side == "x" and not is_level else 0
    axis.set_ticks(range(0, len(ticks.labels), step), ticks.labels[::step], rotation=rotation)
    axis.set_label_text(ticks.title)


def _format_numbers(axis: Any, title: str) -> None:
    """Write an axis's numbers plainly: a share as a percentage, and a logarithmic scale without exponents."""
    if title.startswith(("probability", "share", "attention weight", "router weight")):
        axis.set_major_formatter(lambda share, _: f"{100 * share:.4g}%")
    elif axis.get_scale() == "log":
        axis.set_major_formatter(StrMethodFormatter("{x:,.0f}"))
        axis.set_minor_locator(NullLocator())


def colour_bar(part: SubFigure, axes: Any, colours: ScalarMappable, title: str, inches: float) -> None:
    """Add a colour bar beside axes that are `inches` high."""
    length = min(inches, 2.5)
    bar = part.colorbar(
        colours, ax=axes, label=title, shrink=length / inches, aspect=length / 0.13, anchor=(0, 1), pad=0.02
    )
    _format_numbers(bar.ax.yaxis, title)


def draw_grid(axes: Axes, values: Any, colours: ScalarMappable, x: Ticks, y: Ticks, size: tuple[float, float]) -> None:
    """Draw a matrix, in which NaN is left blank, on axes of about `size` inches."""
    axes.imshow(values, colours.cmap, colours.norm, aspect="auto")  # type: ignore[arg-type]
    axes.spines[:].set_visible(False)
    axes.tick_params(length=2)
    _set_ticks(axes, "x", x, size[0])
    _set_ticks(axes, "y", y, size[1])


def side_inches(count: int, cell: float, least: float = 1.6) -> float:
    """Choose the length of an axis with `count` places, each of `cell` inches if that isn't too long or short."""
    return max(least, min(count * cell, max(6.0, min(count * _LABEL_INCHES, _MAX_SIDE_INCHES))))


def heat_map(
    title: str,
    values: Any,
    colours: Callable[[Any], ScalarMappable],
    measure: str,
    x: Ticks,
    y: Ticks,
    texts: Sequence[Sequence[str]] | None = None,
) -> Panel:
    """Colour a matrix of a `measure`. Its cells get their `texts`, unless there are too many to read."""
    values = np.asarray(values, float)
    rows, columns = values.shape
    size = side_inches(columns, 0.27), side_inches(rows, 0.22)
    if texts and columns <= _MAX_TEXT_COLUMNS and rows <= _MAX_TEXT_ROWS:
        widest = max(cell_len(text) for row in texts for text in row)
        size = columns * max(0.27, 0.1 + 0.9 * LETTER_INCHES * widest), max(1.2, rows * 0.19)
    else:
        texts = None

    def draw(part: SubFigure) -> None:
        axes, scale = part.subplots(), colours(values)
        draw_grid(axes, values, scale, x, y, size)
        for row, (labels, shades) in enumerate(zip(texts or (), scale.to_rgba(values), strict=False)):
            for column, (label, shade) in enumerate(zip(labels, shades, strict=True)):
                axes.text(column, row, label, ha="center", va="center", size=7, color=ink_on(shade), in_layout=False)
        colour_bar(part, axes, scale, measure, size[1])

    return Panel(title, size[0] + y.label_inches + 1.4, size[1] + _bottom_inches(x, size[0]) + 0.1, draw)


def _legend(axes: Axes, series: Sequence[Series]) -> None:
    if len(series) > 1:
        axes.legend(loc="lower left", bbox_to_anchor=(0, 1), ncols=min(len(series), 4), borderaxespad=0.2)


def bar_chart(title: str, series: Sequence[Series], measure: str, ticks: Ticks, sideways: bool = False) -> Panel:
    """Draw a bar of each series at each tick. A lone series is blue above zero and red below it."""
    count = len(ticks.labels)
    along = side_inches(count, 0.12 + 0.09 * len(series), 0.7 if sideways else 3.6)

    def draw(part: SubFigure) -> None:
        axes = part.subplots()
        ink = matplotlib.rcParams["text.color"]
        thickness = 0.8 / len(series)
        for i, each in enumerate(series):
            places = np.arange(count) + (i + 0.5) * thickness - 0.4
            colour = [series_colour(i if len(series) > 1 else int(value < 0)) for value in each.values]
            look: dict[str, Any] = {"color": colour, "label": each.name, "error_kw": {"ecolor": ink, "lw": 0.8}}
            if sideways:
                axes.barh(places, each.values, thickness, xerr=each.errors, **look)
            else:
                axes.bar(places, each.values, thickness, yerr=each.errors, **look)
        (axes.axvline if sideways else axes.axhline)(0, color=ink, lw=0.8)
        axes.set(**{"ylim": (count - 0.4, -0.6)} if sideways else {"xlim": (-0.6, count - 0.4)})
        _set_ticks(axes, "y" if sideways else "x", ticks, along)
        numbers = axes.xaxis if sideways else axes.yaxis
        numbers.set_label_text(measure)
        numbers.set_major_locator(MaxNLocator(5, steps=[1, 2, 5, 10]))
        _format_numbers(numbers, measure)
        _legend(axes, series)

    legend = 0.25 * (len(series) > 1)
    if sideways:
        return Panel(title, 3.6 + ticks.label_inches, along + 0.6 + legend, draw)
    return Panel(title, along + 0.8, 2.0 + _bottom_inches(ticks, along) + legend, draw)


def line_chart(title: str, series: Sequence[Series], measure: str, ticks: Ticks) -> Panel:
    """Draw a line for each series, within a band of its errors. Ranks are on a logarithmic scale, best at the top."""
    width = 4.6

    def draw(part: SubFigure) -> None:
        axes = part.subplots()
        places = range(len(ticks.labels))
        for i, each in enumerate(series):
            marker = "os^Dvx"[i % 6] if len(places) <= 100 else ""
            axes.plot(places, each.values, color=series_colour(i), marker=marker, ms=3, lw=1.2, label=each.name)
            if each.errors is not None:
                low, high = np.subtract(each.values, each.errors), np.add(each.values, each.errors)
                axes.fill_between(places, low, high, color=series_colour(i), alpha=0.25, lw=0)
        if measure.startswith("rank"):
            axes.set_yscale("log")
            axes.set_ylim(max(10, axes.get_ylim()[1]), 0.7)
        axes.set_ylabel(measure)
        _format_numbers(axes.yaxis, measure)
        _set_ticks(axes, "x", ticks, width)
        _legend(axes, series)

    legend = 0.2 * math.ceil(len(series) / 4) * (len(series) > 1)
    return Panel(title, width + 0.9, 2.0 + _bottom_inches(ticks, width) + legend, draw)

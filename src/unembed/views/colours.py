"""Colour scales that read on light and dark backgrounds, and whose steps stay apart for colour-blind readers.

Few colours of text do both, so the far ends of a scale are backgrounds, which bring their own colour of text.
"""

from collections.abc import Sequence
from typing import NamedTuple

ACCENT = "color(32)"
NEGATIVE = "color(166)"
_BLACK_ON = "color(16) on color({})".format
_WHITE_ON = "color(231) on color({})".format


class Legend(list[tuple[str, str]]):
    """A line that is left out where there is no colour."""


class ColourScale(NamedTuple):
    """Maps a number to a style."""

    floors: Sequence[float]  # each style's lowest value, from the highest down; the last style has none
    styles: Sequence[str]

    def __call__(self, value: float) -> str:
        for floor, style in zip(self.floors, self.styles, strict=False):
            if value >= floor:
                return style
        return self.styles[-1]

    def legend(self, title: str, labels: Sequence[str]) -> Legend:
        spans = [(title, "dim")]
        for label, style in zip(labels, self.styles, strict=True):
            spans += [(" ", ""), (label, style)]
        return Legend(spans)


# `tint` colours text by its probability.
tint = ColourScale((0.5, 0.1, 0.01, 1e-3, 1e-5), (ACCENT, "", NEGATIVE, _BLACK_ON(222), _BLACK_ON(208), _WHITE_ON(88)))
_SHADES = _BLACK_ON(227), _BLACK_ON(79), _WHITE_ON(31), _WHITE_ON(54)
# `shade` colours a heat map's cells by a fraction.
shade = ColourScale((0.6, 0.3, 0.1, 0.03), (*_SHADES, "dim"))
rank_shade = ColourScale((-1, -3, -10, -100), shade.styles)  # is called with the negated rank


def solid(style: str) -> str:
    """Use a style's background colour for its text too."""
    background = style.rpartition(" ")[2]
    return f"{background} on {background}"


def tint_legend(title: str = "probability") -> Legend:
    return tint.legend(title, ["≥50%", "≥10%", "≥1%", "≥0.1%", "≥0.001%", "less"])


def shade_legend(title: str) -> Legend:
    return shade.legend(title, ["≥60%", "≥30%", "≥10%", "≥3%", "less"])


def rank_legend() -> Legend:
    return rank_shade.legend("rank", ["1", "≤3", "≤10", "≤100", "lower"])


def above_average(mean: float) -> ColourScale:
    """Make a scale that colours only values above the mean, in steps that double."""
    unit = float(f"{mean:.1g}") or 1.0
    return ColourScale((8 * unit, 4 * unit, 2 * unit, unit), (*_SHADES, ""))


def signed(largest: float) -> ColourScale:
    """Make a scale that is blue for what raises a logit, and orange for what lowers it."""
    strong, clear, faint = (share * (largest or 1.0) for share in (0.6, 0.3, 0.1))
    styles = _WHITE_ON(26), _BLACK_ON(153), ACCENT, "dim", NEGATIVE, _BLACK_ON(223), _BLACK_ON(208)
    return ColourScale((strong, clear, faint, -faint, -clear, -strong), styles)


def signed_legend(scale: ColourScale, title: str) -> Legend:
    raising = [f"≥{floor:+.2g}" for floor in scale.floors[:3]]
    lowering = [f"<{floor:+.2g}" for floor in scale.floors[3:]]
    return scale.legend(title, [*raising, "near 0", *lowering])

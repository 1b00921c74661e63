"""Stacks panels into one figure, in a theme's colours and in fonts that have its letters."""

import logging
import textwrap
import threading
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import matplotlib.style
from matplotlib.figure import Figure, SubFigure
from matplotlib.font_manager import FontProperties, findfont, fontManager, get_font
from matplotlib.text import Text

log = logging.getLogger(__name__)
DPI = 200
FONT = "DejaVu Sans"  # which comes with Matplotlib, so that a figure looks the same on any machine
_MIN_INCHES = 4.5
_TITLE_LINE_INCHES = 0.19
_TITLE_LETTERS_PER_INCH = 11
# Each theme has one colour scale, from red through the background's shade to blue, which colour-blind readers can use.
_THEMES = {"light": ("#ffffff", "#18181b", "RdBu"), "dark": ("#18181b", "#e1e1e1", "berlin_r")}
_STYLE = {
    "font.family": [FONT, "sans-serif"],  # The second is for an SVG's reader who lacks the first.
    "font.sans-serif": [FONT],
    "font.monospace": [f"{FONT} Mono"],
    "font.size": 9,
    "axes.titlesize": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "xtick.labelsize": 8,
    "ytick.labelsize": 8,
    "legend.fontsize": 8,
    "legend.frameon": False,
    "text.parse_math": False,  # A token may hold a dollar sign.
    "svg.fonttype": "none",  # Text stays text, which can be searched and edited.
    "svg.hashsalt": "unembed",  # The same result gives the same file.
    "pdf.fonttype": 42,  # Publishers refuse the default, Type 3.
}
_style_lock = threading.RLock()  # Matplotlib's settings are global.


class Panel(NamedTuple):
    """One chart. `draw` fills a part of a figure that is at least `width` by `height` inches."""

    title: str
    width: float
    height: float
    draw: Callable[[SubFigure], None]
    note: str = ""  # a plainer line below the title


@contextmanager
def themed(theme: str) -> Iterator[None]:
    """Use a theme's settings in place of the user's own, while a figure is drawn or written."""
    paper, ink, scale = _THEMES[theme]
    colours: dict[Any, Any] = {"image.cmap": scale, "figure.facecolor": paper, "axes.facecolor": paper}
    colours |= dict.fromkeys(["text.color", "axes.edgecolor", "axes.labelcolor", "xtick.color", "ytick.color"], ink)
    with _style_lock, matplotlib.style.context(["default", _STYLE | colours]), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing from")  # `_add_fallback_fonts` says it once
        yield


def _lacking(font_file: Any, letters: set[str]) -> set[str]:
    font = get_font(font_file)
    return {letter for letter in letters if not font.get_char_index(ord(letter))}


def _add_fallback_fonts(figure: Figure) -> None:
    """Add installed fonts for the letters that ours lacks, such as Chinese ones, or else warn of those letters."""
    texts = figure.findobj(Text)
    missing = _lacking(findfont(FONT), {letter for text in texts for letter in text.get_text()} - {"\n"})
    families = [FONT]
    regular = {font.name for font in fontManager.ttflist if font.style == "normal" and font.weight == 400}
    for name in sorted(regular, key=lambda name: ("Sans" not in name, name)):
        if missing and not name.startswith("Last Resort"):  # That font has a box for every letter.
            left = _lacking(findfont(FontProperties(family=[name])), missing)
            families += [name] if left != missing else []
            missing = left
    if missing:
        letters = " ".join(sorted(missing)[:5])
        log.warning("No installed font has %s, so a PNG or PDF has boxes there. An SVG keeps the text.", letters)
    for text in texts:
        text.set_fontfamily(list(dict.fromkeys([*text.get_fontfamily(), *families])))


def stacked_figure(panels: Sequence[Panel], caption: str) -> Figure:
    """Draw the panels one above another, with a `caption` in the first one's note. Call this within `themed`."""
    width = max(_MIN_INCHES, *(panel.width for panel in panels))
    letters = int(width * _TITLE_LETTERS_PER_INCH)
    headings = []
    for i, panel in enumerate(panels):
        note = " · ".join(part for part in (panel.note, "" if i else caption) if part)
        headings.append(
            (textwrap.wrap(panel.title, letters), textwrap.wrap(note, letters * 4 // 3, break_on_hyphens=False))
        )
    tops = [0.14 + _TITLE_LINE_INCHES * (len(title) + 0.75 * len(note)) for title, note in headings]
    heights = [height for top, panel in zip(tops, panels, strict=True) for height in (top, panel.height)]
    figure = Figure((width, sum(heights)), layout="constrained")
    parts: Any = figure.subfigures(len(heights), height_ratios=heights, hspace=0)
    for panel, (title, notes), top, heading, body in zip(panels, headings, tops, parts[::2], parts[1::2], strict=True):
        heading.text(0.06 / width, 1 - 0.08 / top, "\n".join(title), va="top", size=10, weight="bold", in_layout=False)
        heading.text(0.06 / width, 0.06 / top, "\n".join(notes), va="bottom", size=8, alpha=0.75, in_layout=False)
        panel.draw(body)
    _add_fallback_fonts(figure)
    return figure

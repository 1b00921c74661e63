"""Exports lines as HTML, in a light or dark theme."""

import html
from functools import cache
from itertools import groupby

from rich.color_triplet import ColorTriplet
from rich.style import Style
from rich.terminal_theme import TerminalTheme

from unembed.views.lines import Line

_UNUSED_PALETTE = [(0, 0, 0)] * 8  # no view uses the first 16 colours, which differ between terminals
THEMES = {
    "dark": TerminalTheme((24, 24, 27), (225, 225, 225), _UNUSED_PALETTE),
    "light": TerminalTheme((255, 255, 255), (24, 24, 27), _UNUSED_PALETTE),
}
DIM_OPACITY = 0.6


def parse_style(style: str) -> tuple[Style, ColorTriplet | None, ColorTriplet | None]:
    """Return a Rich style, with its text colour and background colour if it sets them."""
    own = Style.parse(style or "none")
    return own, own.color and own.color.get_truecolor(), own.bgcolor and own.bgcolor.get_truecolor()


@cache
def _css(style: str) -> str:
    own, colour, background = parse_style(style)
    rules = [
        colour and f"color:{colour.hex}",
        background and f"background:{background.hex}",
        own.bold and "font-weight:bold",
        own.dim and f"opacity:{DIM_OPACITY}",
        own.underline and "text-decoration:underline",
    ]
    return ";".join(rule for rule in rules if isinstance(rule, str))


def _html_line(line: Line) -> str:
    parts = []
    for style, spans in groupby(line, key=lambda span: span[1]):
        text = html.escape("".join(text for text, _ in spans))
        parts.append(f'<span style="{_css(style)}">{text}</span>' if style else text)
    return "".join(parts)


def html_block(lines: list[Line]) -> str:
    """Render lines in the colours of the surrounding page. The classes stop Jupyter from reading $ as mathematics."""
    look = "font-family:Menlo,'DejaVu Sans Mono',Consolas,monospace;line-height:1.2;white-space:pre;overflow-x:auto"
    text = "\n".join(map(_html_line, lines))
    return f'<pre class="mathjax_ignore tex2jax_ignore" style="{look}">{text}</pre>'


def html_page(lines: list[Line], title: str, theme: TerminalTheme) -> bytes:
    colours = f"background:{theme.background_color.hex};color:{theme.foreground_color.hex}"
    head = f'<!DOCTYPE html>\n<meta charset="utf-8">\n<title>{html.escape(title)}</title>'
    return f'{head}\n<body style="{colours}">\n{html_block(lines)}\n</body>\n'.encode()

"""Draws lines as a PNG, in the DejaVu Sans Mono that comes with Matplotlib, so that it looks the same on any machine.

Converting the SVG instead would need Cairo or a browser, and whichever fonts those find.
"""

import io
import logging
from pathlib import Path

import matplotlib
from matplotlib.ft2font import FT2Font
from PIL import Image, ImageDraw, ImageFont
from rich.cells import cell_len
from rich.color import blend_rgb
from rich.terminal_theme import TerminalTheme

from unembed.errors import InputError
from unembed.views.export import DIM_OPACITY, parse_style
from unembed.views.lines import Line, length

log = logging.getLogger(__name__)
MAX_LINES = 1000
_FONT_PIXELS = 25  # is enough for a slide, and makes a character 15 wide
_MARGIN_PIXELS = 30
_FONTS = Path(matplotlib.get_data_path(), "fonts", "ttf")


def _warn_of_missing_letters(lines: list[Line]) -> None:
    font = FT2Font(str(_FONTS / "DejaVuSansMono.ttf"))
    letters = {letter for line in lines for text, _ in line for letter in text}
    if missing := sorted(letter for letter in letters if not font.get_char_index(ord(letter))):
        log.warning("The PNG's font lacks %s, so it has boxes there. SVG and HTML don't.", " ".join(missing[:5]))


def png(lines: list[Line], theme: TerminalTheme) -> bytes:
    if len(lines) > MAX_LINES:
        raise InputError(f"This figure has {len(lines):,} lines, and a PNG can have {MAX_LINES:,}. Save it as .html.")
    _warn_of_missing_letters(lines)
    plain, bold = (
        ImageFont.truetype(_FONTS / name, _FONT_PIXELS, layout_engine=ImageFont.Layout.BASIC)
        for name in ("DejaVuSansMono.ttf", "DejaVuSansMono-Bold.ttf")
    )
    cell_width = round(plain.getlength("M"))
    line_height = sum(plain.getmetrics())
    size = max(map(length, lines)) * cell_width + 2 * _MARGIN_PIXELS, len(lines) * line_height + 2 * _MARGIN_PIXELS
    image = Image.new("RGB", size, theme.background_color)
    pen = ImageDraw.Draw(image)
    for row, line in enumerate(lines):
        left, top = _MARGIN_PIXELS, _MARGIN_PIXELS + row * line_height
        for text, style in line:
            own, colour, background = parse_style(style)
            colour = colour or theme.foreground_color
            if own.dim:
                colour = blend_rgb(theme.background_color, colour, DIM_OPACITY)
            right = left + cell_len(text) * cell_width - 1
            if background and text:
                pen.rectangle((left, top, right, top + line_height - 1), background)
            if own.underline and text:
                pen.line((left, top + line_height - 3, right, top + line_height - 3), colour)
            for piece in [text] if text.isascii() else text:  # other letters may not be one cell wide
                if piece.strip():
                    pen.text((left, top), piece, colour, bold if own.bold else plain)
                left += cell_len(piece) * cell_width
            left = right + 1
    file = io.BytesIO()
    image.save(file, "png", compress_level=3)
    return file.getvalue()

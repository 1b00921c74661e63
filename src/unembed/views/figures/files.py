"""Writes a figure as PNG, SVG or PDF."""

import io
from collections.abc import Callable
from typing import Any

import matplotlib.image
import numpy as np
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure

from unembed.views.figures.canvas import DPI, themed


def png(figure: Figure, theme: str, mark_of: Callable[[bytes], str]) -> bytes:
    """Render a PNG whose Software field is the mark of its RGBA pixels."""
    figure.set_dpi(DPI)
    file = io.BytesIO()
    with themed(theme):
        canvas: Any = FigureCanvasAgg(figure)
        canvas.draw()
        image = np.asarray(canvas.buffer_rgba())
        matplotlib.image.imsave(file, image, format="png", dpi=DPI, metadata={"Software": mark_of(image.tobytes())})
    return file.getvalue()


def vector(figure: Figure, theme: str, format: str, creator: str) -> bytes:
    """Render an SVG or a PDF. It has no date, so that the same result gives the same file."""
    file = io.BytesIO()
    with themed(theme):
        metadata = {"Creator": creator, "CreationDate" if format == "pdf" else "Date": None}
        figure.savefig(file, format=format, dpi=DPI, metadata=metadata)
    return file.getvalue()

"""The colours of a figure, which all come from its theme's one scale."""

from typing import Any

import matplotlib
import numpy as np
from matplotlib.cm import ScalarMappable
from matplotlib.colors import Colormap, ListedColormap, Normalize

type Colour = tuple[float, float, float, float]


def _scale() -> Colormap:
    return matplotlib.colormaps[matplotlib.rcParams["image.cmap"]]


def signed(values: Any) -> ScalarMappable:
    """Colour values blue above zero and red below it, equally strongly."""
    largest = float(np.nanmax(np.abs(values), initial=0)) or 1.0
    return ScalarMappable(Normalize(-largest, largest), _scale())


def magnitude(norm: Normalize, reverse: bool = False) -> ScalarMappable:
    """Colour values by the blue half of the scale, which is strongest at the top of `norm` unless it is reversed."""
    half = ListedColormap(_scale()(np.linspace(0.5, 1, 128)))
    return ScalarMappable(norm, half.reversed() if reverse else half)


def series_colour(index: int) -> Colour:
    """Return blue, red, or a paler one of the two, for one of a chart's few series."""
    return _scale()((0.88, 0.2, 0.68, 0.35)[index % 4])


def ink_on(colour: Any) -> str:
    """Choose black or white for text on a colour."""
    return "black" if np.dot(colour[:3], (0.299, 0.587, 0.114)) > 0.5 else "white"

"""Renders any result for a file or a notebook. `Result`'s `save`, `figure` and `_repr_html_` call this module."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

from unembed.errors import InputError
from unembed.results.base import Result, ThemeName
from unembed.results.comparison import Comparison
from unembed.views import saving
from unembed.views.comparison import model_name
from unembed.views.page import html_page, notebook_frame

if TYPE_CHECKING:
    from matplotlib.figure import Figure


def _model_names(result: Any) -> list[str]:
    if isinstance(result, Comparison):
        return list(map(model_name, result.models, result.quantize, strict=True))
    return [model_name(result.model, getattr(result, "quantize", "none"))]


def _check_theme(theme: object) -> None:
    if theme not in ("dark", "light"):
        raise InputError(f"The theme must be dark or light, not {theme!r}.")


def figure(result: Result, theme: ThemeName) -> Figure:
    from unembed.views.figures.results import draw

    _check_theme(theme)
    return draw(result, " and ".join(_model_names(result)), theme)


def save(result: Result, path: Path, theme: ThemeName | None) -> None:
    suffix = path.suffix.lower()
    _check_theme(theme or "light")
    saving.check_destination(path)
    if suffix == ".safetensors":
        data = saving.arrays_file(result.arrays())
    elif suffix in saving.FIGURE_SUFFIXES:
        data = saving.figure_file(figure(result, theme or "light"), suffix, theme or "light")
    else:
        data = saving.with_comment(html_page(result, _model_names(result), theme).encode())
    saving.write(path, data)


def notebook_html(result: Result) -> str:
    return notebook_frame(result, _model_names(result))

"""Renders any result for a file or a notebook. `Result`'s `save`, `figure` and `_repr_html_` call this module."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

from unembed.errors import InputError
from unembed.results.base import Result, ThemeName
from unembed.results.comparison import Comparison
from unembed.results.generation import Generation
from unembed.results.inspection import Inspection
from unembed.results.scores import Ranking, Score
from unembed.results.summary import Summary
from unembed.results.vocabulary import Similarity, Tokenization
from unembed.views import saving
from unembed.views.colours import in_theme
from unembed.views.comparison import comparison_lines, model_name
from unembed.views.export import THEMES, html_block, html_page
from unembed.views.formats import counted
from unembed.views.generation import generation_lines
from unembed.views.inspection import inspection_lines
from unembed.views.lines import MAX_WIDTH, Line, paragraph
from unembed.views.scores import ranking_lines, score_lines
from unembed.views.summary import summary_lines
from unembed.views.vocabulary import similarity_lines, tokenization_lines

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_MAX_NOTEBOOK_LINES = 400
_VIEWS: dict[type, Any] = {
    Comparison: comparison_lines,
    Generation: generation_lines,
    Inspection: inspection_lines,
    Ranking: ranking_lines,
    Score: score_lines,
    Similarity: similarity_lines,
    Summary: summary_lines,
    Tokenization: tokenization_lines,
}


def _title(result: Any) -> str:
    if isinstance(result, Comparison):
        return " and ".join(map(model_name, result.models, result.quantize, strict=True))
    return model_name(result.model, getattr(result, "quantize", "none"))


def _lines(result: Result) -> list[Line]:
    return [*paragraph(MAX_WIDTH, (_title(result), "bold")), [], *_VIEWS[type(result)](result, MAX_WIDTH)]


def _check_theme(theme: object) -> None:
    if theme not in tuple(THEMES):
        raise InputError(f"The theme must be {' or '.join(THEMES)}, not {theme!r}.")


def figure(result: Result, theme: ThemeName) -> Figure:
    from unembed.views.figures.results import draw

    _check_theme(theme)
    return draw(result, _title(result), theme)


def save(result: Result, path: Path, theme: ThemeName | None) -> None:
    suffix = path.suffix.lower()
    theme = theme or ("light" if suffix in saving.FIGURE_SUFFIXES else "dark")
    _check_theme(theme)
    saving.check_destination(path)
    if suffix == ".safetensors":
        data = saving.arrays_file(result.arrays())
    elif suffix in saving.FIGURE_SUFFIXES:
        data = saving.figure_file(figure(result, theme), suffix, theme)
    else:
        data = saving.with_comment(html_page(in_theme(_lines(result), theme), _title(result), THEMES[theme]))
    saving.write(path, data)


def notebook_html(result: Result) -> str:
    lines = in_theme(_lines(result), "light")
    if (left_out := len(lines) - _MAX_NOTEBOOK_LINES) > 0:
        note = f"… {counted(left_out, 'more line')}, which a saved .html file would have …"
        lines[_MAX_NOTEBOOK_LINES // 2 : -_MAX_NOTEBOOK_LINES // 2] = [[(note, "dim")]]
    return html_block(lines)

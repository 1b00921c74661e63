"""Figures of a number for each token or word of a text: generations, scores and comparisons."""

import math
from collections.abc import Iterable, Iterator, Sequence
from itertools import batched

import numpy as np
from matplotlib.collections import PolyCollection
from matplotlib.colors import Normalize
from matplotlib.figure import SubFigure
from rich.cells import cell_len

from unembed.results.comparison import ComparedToken, Comparison
from unembed.results.generation import Generation, Token
from unembed.results.scores import Score, ScoredToken
from unembed.results.vocabulary import Tokenization
from unembed.text.detokenizer import Detokenizer
from unembed.views.escape import one_line
from unembed.views.figures.canvas import Panel
from unembed.views.figures.charts import Series, Ticks, bar_chart, colour_bar, line_chart
from unembed.views.figures.colours import ink_on, magnitude
from unembed.views.formats import counted
from unembed.views.lines import clip, short_token

SURPRISAL = "surprisal (bits)"
_MAX_BARS = 40
_MAX_SHADED_TOKENS = 1500  # which about fill a page
_MAX_LINE_POINTS = 300
_COLUMNS = 80
_COLUMN_INCHES = 0.068  # a little over the width of a letter of DejaVu Sans Mono at 8 points
_LINE_INCHES = 0.19


def _laid_out(pieces: Iterable[str]) -> Iterator[tuple[int, int, str]]:
    """Yield the line, the column and the label of each piece, wrapping between pieces."""
    line = column = 0
    for piece in pieces:
        label = clip(one_line(piece.replace("\n", "↵").replace("\t", "⇥")), _COLUMNS)
        if column + cell_len(label) > _COLUMNS:
            line, column = line + 1, 0
        yield line, column, label
        line, column = (line + 1, 0) if piece.endswith("\n") else (line, column + max(1, cell_len(label)))


def shaded_text(title: str, pieces: Sequence[str], values: Sequence[float], measure: str | None) -> Panel:
    """Set a text with each piece shaded by its value, or unshaded for NaN. Without a `measure`, 1 is the darkest."""
    placed = list(_laid_out(pieces))
    if placed and placed[-1][0] > 100:  # Most of such a text is line breaks, which would make the figure far too tall.
        placed = list(_laid_out(piece.replace("\n", "↵") for piece in pieces))
    lines = max(placed[-1][0] + 1 if placed else 0, 6 if measure else 1)

    def draw(part: SubFigure) -> None:
        axes = part.subplots()
        axes.set(xlim=(0, _COLUMNS), ylim=(lines, 0))
        axes.set_axis_off()
        scale = magnitude(Normalize(0, (np.nanmax([0, *values]) if measure else 0) or 1))
        shades = scale.to_rgba(np.array(values, float))
        boxes = []
        for (line, column, label), shade in zip(placed, shades, strict=True):
            right, bottom = column + max(1, cell_len(label)) - 0.1, line + 0.88
            boxes.append([(column, line), (right, line), (right, bottom), (column, bottom)])
            look = {"color": ink_on(shade)} if shade[3] else {}
            text = label.lstrip(" ")  # Some programs drop the spaces that start an SVG's text.
            left = column + len(label) - len(text)
            axes.text(left, line + 0.64, text, look, family="monospace", size=8, in_layout=False)
        axes.add_collection(PolyCollection(boxes, facecolors=shades, linewidths=0), autolim=False)
        if measure:
            colour_bar(part, axes, scale, measure, lines * _LINE_INCHES)

    return Panel(title, _COLUMNS * _COLUMN_INCHES + (0.8 if measure else 0.1), lines * _LINE_INCHES + 0.2, draw)


def _running_mean(title: str, values: Sequence[float], measure: str, unit: str) -> Panel:
    size = math.ceil(len(values) / _MAX_LINE_POINTS)
    means = [float(np.nanmean(run)) for run in batched(values, size, strict=False)]
    ticks = Ticks("position", [str(i * size) for i in range(len(means))])
    return line_chart(f"{title}, as the mean of every {size:,} {unit}s", [Series("", means)], measure, ticks)


def along_text(title: str, pieces: Sequence[str], series: Sequence[Series], measure: str, unit: str = "token") -> Panel:
    """Chart a number for each piece of a text: as bars, as shades if there are many, or as a line if even more.

    Only bars show every series, and the others show the last.
    """
    if len(pieces) <= _MAX_BARS or unit == "region":
        labels = [short_token(each) if unit == "token" else clip(one_line(each.strip()), 28) for each in pieces]
        return bar_chart(title, series, measure, Ticks(unit, labels), sideways=unit == "region")
    if len(pieces) <= _MAX_SHADED_TOKENS:
        return shaded_text(title, pieces, series[-1].values, measure)
    return _running_mean(title, series[-1].values, measure, unit)


def _whole_characters(
    tokens: Sequence[Token | ScoredToken | ComparedToken], series: Sequence[Series]
) -> tuple[list[str], list[Series]]:
    """Join the tokens that are parts of one character, and add up their values."""
    detokenizer = Detokenizer()
    pieces = [detokenizer.push(token.bytes) if token.bytes else token.token for token in tokens]
    if pieces:
        pieces[-1] = pieces[-1] or tokens[-1].token
    starts = [i for i in range(len(pieces)) if not i or pieces[i - 1]]
    joined = [Series(each.name, np.add.reduceat(each.values, starts).tolist() if starts else []) for each in series]
    return [piece for piece in pieces if piece], joined


def in_bits(logprobs: Iterable[float | None]) -> list[float]:
    return [math.nan if each is None else -each / math.log(2) for each in logprobs]


def generation_panels(result: Generation) -> list[Panel]:
    pieces, [series] = _whole_characters(result.tokens, [Series("", in_bits(each.logprob for each in result.tokens))])
    title = "Surprisal of the generated tokens"
    if len(pieces) > _MAX_SHADED_TOKENS:
        panel = _running_mean(title, series.values, SURPRISAL, "token")
    else:
        prompt = result.display_prompt if len(result.display_prompt) <= 240 else f"…{result.display_prompt[-240:]}"
        before = [part for word in prompt.splitlines(keepends=True) for part in _spaced_words(word)]
        panel = shaded_text(title, before + pieces, [math.nan] * len(before) + list(series.values), SURPRISAL)
    return [panel._replace(note=f"seed {result.seed}")]


def _spaced_words(line: str) -> list[str]:
    first, *others = line.split(" ")
    return [word for word in (first, *(f" {each}" for each in others)) if word]


def score_panels(result: Score) -> list[Panel]:
    names = {"before": "_before", "after": ""} if result.interventions else {"": ""}
    if parts := result.regions or result.words:
        unit = "region" if result.regions else "word"
        pieces = [each.text for each in result.regions or ()]
        if not pieces:
            words = result.words or []
            gaps = [word.start > last.end for last, word in zip([words[0], *words], words, strict=False)]
            pieces = [" " * gap + word.word for gap, word in zip(gaps, words, strict=True)]
        values = {name: [getattr(each, f"surprisal{end}") for each in parts] for name, end in names.items()}
        series = [Series(name, np.array(each, float).tolist()) for name, each in values.items()]
    else:
        unit = "token"
        values = {name: [getattr(each, f"logprob{end}") for each in result.tokens] for name, end in names.items()}
        pieces, series = _whole_characters(
            result.tokens, [Series(name, in_bits(each)) for name, each in values.items()]
        )
    panel = along_text(f"Surprisal by {unit}", pieces, series, SURPRISAL, unit)
    return [panel._replace(note=f"perplexity {result.perplexity:,.2f}")]


def comparison_panels(result: Comparison) -> list[Panel]:
    tokens = result.tokens
    series = [Series(name, in_bits(token.logprobs[side] for token in tokens)) for side, name in enumerate("AB")]
    pieces, [*surprisals, kl] = _whole_characters(tokens, [*series, Series("", [token.kl for token in tokens])])
    panel = along_text("Where models A and B differ", pieces, [kl], "KL(A‖B) (nats)")
    panels = [panel._replace(note=f"mean {result.mean_kl:.3g} nats")]
    return panels + (
        [along_text("Surprisal by token", pieces, surprisals, SURPRISAL)] if len(pieces) <= _MAX_BARS else []
    )


def tokenization_panels(result: Tokenization) -> list[Panel]:
    tokens = result.tokens[:_MAX_SHADED_TOKENS]
    title = counted(len(result.tokens), "token")
    title += f", of which these are the first {len(tokens):,}" if len(tokens) < len(result.tokens) else ""
    return [shaded_text(title, tokens, [(0.15, 0.45)[i % 2] for i in range(len(tokens))], None)]

"""Figures of candidates: the next token, the logit lens, ranked choices and similar tokens."""

import math
from collections.abc import Sequence
from typing import Any

from matplotlib.cm import ScalarMappable
from matplotlib.colors import LogNorm, Normalize

from unembed.results.candidates import Prediction
from unembed.results.inspection import Inspection, LayerView
from unembed.results.scores import Ranking
from unembed.results.summary import MeanLayer
from unembed.results.vocabulary import Similarity
from unembed.views.figures.canvas import Panel
from unembed.views.figures.charts import Series, Ticks, bar_chart, heat_map, line_chart, token_ticks
from unembed.views.figures.colours import magnitude
from unembed.views.figures.texts import SURPRISAL, along_text, in_bits
from unembed.views.lines import short_token
from unembed.views.sites import layer_name

_MAX_BARS = 40
_MAX_RANKS = 5  # the columns of a grid of candidates
_MAX_POSITIONS = 60  # its rows
_MAX_NAMED_GRIDS = 4


def shares(values: Any) -> ScalarMappable:
    return magnitude(Normalize(0, 1))


def _ranked_bars(title: str, labels: Sequence[str], series: Sequence[Series], measure: str) -> Panel:
    shown = [each._replace(values=each.values[:_MAX_BARS]) for each in series]
    title += f": the first {_MAX_BARS} of {len(labels):,}" if len(labels) > _MAX_BARS else ""
    return bar_chart(title, shown, measure, Ticks("", labels[:_MAX_BARS]), sideways=True)


def next_token_panel(result: Inspection) -> Panel:
    position = result.positions[-1]
    top = position.top_logprobs[: _MAX_BARS // 2 if position.displaced or position.named else _MAX_BARS]
    others = {each.id: each for each in [*position.named, *(position.displaced or [])] if each.rank > len(top)}
    rows = [*top, *others.values()]
    labels = [short_token(each.token) + (f" (#{each.rank:,})" if each.id in others else "") for each in rows]
    series = [Series("before", [each.prob_before or 0 for each in rows])] if result.interventions else []
    series.append(Series("after" if result.interventions else "model", [each.prob for each in rows]))
    series += [Series("sampled", [each.sample_prob or 0 for each in rows])] if result.sampler else []
    return _ranked_bars("Next token", labels, series, "probability")


def _candidate_grid(title: str, rows: Sequence[Sequence[Prediction]], x: Ticks, y: Ticks, size: int) -> Panel:
    texts = [[short_token(each.token, size) for each in row] for row in rows]
    return heat_map(title, [[each.prob for each in row] for row in rows], shares, "probability", x, y, texts)


def _top_candidates(title: str, views: Sequence[Any], y: Ticks) -> Panel:
    rows = [view.top_logprobs[:_MAX_RANKS] for view in views]
    return _candidate_grid(title, rows, Ticks("rank", [str(each.rank) for each in rows[0]]), y, 14)


def every_position_panel(result: Inspection) -> Panel:
    if len(result.positions) <= _MAX_POSITIONS:
        return _top_candidates(
            "The next token at each position", result.positions, token_ticks("after", result.prompt_tokens)
        )
    surprisals = in_bits([None, *(each.next.logprob for each in result.positions if each.next)])
    return along_text("Surprisal of the prompt's tokens", result.prompt_tokens, [Series("", surprisals)], SURPRISAL)


def _layer_ticks(layers: Sequence[LayerView | MeanLayer]) -> Ticks:
    return Ticks("layer", [layer_name(each.layer) for each in layers])


def lens_panels(result: Inspection) -> list[Panel]:
    stacks = [position.layers or [] for position in result.positions]
    layers, named = _layer_ticks(stacks[0]), stacks[0][0].named
    if len(stacks) == 1:
        panels = [_top_candidates("Logit lens: the prediction after each layer", stacks[0], layers)]
        series = [
            Series(short_token(each.token), [view.named[i].rank for view in stacks[0]]) for i, each in enumerate(named)
        ]
        title = f"Logit lens: the rank of {series[0].name if len(series) == 1 else 'each token'}"
        return panels + ([line_chart(title, series, "rank", layers)] if series else [])
    tokens, by_layer = token_ticks("after", result.prompt_tokens), list(zip(*stacks, strict=True))
    best = [[view.top_logprobs[0] for view in views] for views in by_layer]
    panels = [_candidate_grid("Logit lens: each layer's top token at each position", best, tokens, layers, 8)]
    for i, each in enumerate(named[:_MAX_NAMED_GRIDS]):
        ranks = [[view.named[i].rank for view in views] for views in by_layer]
        texts = [[str(rank) for rank in row] for row in ranks]
        title = f"Logit lens: the rank of {short_token(each.token)}"
        panels.append(
            heat_map(
                title,
                ranks,
                lambda _: magnitude(LogNorm(1, result.vocab_size), reverse=True),
                "rank",
                tokens,
                layers,
                texts,
            )
        )
    return panels


def mean_lens_panel(layers: list[MeanLayer]) -> Panel:
    """Chart the first of these measures that the summary has."""
    measures = {
        "logit_difference": "logit difference",
        "prob": "probability of the token",
        "agreement": "share of rows with the final top token",
    }
    name = next(name for name in measures if getattr(layers[0], name))
    means = [getattr(each, name) for each in layers]
    series = Series("", [each.mean for each in means], [math.nan if each.se is None else each.se for each in means])
    return line_chart("Logit lens", [series], measures[name], _layer_ticks(layers))


def ranking_panels(result: Ranking) -> list[Panel]:
    choices = result.best_first
    series = [Series("before", [each.prob_before or 0 for each in choices])] if result.interventions else []
    series.append(Series("after", [each.prob for each in choices]))
    labels = [short_token(each.text, 40).replace("␣", " ").strip() or "␣" for each in choices]
    return [_ranked_bars("Choices", labels, series, "share among the choices")]


def similarity_panels(result: Similarity) -> list[Panel]:
    rows = result.neighbors or [result.itself]
    title = f"Nearest to {short_token(result.itself.token)} in the output embedding"
    labels = [short_token(each.token) for each in rows]
    return [_ranked_bars(title, labels, [Series("", [each.cosine for each in rows])], "cosine similarity")]

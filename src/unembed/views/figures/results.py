"""Chooses the panels of each kind of result."""

from typing import Any

from matplotlib.figure import Figure

from unembed.results.base import Result
from unembed.results.comparison import Comparison
from unembed.results.generation import Generation
from unembed.results.inspection import Inspection
from unembed.results.scores import Ranking, Score
from unembed.results.summary import Summary
from unembed.results.vocabulary import Similarity, Tokenization
from unembed.views.circuits import target_label
from unembed.views.escape import join_tokens, one_line
from unembed.views.figures import predictions, texts
from unembed.views.figures.attention import attention_panels
from unembed.views.figures.canvas import Panel, stacked_figure, themed
from unembed.views.figures.charts import Series, Ticks, bar_chart
from unembed.views.figures.circuits import PART_NAMES, attribution_panel, site_bars, site_panels
from unembed.views.figures.experts import expert_panels
from unembed.views.formats import counted
from unembed.views.lines import clip, clip_start


def _quoted(tokens: list[str]) -> str:
    """Quote the end of a prompt."""
    return f"“{clip_start(one_line(join_tokens(tokens)), 80)}”"


def _joined(*notes: str | None) -> str:
    return " · ".join(filter(None, notes))


def _sweep_title(result: Inspection | Summary) -> str:
    """Name the experiment, with any receivers, and any part of the blocks that a sweep over positions is of."""
    assert result.sweep
    title = result.sweep_method + (f" to {clip(one_line(', '.join(result.to)), 60)}" if result.to else "")
    part = result.sweep[0].site.partition("@")[0].partition(".")[2]
    return f"{title} ({PART_NAMES[part]})" if result.sweep_kind == "positions" and part else title


def _sweep_panels(result: Inspection) -> list[Panel]:
    assert result.sweep and result.followed
    field = "logprob_change" if result.followed.versus is None else "change"
    if result.sweep_kind == "positions" and result.sweep[0].recovered is not None:
        field = "recovered"
    noisy = result.noise.positions if result.noise else ()
    tokens = [f"{token}*" if i in noisy else token for i, token in enumerate(result.prompt_tokens)]
    [panel] = site_panels(f"{_sweep_title(result)}: {target_label(result.followed)}", result.sweep, field, tokens)
    source = f"from {_quoted(result.patch_from.prompt_tokens)}" if result.patch_from else None
    mean = f"to the mean of {counted(result.mean_from, 'prompt')}" if result.mean_from else None
    return [panel._replace(note=_joined(source, mean, "* has noise" if noisy else None))]


def _why_panels(result: Inspection) -> list[Panel]:
    assert result.why and result.followed
    why, target = result.why, target_label(result.followed)
    field = "logprob_change" if result.followed.versus is None else "change"
    panels = site_panels(f"{target} without each token", why.tokens, field, result.prompt_tokens)
    if causes := [*why.heads, *why.neurons]:
        labels = [f"{'head' if each.neuron is None else 'neuron'} {each.site}" for each in causes]
        panels.append(site_bars(f"{target} without a head or a neuron", causes, field, labels))
    return panels


def _inspection_panels(result: Inspection) -> list[Panel]:
    """Draw each analysis that was asked for, or else the prediction itself."""
    tokens, panels = result.prompt_tokens, []
    if result.positions[-1].layers:
        panels += predictions.lens_panels(result)
    if result.explanation:
        panels += map(attribution_panel, result.explanation.attributions)
    if result.heads:
        title = f"Direct logit attribution: {target_label(result.followed)}"
        panels += site_panels(title, result.heads, "logit", tokens)
    if result.attention:
        panels += attention_panels(result.attention, tokens)
    if result.experts and result.expert_count:
        panels += expert_panels(result.experts, result.expert_count, tokens)
    if result.sweep:
        panels += _sweep_panels(result)
    if result.why:
        panels += _why_panels(result)
    if not panels:
        panels = [
            (predictions.every_position_panel if len(result.positions) > 1 else predictions.next_token_panel)(result)
        ]
    return [panels[0]._replace(note=_joined(_quoted(tokens), panels[0].note)), *panels[1:]]


def _output_panel(result: Summary) -> Panel:
    name = next(name for name in ("logit_difference", "prob", "entropy") if getattr(result.output, name))
    means = {"before": getattr(result.output, f"{name}_before", None), "after": getattr(result.output, name)}
    means = means if means["before"] else {"mean": means["after"]}
    series = Series("", [each.mean for each in means.values()], [each.se or 0 for each in means.values()])
    measure = {"logit_difference": "logit difference", "prob": "probability", "entropy": "entropy (nats)"}[name]
    return bar_chart("The prediction after each prompt", [series], measure, Ticks("", list(means)), sideways=True)


def _summary_panels(result: Summary) -> list[Panel]:
    tokens = [f"@{i}" if token is None else token for i, token in enumerate(result.prompt_tokens)]
    panels = [predictions.mean_lens_panel(result.layers)] if result.layers else []
    if result.heads:
        panels += site_panels("Direct logit attribution", result.heads, "logit", tokens)
    if result.sweep:
        panels += site_panels(_sweep_title(result), result.trace or result.sweep, result.effect_field, tokens)
    first, *others = panels or [_output_panel(result)]
    return [first._replace(note=f"mean of {counted(result.count, 'row')}"), *others]


_PANELS: dict[type, Any] = {
    Comparison: texts.comparison_panels,
    Generation: texts.generation_panels,
    Inspection: _inspection_panels,
    Ranking: predictions.ranking_panels,
    Score: texts.score_panels,
    Similarity: predictions.similarity_panels,
    Summary: _summary_panels,
    Tokenization: texts.tokenization_panels,
}


def draw(result: Result, models: str, theme: str) -> Figure:
    """Draw a result, with the names of its `models` and its interventions below the title."""
    interventions = one_line(", ".join(getattr(result, "interventions", None) or ()))
    with themed(theme):
        return stacked_figure(_PANELS[type(result)](result), _joined(clip(interventions, 120), models))

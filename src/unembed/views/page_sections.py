"""Describes the parts of a result that a saved page shows as plain heat maps and tables.

`web/saved/sections.js` draws a section, and its comments describe the keys.
"""

from collections.abc import Callable, Iterable, Sequence
from itertools import groupby
from typing import Any

from unembed.results.base import Cells, Result
from unembed.results.generation import Generation
from unembed.results.inspection import Inspection
from unembed.results.interpretability import Attribution, Routing
from unembed.results.scores import Ranking, Score
from unembed.results.summary import Mean, Summary
from unembed.results.vocabulary import Similarity
from unembed.settings.call import described
from unembed.views.circuits import target_label
from unembed.views.escape import visible
from unembed.views.formats import counted
from unembed.views.heat_map import short_number
from unembed.views.lines import FINISH_REASONS
from unembed.views.sites import site_grid, site_name
from unembed.views.sweeps import what_is_done

type Section = dict[str, Any]

_SITE_COLUMNS = ("layer", "head", "neuron", "position")  # which a site's name already gives


def _table(rows: Iterable[Cells], bar: str = "", without: Sequence[str] = (), *, by_size: bool = False) -> Section:
    kept = [{name: value for name, value in row.items() if name not in without} for row in rows]
    return {"rows": sorted(kept, key=lambda row: -abs(row[bar] or 0)) if by_size else kept, "bar": bar}


def _site_map(records: Sequence[Any], field: str, tokens: Sequence[str | None]) -> Section:
    """Lay out a field of the records of heads or of a sweep, unless they are only a list."""
    grid = site_grid(records)
    if grid is None or len(grid.layers) == 1:
        return {}

    def cell(record: Any) -> Cells | None:
        value = record and getattr(record, field)
        value = value.mean if isinstance(value, Mean) else value
        if value is None:
            return None
        text = f"{value:.0%}".replace("-0%", "0%") if field == "recovered" else short_number(value)
        return {"content": text, "heat": value, "title": f"{site_name(record)}: {value:+.3f}"}

    names = [f"{visible(tokens[each] or '')} {each}" if grid.across == "position" else each for each in grid.columns]
    by_column = zip(names, zip(*grid.cells, strict=True), strict=True)
    if grid.across == "head":
        rows = [
            {"name": name, "cells": list(map(cell, row))} for name, row in zip(grid.layers, grid.cells, strict=True)
        ]
        return {"map": {"columns": ["Layer", *(f".{name}" for name in names)], "rows": rows}}
    rows = [{"name": name, "cells": list(map(cell, column))} for name, column in by_column]
    return {"map": {"columns": ["Layer", *grid.layers], "rows": rows}}


def _sweep(result: Inspection) -> Section:
    assert result.sweep and result.followed
    field = "logprob_change" if result.followed.versus is None else "change"
    measure = "log-probability" if result.followed.versus is None else "logit difference"
    intro = f"How the {measure} changes"
    if result.sweep_kind == "positions" and result.sweep[0].recovered is not None:
        field, intro = "recovered", "How much of the difference is recovered"
    rows = [effect.cells() | {"site": effect.site} for effect in result.sweep]
    if is_tokens := result.sweep_kind == "tokens":
        rows = [{"token": token} | row for token, row in zip(result.prompt_tokens, rows, strict=True)]
    return {
        "title": f"{result.sweep_method}: {target_label(result.followed)}",
        "intro": f"{intro} when {what_is_done(result)}.",
        **_site_map(result.sweep, field, result.prompt_tokens),
        **_table(rows, field, _SITE_COLUMNS, by_size=not is_tokens),
    }


def _attribution(attribution: Attribution) -> Section:
    lead = "logit, beyond the average token's" if attribution.versus is None else "first token's lead over the second"
    shifts = [
        f" Every logit is also shifted by {each.logit:+.2f}." for each in attribution.parts if each.name == "shift"
    ]
    rows = [{"part": each.name, "layer": each.layer, "logit": each.logit} for each in attribution.parts]
    return {
        "title": f"What each part adds: {target_label(attribution)}",
        "intro": f"Each part's direct share of the {lead}.{''.join(shifts)} The total is {attribution.logit:.2f}.",
        **_table((row for row in rows if row["part"] != "shift"), "logit", by_size=True),
    }


def _experts(result: Inspection) -> Section:
    def cell(routing: Routing, place: int) -> Cells | None:
        if place >= len(routing.ids):
            return None
        every = ", ".join(f"{id} ({weight:.0%})" for id, weight in zip(routing.ids, routing.weights, strict=True))
        return {"content": str(routing.ids[place]), "heat": routing.weights[place], "title": f"Experts {every}"}

    routings, has_every = result.experts or [], len(result.positions) > 1
    places = range(1 if has_every else max(len(each.ids) for each in routings))
    rows = [
        {"name": str(layer), "cells": [cell(each, place) for each in group for place in places]}
        for layer, group in groupby(routings, lambda each: each.layer)
    ]
    columns = map(visible, result.prompt_tokens) if has_every else (f"#{place + 1}" for place in places)
    shown = "the one with most weight for each token" if has_every else "those that ran for the last token"
    return {
        "title": "Experts",
        "intro": f"Each layer has {result.expert_count} experts of its own. The map names {shown}, shaded by weight.",
        "map": {"columns": ["Layer", *columns], "rows": rows},
        **_table(result.table("experts"), "weight"),
    }


def _inspection(result: Inspection) -> Iterable[Section]:
    if any(len(named.pieces) > 1 for named in result.named):
        rows = [
            {"text": named.text, "token": piece.token, "rank": piece.rank, "prob": piece.prob, "text_prob": named.prob}
            for named in result.named
            for piece in named.pieces
        ]
        intro = "Each token of a text is predicted after those before it, and the text's probability is their product."
        yield {"title": "The texts that were asked for", "intro": intro, **_table(rows, "prob")}
    if result.tool_call:
        intro = f"The answer starts with a tool call with probability {result.tool_call.prob:.1%}."
        yield {"title": "Tool call", "intro": intro, **_table(result.table("tools"), "prob")}
    if result.explanation:
        yield from map(_attribution, result.explanation.attributions)
    if result.experts:
        yield _experts(result)
    if result.sweep:
        yield _sweep(result)


def _score(result: Score) -> Iterable[Section]:
    for kind in (name for name in result.table_names() if name in ("regions", "words")):
        rows = _table(result.table(kind), "surprisal", ("index", "start", "end", "logprob"))
        yield {"title": kind.capitalize(), "intro": "Surprisal is in bits, and each bit halves a probability.", **rows}


def _ranking(result: Ranking) -> Iterable[Section]:
    rows = _table(result.table("choices"), "prob", by_size=True)
    yield {"title": "Choices", "intro": "The choices share a probability of 100% among them.", **rows}


def _similarity(result: Similarity) -> Iterable[Section]:
    intro = "A token's rise is what its logit gains when the hidden state moves so as to raise this one's by 1. "
    intro += f"The average token's cosine is {result.mean_cosine:.3f}."
    intro += "" if result.context is None else f" The last columns are after “{result.context[:200]}”."
    title = f"Nearest to {visible(result.itself.token)} in the output embedding"
    yield {"title": title, "intro": intro, **_table(result.table("neighbors"), "cosine")}


def _summary(result: Summary) -> Iterable[Section]:
    intro = "Each number is a mean, with its standard error."
    yield {"title": f"Summary of {counted(result.count, 'row')}", "intro": intro, **_table(result.table("output"))}
    if result.layers:
        rows = _table(result.table("layers"), "agreement_mean")
        yield {"title": "Logit lens", "intro": "Agreement is how often the final top token already leads.", **rows}
    if result.heads:
        yield {
            "title": "What each head adds",
            "intro": "Each head's direct share of the target logit, on average.",
            **_site_map(result.heads, "logit", ()),
            **_table(result.table("heads"), "logit_mean", by_size=True),
        }
    if result.sweep:
        field, kind = result.effect_field, "trace" if result.trace else "sweep"
        measure = "logit difference" if field == "change" else "target token's log-probability"
        yield {
            "title": result.sweep_method,
            "intro": f"How the {measure} changes with each site, on average.",
            **_site_map(result.trace or result.sweep, field, result.prompt_tokens),
            **_table(result.table(kind), f"{field}_mean", () if result.trace else _SITE_COLUMNS, by_size=True),
        }


_SECTIONS: dict[type, Callable[[Any], Iterable[Section]]] = {
    Inspection: _inspection,
    Ranking: _ranking,
    Score: _score,
    Similarity: _similarity,
    Summary: _summary,
}


def sections_of(result: Result) -> list[Section]:
    return list(_SECTIONS[type(result)](result)) if type(result) in _SECTIONS else []


def notes_of(result: Result) -> list[str]:
    """List the short facts that say how a result was made."""
    notes = list(getattr(result, "interventions", None) or ())
    if isinstance(result, Generation):
        notes += [FINISH_REASONS[result.finish_reason], f"seed {result.seed}", *result.sampler_steps]
    if isinstance(result, Inspection):
        notes += described(result.sampler or {})
    if isinstance(result, Score) and len(result.tokens) >= result.window:
        notes.append(f"in windows of {result.window:,} tokens, {result.stride:,} apart")
    if isinstance(result, Ranking) and result.start_token:
        notes.append(f"read after {visible(result.start_token)}, the BOS token")
    if isinstance(result, Summary) and result.failed:
        notes.append(f"{counted(result.failed, 'more row')} failed")
    return notes

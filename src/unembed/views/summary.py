"""The view of a summary: means over the rows of a batch, each with its standard error."""

from collections.abc import Sequence
from typing import Any

from unembed.results.summary import Mean, MeanLayer, Summary
from unembed.views.colours import signed, signed_legend
from unembed.views.escape import one_line
from unembed.views.formats import counted
from unembed.views.heat_map import heat_map, short_number
from unembed.views.lines import Column, Line, facts, heading, section, short_token, stacked, table
from unembed.views.sites import largest, layer_name, site_grid, site_name

_LARGEST_LISTED = 10
# Each number's title, and its format.
_MEASURES = {
    "change": ("change", "+.3f"),
    "logprob_change": ("logprob change", "+.3f"),
    "recovered": ("recovered", ".1%"),
    "logit": ("logit", "+.3f"),
    "logit_difference": ("logit difference", ".3f"),
    "logit_difference_before": ("logit difference before", ".3f"),
    "patch_from_logit": ("target logit of the patching prompt", ".3f"),
    "prob": ("probability", ".1%"),
    "prob_before": ("probability before", ".1%"),
    "logprob": ("logprob", ".2f"),
    "rank": ("rank", ",.0f"),
    "agreement": ("final top token", ".0%"),
    "entropy": ("entropy in nats", ".2f"),
}


def _with_error(value: Mean | None, form: str) -> str:
    if value is None:
        return ""
    return f"{value.mean:{form}}" + ("" if value.se is None else f" ± {value.se:{form.lstrip('+')}}")


def _columns(records: Sequence[Any], first: str = "") -> list[Column]:
    """Make a column of each number that the records have. If space is short, the last ones are left out."""
    columns: list[Column] = []
    for name, (title, form) in sorted(_MEASURES.items(), key=lambda pair: pair[0] != first):
        values = [getattr(record, name, None) for record in records]
        if any(values):
            columns.append(Column(title, [_with_error(value, form) for value in values], drop=len(columns)))
    return columns


def _output(result: Summary, width: int) -> list[Line]:
    values = {name: value for name in _MEASURES if (value := getattr(result.output, name, None))}
    columns = [
        Column("", [_MEASURES[name][0] for name in values], "<"),
        Column("mean ± standard error", [_with_error(value, _MEASURES[name][1]) for name, value in values.items()]),
        Column("rows", [f"{value.count:,}" for value in values.values()], drop=1),
    ]
    notes = [one_line(each) for each in result.interventions or ()]
    notes += [f"{counted(result.failed, 'more row')} failed"] if result.failed else []
    title = heading(f"Summary of {counted(result.count, 'row')}", width)
    return [title, *table(columns, width), *(facts(width, *notes) if notes else [])]


def _lens(layers: list[MeanLayer], width: int) -> list[Line]:
    columns = [Column("block", [(layer_name(each.layer), "dim") for each in layers]), *_columns(layers)]
    return [heading("Logit lens: the mean after each block", width), *table(columns, width)]


def _by_site(records: Sequence[Any], measure: str, tokens: list[str | None], width: int) -> list[Line]:
    """Show a heat map of one number's means, and list the sites where it is largest."""
    lines: list[Line] = []
    if grid := site_grid(records):
        scale = signed(max(abs(getattr(each, measure).mean) for each in records))
        means = [[each and getattr(each, measure).mean for each in row] for row in grid.cells]
        cells = [[("", "") if mean is None else (short_number(mean), scale(mean)) for mean in row] for row in means]
        titles, rows = [f".{column}" for column in grid.columns], list(zip(grid.layers, cells, strict=True))
        if grid.across in ("position", "role"):  # A row for each token leaves room for its text.
            labels = grid.columns
            if grid.across == "position":
                labels = [f"{short_token(tokens[column] or '', 12)} @{column}" for column in grid.columns]
            titles, rows = grid.layers, list(zip(labels, map(list, zip(*cells, strict=True)), strict=True))
        lines += heat_map(["block", *titles], rows, max(4, *map(len, titles)), width)
        lines += [signed_legend(scale, _MEASURES[measure][0]), []]
    listed = largest(records, measure, _LARGEST_LISTED)
    columns = [
        Column("site", [(site_name(each), "bold") for each in listed], "<"),
        *_columns(listed, measure),
    ]
    columns.append(Column("rows", [f"{getattr(each, measure).count:,}" for each in listed]))
    return lines + table(columns, width)


def summary_lines(result: Summary, width: int) -> list[Line]:
    sections = [_output(result, width)]
    if result.layers:
        sections.append(_lens(result.layers, width))
    if result.heads:
        intro = section(
            "Direct logit attribution by head", width, "What each head adds to the target logit, on average."
        )
        sections.append(intro + _by_site(result.heads, "logit", result.prompt_tokens, width))
    if result.sweep:
        target = "logit difference" if result.effect_field == "change" else "target token's log-probability"
        intro = section(result.sweep_method, width, f"How the {target} changes with each site, on average.")
        sections.append(
            intro + _by_site(result.trace or result.sweep, result.effect_field, result.prompt_tokens, width)
        )
    return stacked(sections)

"""Views of the routing in a mixture of experts."""

from itertools import groupby

from unembed.results.inspection import Inspection
from unembed.results.interpretability import Routing
from unembed.views.colours import shade, shade_legend
from unembed.views.escape import visible
from unembed.views.heat_map import heat_map
from unembed.views.lines import Column, Line, Span, section, short_token, stacked, table

_CELL_WIDTH = 6


def _expert(routing: Routing, place: int) -> Line:
    if place >= len(routing.ids):
        return [] if place else [("none", "dim")]
    weight = routing.weights[place]
    return [(str(routing.ids[place]), "bold"), (" ", ""), (f"{weight:3.0%}", shade(weight))]


def _top_expert(routing: Routing) -> Span:
    return (str(routing.ids[0]), shade(routing.weights[0])) if routing.ids else ("·", "dim")


def _at_last_position(routings: list[Routing], result: Inspection, width: int) -> list[Line]:
    last = [each for each in routings if each.position == len(result.prompt_ids) - 1]
    columns = [Column("block", [(str(each.layer), "dim") for each in last])]
    for place in range(max(1, *(len(each.ids) for each in last))):
        columns.append(Column("then" if place else "most", [_expert(each, place) for each in last], drop=place))
    title = f"Experts for the last token, {short_token(result.prompt_tokens[-1], 12)}"
    intro = f"Each block has {result.expert_count} experts of its own. These are the ones that ran, with their weights."
    return [*section(title, width, intro), *table(columns, width), shade_legend("weight")]


def _at_every_position(routings: list[Routing], tokens: list[str], width: int) -> list[Line]:
    by_block = groupby(routings, lambda each: each.layer)
    rows = [(str(block), [_top_expert(each) for each in group]) for block, group in by_block]
    return [
        *section("Experts for every token", width, "Each cell names the expert with the most weight."),
        *heat_map(["block", *map(visible, tokens)], rows, _CELL_WIDTH, width),
        shade_legend("weight"),
    ]


def routing_lines(result: Inspection, width: int) -> list[Line]:
    routings = result.experts or []
    overview = [_at_every_position(routings, result.prompt_tokens, width)] if len(result.positions) > 1 else []
    return stacked([*overview, _at_last_position(routings, result, width)])

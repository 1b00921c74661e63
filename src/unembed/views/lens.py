"""Views of the logit lens: what the model would predict if it ended after each block."""

from unembed.results.inspection import Inspection, LayerView
from unembed.views.colours import rank_legend, rank_shade, shade, shade_legend, tint_legend
from unembed.views.escape import visible
from unembed.views.heat_map import columns_across, heat_map
from unembed.views.lines import Column, Line, Span, heading, stacked, table
from unembed.views.sites import layer_name
from unembed.views.tokens import prediction_columns

_MIN_CELL_WIDTH = 6
_MAX_CELL_WIDTH = 15  # which has room for a probability beside the token


def _top_token(view: LayerView, size: int) -> Span:
    top = view.top_logprobs[0]
    share = f"{top.prob:4.0%} " if size == _MAX_CELL_WIDTH else ""
    return share + visible(top.token), shade(top.prob)


def _at_one_position(layers: list[LayerView], width: int) -> list[Line]:
    columns = [Column("block", [(layer_name(view.layer), "dim") for view in layers])]
    columns += prediction_columns(layers, width)
    return [heading("Logit lens: the prediction after each block", width), *table(columns, width), tint_legend()]


def lens_lines(result: Inspection, width: int) -> list[Line]:
    stacks = [position.layers or [] for position in result.positions]
    if len(stacks) == 1:
        return _at_one_position(stacks[0], width)
    titles = ["after", *map(visible, result.prompt_tokens)]
    room = width - len("embed")
    size = min(_MAX_CELL_WIDTH, room // columns_across(len(stacks), _MIN_CELL_WIDTH, room) - 1)
    size = max(size, _MIN_CELL_WIDTH)
    by_block = list(zip(*stacks, strict=True))

    best = [(layer_name(views[0].layer), [_top_token(view, size) for view in views]) for views in by_block]
    title = heading("Logit lens: each block's top token after each position", width)
    sections = [[title, *heat_map(titles, best, size, width, "<"), shade_legend("probability")]]
    for i, named in enumerate(stacks[0][0].named):
        ranks = [
            (layer_name(views[0].layer), [(str(view.named[i].rank), rank_shade(-view.named[i].rank)) for view in views])
            for views in by_block
        ]
        title = heading(f"Logit lens: the rank of {visible(named.token)}", width)
        sections.append([title, *heat_map(titles, ranks, size, width), rank_legend()])
    return stacked(sections)

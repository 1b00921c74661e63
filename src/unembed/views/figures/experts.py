"""Figures of a mixture of experts: which experts each layer's router chooses."""

import numpy as np
from matplotlib.colors import Normalize

from unembed.results.interpretability import Routing
from unembed.views.figures.canvas import Panel
from unembed.views.figures.charts import Ticks, heat_map, token_ticks
from unembed.views.figures.colours import magnitude
from unembed.views.figures.predictions import shares


def expert_panels(routings: list[Routing], expert_count: int, tokens: list[str]) -> list[Panel]:
    by_layer: dict[int, list[Routing]] = {}
    for routing in routings:
        by_layer.setdefault(routing.layer, []).append(routing)
    rows, layers = list(by_layer.values()), Ticks("layer", list(map(str, by_layer)))
    means = np.zeros((len(rows), expert_count))
    for weights, row in zip(means, rows, strict=True):
        for routing in row:
            weights[routing.ids] += np.divide(routing.weights, len(row))
    title = "The experts of the last token" if len(rows[0]) == 1 else "Each expert's mean weight over the tokens"
    experts = Ticks("expert", list(map(str, range(expert_count))))
    panels = [
        heat_map(title, means, lambda _: magnitude(Normalize(0, means.max() or 1)), "router weight", experts, layers)
    ]
    if len(rows[0]) > 1:
        largest = [[max(each.weights, default=0) for each in row] for row in rows]
        ids = [[str(each.ids[0]) if each.ids else "" for each in row] for row in rows]
        x = token_ticks("token", tokens)
        panels.insert(0, heat_map("Each token's top expert", largest, shares, "router weight", x, layers, ids))
    return panels

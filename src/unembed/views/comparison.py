"""The view of a comparison: where two models disagree most."""

import heapq
import math

from unembed.results.comparison import ComparedToken, Comparison
from unembed.views.colours import above_average
from unembed.views.escape import one_line, visible
from unembed.views.formats import counted
from unembed.views.lines import Cell, Column, Line, clip_start, facts, heading, percent, stacked, table
from unembed.views.scores import bos_facts
from unembed.views.tokens import candidate_cell, tinted_text, token_label

_DIFFERENT_ROWS = 6


def model_name(model: str, quantize: str) -> str:
    return one_line(model) if quantize == "none" else f"{one_line(model)} in {quantize}"


def _text(result: Comparison, width: int) -> list[Line]:
    scale = above_average(result.mean_kl)
    labels = [*(f"≥{floor:.2g}" for floor in scale.floors), "less"]
    pieces = ((token.bytes, scale(token.kl)) for token in result.tokens)
    return [*tinted_text(result.context, pieces, width), scale.legend("KL in nats", labels)]


def _preceding_text(tokens: list[ComparedToken], index: int, width: int) -> str:
    text = b"".join(token.bytes for token in tokens[max(0, index - 8) : index]).decode(errors="replace")
    return clip_start(visible(text).replace("␣", " "), width)


def _most_different(result: Comparison, width: int) -> list[Line]:
    """List the positions with the highest KL divergence, with a line for each model."""
    tokens = result.tokens
    indices = heapq.nlargest(_DIFFERENT_ROWS, range(len(tokens)), key=lambda index: tokens[index].kl)
    chosen = [tokens[index] for index in indices]

    def first_lines(cells: list[Cell]) -> list[Cell]:
        return [each for cell in cells for each in (cell, "")]

    sides = [(token, side) for token in chosen for side in (0, 1)]
    columns = [
        Column("#", first_lines([(f"{index + 1:,}", "dim") for index in indices]), drop=4),
        Column("KL", first_lines([f"{token.kl:#.3g}" for token in chosen])),
        Column("after", first_lines([(_preceding_text(tokens, index, 14), "dim") for index in indices]), drop=2),
        Column("token", first_lines([(token_label(token.token, 40), "bold") for token in chosen]), "<"),
        Column("", [("AB"[side], "bold") for _, side in sides]),
        Column("prob", [percent(math.exp(token.logprobs[side])) for token, side in sides], drop=1),
    ]
    tops = [token.top_logprobs[side] for token, side in sides]
    for place in range(min(len(tops[0]), width // 9)):
        cells = [candidate_cell(top[place], 12) if place < len(top) else "" for top in tops]
        columns.append(Column("" if place else "predicted", cells, "<", drop=2 * place + 1 if place else 0))
    return [heading("Where they differ most", width), *table(columns, width)]


def comparison_lines(result: Comparison, width: int, with_text: bool = True) -> list[Line]:
    totals = []
    for side, letter in enumerate("AB"):
        figures = f"log-probability {result.logprobs[side]:,.3f}", f"perplexity {result.perplexities[side]:,.2f}"
        model = model_name(result.models[side], result.quantize[side])
        totals += facts(width, f"{letter}: {model}", *figures, style="")
    figures = f"mean KL(A‖B) {result.mean_kl:.3g} nats", f"the same top token at {result.agreement:.1%}"
    totals += facts(width, counted(len(result.tokens), "token"), *figures, style="bold")
    totals += facts(width, *bos_facts(result.start_token)) if result.start_token else []
    text = [_text(result, width)] if with_text else []
    return stacked([*text, _most_different(result, width), totals])

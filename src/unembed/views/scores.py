"""Pictures of scored text and ranked choices."""

import heapq

from unembed.analysis.scoring import Ranking, Score
from unembed.text.stream import TextStream
from unembed.views.escape import one_line, visible
from unembed.views.inspection import name
from unembed.views.lines import Column, Flow, Line, bar, bits, clip, facts, heading, legend, percent, table, tint

_EVERY_TOKEN_UP_TO, _MOST_SURPRISING = 24, 8


def tinted_text(result: Score, context: str, width: int) -> list[Line]:
    flow, stream = Flow(width), TextStream()
    flow.add(context.removesuffix(" "), "dim")
    for token in result.tokens:
        flow.add(stream.push(token.bytes), tint(token.prob))
    return [*flow.done, flow.row, legend(), []]


def score_lines(result: Score, width: int) -> list[Line]:
    shown, title = list(enumerate(result.tokens, 1)), "Tokens"
    if len(shown) > _EVERY_TOKEN_UP_TO:
        shown, title = heapq.nsmallest(_MOST_SURPRISING, shown, lambda pair: pair[1].logprob), "Most surprising tokens"
    tokens = [token for _, token in shown]
    worst, size = min(token.logprob for token in tokens) or -1.0, min(24, width // 5)
    columns = [
        Column("#", [(f"{number:,}", "dim") for number, _ in shown], spare=3),
        Column("token", [(name(token.token, width), "bold") for token in tokens], "<"),
        Column("rank", [f"{token.rank:,}" for token in tokens], spare=1),
        Column("prob", [percent(token.prob) for token in tokens]),
        Column("surprisal", [bits(token.logprob) for token in tokens]),
        Column("", [(bar(token.logprob / worst, size), tint(token.prob)) for token in tokens], "<", spare=2),
    ]
    summary = (
        f"{len(result.tokens):,} token{'s' * (len(result.tokens) != 1)}",
        f"log-probability {result.logprob:,.3f}",
        f"perplexity {result.perplexity:,.2f}",
        f"{result.bits_per_byte:.3f} bits per byte",
    )
    return [heading(title, width), *table(columns, width), [], *facts(width, *summary, style="bold")]


def ranking_lines(result: Ranking, width: int) -> list[Line]:
    choices = sorted(result.choices, key=lambda choice: -choice.logprob)
    columns = [
        Column("choice", [(clip(visible(choice.text), width // 2), "bold") for choice in choices], "<"),
        Column("share", [percent(choice.prob) for choice in choices]),
        Column("", [(bar(choice.prob, min(24, width // 5)), tint(choice.prob)) for choice in choices], "<", spare=1),
        Column("logprob", [f"{choice.logprob:.3f}" for choice in choices], spare=2),
        Column("tokens", [(str(len(choice.tokens)), "dim") for choice in choices], spare=3),
    ]
    return table(columns, width)


def ranking_fields(result: Ranking) -> list[str]:
    """For `cut`: the choice, its share and its log-probability between tabs, best first."""
    choices = sorted(result.choices, key=lambda choice: -choice.logprob)
    return [f"{one_line(choice.text)}\t{choice.prob:.6f}\t{choice.logprob:.6f}" for choice in choices]

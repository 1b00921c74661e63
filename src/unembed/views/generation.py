"""The view of a finished generation, with the alternatives to its tokens."""

import heapq
import math

from unembed.results.generation import Generation
from unembed.views.colours import tint, tint_legend
from unembed.views.formats import counted
from unembed.views.lines import FINISH_REASONS, Column, Line, facts, heading, percent, stacked, table
from unembed.views.tokens import sampler_facts, side_by_side, tinted_text, token_label

_MAX_TOKENS_LISTED = 24
_SURPRISING_ROWS = 8


def _alternatives(result: Generation, width: int) -> list[Line]:
    whose = "the changed model's" if result.interventions else "the model's own"
    title = f"Each token, and {whose} top candidates"
    shown = list(enumerate(result.tokens, 1))
    if len(shown) > _MAX_TOKENS_LISTED:
        title = f"The least likely tokens, and {whose} top candidates"
        shown = sorted(heapq.nsmallest(_SURPRISING_ROWS, shown, lambda pair: pair[1].logprob))
    tokens = [token for _, token in shown]
    columns = [
        Column("#", [(f"{number:,}", "dim") for number, _ in shown]),
        Column("drawn", [(token_label(token.token, width), "bold") for token in tokens], "<"),
        Column("model", [percent(token.prob) for token in tokens]),
        Column("sampled", [percent(math.exp(token.sample_logprob)) for token in tokens]),
        *side_by_side([token.top_logprobs for token in tokens], width),
    ]
    return [heading(title, width), *table(columns, width)]


def _pieces(result: Generation) -> list[tuple[bytes, str]]:
    """Return each token's bytes and style, without any stop string that the text leaves out. Reasoning is dim."""
    whole = b"".join(token.bytes for token in result.tokens if not token.part)
    text = result.text.encode()
    left = whole.find(text) + len(text) if text in whole else len(whole)
    pieces = []
    for token in result.tokens:
        style = tint(token.prob)
        if token.part:
            pieces.append((token.bytes, f"dim {style}".strip() if token.part == "reasoning" else style))
        else:
            pieces.append((token.bytes[:left], style))
            left = max(0, left - len(token.bytes))
    return pieces


def generation_lines(result: Generation, width: int) -> list[Line]:
    text = [*tinted_text(result.display_prompt, _pieces(result), width), tint_legend()]
    about = counted(len(result.tokens), "token"), FINISH_REASONS[result.finish_reason], f"seed {result.seed}"
    alternatives = [_alternatives(result, width)] if result.tokens else []
    footer = facts(width, *about, *result.interventions or ()) + sampler_facts(result.sampler_steps, width)
    return stacked([text, *alternatives, footer])

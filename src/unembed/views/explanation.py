"""The view of `explain`: the steps from the hidden state to a probability, and direct logit attribution by block."""

import math
from itertools import accumulate

from unembed.results.interpretability import Attribution, Explanation
from unembed.views.circuits import target_label
from unembed.views.colours import ACCENT
from unembed.views.escape import visible
from unembed.views.lines import (
    MAX_WIDTH,
    Column,
    Line,
    paragraph,
    percent,
    section,
    short_token,
    signed_columns,
    table,
)

_LEVELS = "▁▂▃▄▅▆▇█"
_OTHER_PARTS = {
    "bias": "The final norm's bias adds",
    "head_bias": "The head's bias adds",
    "cap": "The soft cap adds",
    "rounding": "Rounding to int8 adds",
    "shift": "Every token's logit is shifted by",
}


def _hidden(explanation: Explanation, width: int) -> list[Line]:
    hidden = explanation.hidden
    step = math.ceil(len(hidden) / width)
    peaks = [max(map(abs, hidden[i : i + step])) for i in range(0, len(hidden), step)]
    outline = "".join(_LEVELS[round(7 * peak / (max(peaks) or 1))] for peak in peaks)
    intro = f"The last position ends as {len(hidden)} numbers, of length |h| = {explanation.hidden_norm:.2f}."
    start = ", ".join(f"{value:.2f}" for value in hidden[: max(2, width // 10)])
    return [
        *section("1. The hidden state h", width, intro),
        *paragraph(width, f"[{start}, …]"),
        [(outline, ACCENT)],
        *paragraph(width, (f"Their sizes, as the largest of every {step}.", "dim")),
    ]


def _after_the_product(explanation: Explanation) -> tuple[list[Column], str]:
    """Describe any bias, scale or soft cap between the dot product and the logit, as columns and in words."""
    products = explanation.products
    values = [explanation.hidden_norm * each.embedding_norm * each.cosine for each in products]
    columns = [Column("= E · h", [f"{value:.2f}" for value in values])]
    how = ""
    if products[0].bias is not None:
        columns.append(Column("+ bias", [f"{each.bias:+.2f}" for each in products]))
        how += " This model adds a bias for each token."
    if explanation.logit_scale:
        how += f" This model multiplies the result by {explanation.logit_scale:g}."
    if cap := explanation.logit_cap:
        how += f" A soft cap then keeps it within ±{cap:g}: the logit is {cap:g} × tanh(x / {cap:g})."
    return columns if how else [], how


def _projection(explanation: Explanation, width: int) -> list[Line]:
    rows, columns = explanation.projection_shape
    products = explanation.products
    kind = "not tied: the input embedding is another matrix"
    if explanation.tied:
        kind = "tied: it is the input embedding itself"
    names = [(short_token(product.token, width // 4), "bold") for product in products]
    logits = [f"{product.logit:.2f}" for product in products]
    factors = [
        Column("token", names, "<"),
        Column("|h|", [(f"{explanation.hidden_norm:.2f}", "dim")] * len(products), drop=1),
        Column("× |e|", [f"{product.embedding_norm:.3f}" for product in products]),
        Column("× cosine", [f"{product.cosine:.4f}" for product in products]),
    ]
    steps, how = _after_the_product(explanation)
    factors += [*steps, Column("logit" if steps else "= logit", logits)]
    softmax = [
        Column("token", names, "<"),
        Column("logit", logits, drop=1),
        Column("− max", [f"{product.logit - explanation.max_logit:.2f}" for product in products]),
        Column("exp", [f"{product.exp:#.3g}" for product in products]),
        Column("÷ sum", [percent(product.prob) for product in products]),
    ]
    return [
        *section("2. Logits: E · h", width, f"E is {rows:,} × {columns}, a row e for each token. It is {kind}.{how}"),
        *table(factors, width),
        [],
        *section(
            "3. Softmax", width, f"Exponentiate, add up all {rows:,} (sum = {explanation.exp_sum:.3f}) and divide."
        ),
        *table(softmax, width),
    ]


def _own_token(explanation: Explanation, width: int) -> list[Line]:
    own = explanation.input_token
    why = ""
    if not explanation.tied:
        why = "With a separate projection, nothing draws a token to itself."
    elif own.rank > explanation.input_rank_before_blocks:
        why = "The blocks rewrite the vector, so that it stands for the next token and not this one."
    ranks = (
        f" ranks #{explanation.input_rank_before_blocks:,} as its own successor. After the blocks it ranks "
        f"#{own.rank:,}, with cosine {own.cosine:.4f} and {percent(own.prob)}. {why}"
    )
    intro = "Projected before any block, the last input "
    return section("4. Why not the input token?", width, intro, (visible(own.token), "bold"), ranks)


def _attribution_by_block(attribution: Attribution, width: int) -> list[Line]:
    share = {(part.name, part.block): part.logit for part in attribution.parts}
    blocks = [block for name, block in share if name == "mlp"]
    start = share["embedding", None]
    largest = max(abs(share[name, i]) for name in ("attention", "mlp") for i in blocks)
    added = (sum(part.logit for part in attribution.parts if part.block == block) for block in blocks)
    columns = [Column("block", [(str(block), "dim") for block in blocks])]
    for name in ("attention", "mlp"):
        columns += signed_columns(name, [share[name, i] for i in blocks], largest, width // 10)
    for wanted, title in (("block_embedding", "embed"), ("intervention", "edit")):
        if cells := {block: f"{logit:+.2f}" for (name, block), logit in share.items() if name == wanted}:
            columns.append(Column(title, [cells.get(block, "") for block in blocks]))
    columns.append(Column("so far", [f"{total:.2f}" for total in accumulate(added, initial=start)][1:]))
    intro = "Each share is what a part adds to the first token's lead over the second."
    if attribution.versus is None:
        intro = "Only a lead over other tokens counts, so each share is what a part adds to this logit beyond the "
        intro += "average one."
    intro += f" The embedding gives {start:+.2f}, and each block's attention and MLP add to that."
    extras = " ".join(
        f"{words} {share[name, None]:+.2f}." for name, words in _OTHER_PARTS.items() if (name, None) in share
    )
    whole = "logit" if attribution.versus is None else "difference"
    return [
        *section(f"5. Direct logit attribution: {target_label(attribution)}", width, intro),
        *table(columns, width),
        *paragraph(width, f"{extras} That makes the {whole}, ".lstrip(), (f"{attribution.logit:.2f}", "bold"), "."),
    ]


def explanation_sections(explanation: Explanation, width: int) -> list[list[Line]]:
    width = min(width, MAX_WIDTH)
    sections = [_hidden(explanation, width), _projection(explanation, width), _own_token(explanation, width)]
    return sections + [_attribution_by_block(each, width) for each in explanation.attributions]

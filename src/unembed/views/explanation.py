"""The path from the hidden state to a probability, as a picture."""

import math
from itertools import accumulate

from unembed.results.interpretability import Attribution, Explanation
from unembed.views.circuits import target_label
from unembed.views.colours import ACCENT
from unembed.views.escape import visible
from unembed.views.lines import MAX_WIDTH, Column, Line, clip, heading, paragraph, percent, signed_bar, stacked, table

_LEVELS = "▁▂▃▄▅▆▇█"
_EXTRAS = {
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
    start = ", ".join(f"{value:.2f}" for value in hidden[: max(2, width // 10)])
    return [
        heading("1. The hidden state h", width),
        *paragraph(
            width, f"The last position ends as {len(hidden)} numbers, of length |h| = {explanation.hidden_norm:.2f}."
        ),
        *paragraph(width, f"[{start}, …]"),
        [(outline, ACCENT)],
        *paragraph(width, (f"Their sizes, as the largest of every {step}.", "dim")),
    ]


def _after_the_product(explanation: Explanation) -> tuple[list[Column], str]:
    """Columns for what some models do between the product and the logit, and the same in words."""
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
    kind = (
        "tied: it is the input embedding itself"
        if explanation.tied
        else "not tied: the input embedding is another matrix"
    )
    names = [(clip(visible(product.token), width // 4), "bold") for product in products]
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
        heading("2. Logits: E · h", width),
        *paragraph(width, f"E is {rows:,} × {columns}, a row e for each token. It is {kind}.{how}"),
        *table(factors, width),
        [],
        heading("3. Softmax", width),
        *paragraph(width, f"Exponentiate, add up all {rows:,} (sum = {explanation.exp_sum:.3f}) and divide."),
        *table(softmax, width),
    ]


def _own_token(explanation: Explanation, width: int) -> list[Line]:
    own = explanation.input_token
    why = ""
    if not explanation.tied:
        why = "With a separate projection, nothing draws a token to itself."
    elif own.rank > explanation.input_rank_before_blocks:
        why = "The blocks rewrite the vector, so that it stands for the next token and not this one."
    return [
        heading("4. Why not the input token?", width),
        *paragraph(
            width,
            "Projected before any block, the last input ",
            (visible(own.token), "bold"),
            f" ranks #{explanation.input_rank_before_blocks:,} as its own successor. After the blocks it ranks "
            f"#{own.rank:,}, with cosine {own.cosine:.4f} and {percent(own.prob)}. {why}",
        ),
    ]


def _attribution(split: Attribution, width: int) -> list[Line]:
    share = {(part.name, part.block): part.logit for part in split.parts}
    blocks = [block for name, block in share if name == "mlp"]
    start = share["embedding", None]
    scale = max(abs(share[name, i]) for name in ("attention", "mlp") for i in blocks) or 1.0
    added = (sum(part.logit for part in split.parts if part.block == block) for block in blocks)
    columns = [Column("block", [(str(block), "dim") for block in blocks])]
    for name in ("attention", "mlp"):
        columns.append(Column(name, [f"{share[name, i]:+.2f}" for i in blocks]))
        columns.append(Column("", [signed_bar(share[name, i] / scale, width // 10) for i in blocks], "<", drop=1))
    for wanted, title in (("block_embedding", "embed"), ("intervention", "edit")):
        if cells := {block: f"{logit:+.2f}" for (name, block), logit in share.items() if name == wanted}:
            columns.append(Column(title, [cells.get(block, "") for block in blocks]))
    columns.append(Column("so far", [f"{total:.2f}" for total in accumulate(added, initial=start)][1:]))
    intro = "Each share is what a part adds to the first token's lead over the second."
    if split.versus is None:
        intro = "Only a lead over other tokens counts, so each share is what a part adds to this logit beyond the "
        intro += "average one."
    extras = " ".join(f"{words} {share[name, None]:+.2f}." for name, words in _EXTRAS.items() if (name, None) in share)
    whole = "logit" if split.versus is None else "difference"
    return [
        heading(f"5. Direct logit attribution: {target_label(split.token, split.versus)}", width),
        *paragraph(width, f"{intro} The embedding gives {start:+.2f}, and each block's attention and MLP add to that."),
        *table(columns, width),
        *paragraph(width, f"{extras} That makes the {whole}, ".lstrip(), (f"{split.logit:.2f}", "bold"), "."),
    ]


def explanation_lines(explanation: Explanation, width: int) -> list[Line]:
    width = min(width, MAX_WIDTH)
    sections = [_hidden(explanation, width), _projection(explanation, width), _own_token(explanation, width)]
    sections += [_attribution(split, width) for split in explanation.attributions]
    return stacked(sections)

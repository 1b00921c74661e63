"""The path from the hidden state to a probability, as a picture."""

import math

from unembed.analysis.explanation import Attribution, Explanation
from unembed.views.escape import visible
from unembed.views.lines import ACCENT, MAX_WIDTH, Cell, Column, Line, clip, heading, paragraph, percent, stacked, table

_LEVELS = "▁▂▃▄▅▆▇█"


def _hidden(found: Explanation, width: int) -> list[Line]:
    hidden = found.hidden
    step = math.ceil(len(hidden) / width)
    peaks = [max(map(abs, hidden[i : i + step])) for i in range(0, len(hidden), step)]
    outline = "".join(_LEVELS[round(7 * peak / (max(peaks) or 1))] for peak in peaks)
    start = ", ".join(f"{value:.2f}" for value in hidden[: max(2, width // 10)])
    return [
        heading("1. The hidden state h", width),
        *paragraph(width, f"The last position ends as {len(hidden)} numbers, of length |h| = {found.hidden_norm:.2f}."),
        *paragraph(width, f"[{start}, …]"),
        [(outline, ACCENT)],
        *paragraph(width, (f"Their sizes, as the largest of every {step}.", "dim")),
    ]


def _projection(found: Explanation, width: int) -> list[Line]:
    rows, columns = found.projection_shape
    products = found.products
    kind = "tied: it is the input embedding itself" if found.tied else "not tied: the input embedding is another matrix"
    names = [(clip(visible(product.token), width // 4), "bold") for product in products]
    logits = [f"{product.logit:.2f}" for product in products]
    factors = [
        Column("token", names, "<"),
        Column("|h|", [(f"{found.hidden_norm:.2f}", "dim")] * len(products), spare=1),
        Column("× |e|", [f"{product.embedding_norm:.3f}" for product in products]),
        Column("× cosine", [f"{product.cosine:.4f}" for product in products]),
        Column("= logit", logits),
    ]
    softmax = [
        Column("token", names, "<"),
        Column("logit", logits, spare=1),
        Column("− max", [f"{product.logit - found.max_logit:.2f}" for product in products]),
        Column("exp", [f"{product.exp:#.3g}" for product in products]),
        Column("÷ sum", [percent(product.prob) for product in products]),
    ]
    return [
        heading("2. Logits: E · h", width),
        *paragraph(width, f"E is {rows:,} × {columns}, a row e for each token. It is {kind}."),
        *table(factors, width),
        [],
        heading("3. Softmax", width),
        *paragraph(width, f"Exponentiate, add up all {rows:,} (sum = {found.exp_sum:.3f}) and divide."),
        *table(softmax, width),
    ]


def _own_token(found: Explanation, width: int) -> list[Line]:
    own = found.input_token
    why = (
        "The blocks rewrite the vector, so that it stands for the next token and not this one."
        if found.tied and own.rank > found.input_rank_before_blocks
        else "With a separate projection, nothing draws a token to itself."
        if not found.tied
        else ""
    )
    return [
        heading("4. Why not the input token?", width),
        *paragraph(
            width,
            "Projected before any block, the last input ",
            (visible(own.token), "bold"),
            f" ranks #{found.input_rank_before_blocks:,} as its own successor. After the blocks it ranks "
            f"#{own.rank:,}, with cosine {own.cosine:.4f} and {percent(own.prob)}. {why}",
        ),
    ]


def _signed(value: float, scale: float, size: int) -> Cell:
    """A bar to the left or right of an axis."""
    meter = "█" * round(abs(value) / scale * size)
    return [(meter.rjust(size) if value < 0 else " " * size, "color(166)"), ("│", "dim"), (meter * (value > 0), ACCENT)]


def _attribution(split: Attribution, width: int) -> list[Line]:
    share = {(part.name, part.layer): part.logit for part in split.parts}
    layers = [layer for name, layer in share if name == "mlp"]
    start, bias = share["embedding", 0], share.get(("bias", None))
    scale, size = max(abs(share[name, i]) for name in ("attention", "mlp") for i in layers) or 1.0, width // 10
    totals = [
        start + sum(share["attention", i] + share["mlp", i] for i in layers[:end]) for end in range(1, len(layers) + 1)
    ]
    columns = [Column("block", [(str(layer), "dim") for layer in layers])]
    for name in ("attention", "mlp"):
        columns.append(Column(name, [f"{share[name, i]:+.2f}" for i in layers]))
        columns.append(Column("", [_signed(share[name, i], scale, size) for i in layers], "<", spare=1))
    columns.append(Column("so far", [f"{total:.2f}" for total in totals]))
    end = "That makes" if bias is None else f"The final norm's bias adds {bias:+.2f}, which makes"
    return [
        heading(f"5. Where the logit of {clip(visible(split.token), 20)} comes from", width),
        *paragraph(width, f"The embedding gives {start:+.2f}. Each block's attention and MLP then add to it."),
        *table(columns, width),
        *paragraph(width, f"{end} the logit, ", (f"{split.logit:.2f}", "bold"), "."),
    ]


def explanation_lines(found: Explanation, width: int) -> list[Line]:
    width = min(width, MAX_WIDTH)
    sections = [_hidden(found, width), _projection(found, width), _own_token(found, width)]
    sections += [_attribution(split, width) for split in found.attributions]
    return stacked(sections)

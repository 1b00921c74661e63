"""Views of a text's tokens, and of a token's nearest neighbours."""

from collections.abc import Sequence

from rich.cells import cell_len

from unembed.results.vocabulary import Similarity, Tokenization
from unembed.views.escape import visible
from unembed.views.formats import counted
from unembed.views.lines import MAX_WIDTH, Column, Line, clip, facts, heading, paragraph, percent, short_token, table
from unembed.views.tokens import relative_bars, token_label


def token_chips(tokens: Sequence[str], ids: Sequence[int], width: int) -> list[Line]:
    """Show each token with its id, wrapped to the width."""
    chips: list[Line] = [[]]
    used = 0
    for token, number in zip(tokens, ids, strict=True):
        text = short_token(token, width - 8)
        size = cell_len(f"{text}{number}") + 3
        if used + size - 2 > width:
            chips.append([])
            used = 0
        chips[-1] += [("  " if used else "", ""), (text, "bold"), (f" {number}", "dim")]
        used += size
    return chips


def tokenization_lines(result: Tokenization, width: int) -> list[Line]:
    sizes = counted(len(result.text), "character"), counted(len(result.text.encode()), "byte")
    footer = facts(width, counted(len(result.ids), "token"), *sizes)
    return [*token_chips(result.tokens, result.ids, width), [], *footer]


def similarity_lines(result: Similarity, width: int) -> list[Line]:
    own = visible(result.itself.token)
    rows = [result.itself, *result.neighbors]
    labels = [(token_label(each.token, width), "bold" if i else "bold underline") for i, each in enumerate(rows)]
    columns = [
        Column("token", labels, "<"),
        Column("id", [(str(each.id), "dim") for each in rows], drop=4),
        Column("cosine", [f"{each.cosine:.3f}" for each in rows]),
        relative_bars([max(0, each.cosine) for each in rows], min(24, width // 5), drop=3),
        Column("rise", [f"{each.rise:+.2f}" for each in rows]),
    ]
    story = (
        f"A token's logit is the dot product of its row with the hidden state. So if that state moves along the row of "
        f"{own} until its logit has risen by 1, each of these rises too, by its rise. "
    )
    if result.tied:
        story += "The same rows stand for the tokens on the way in, so the model also reads these as alike."
    else:
        story += "This model reads tokens through another matrix, where they needn't be near."
    if result.context is not None:
        columns += [
            Column("logit", [f"{each.logit:.2f}" for each in rows], drop=1),
            Column("rank", [f"{each.rank:,}" for each in rows], drop=2),
            Column("prob", [percent(each.prob or 0) for each in rows]),
        ]
        story += f" The last columns are after “{clip(result.context, 200)}”."
    return [
        heading(f"Nearest to {clip(own, 30)} in the output embedding", width),
        *table(columns, width),
        *facts(width, f"the average token's cosine is {result.mean_cosine:.3f}"),
        [],
        *paragraph(min(width, MAX_WIDTH), story),
    ]

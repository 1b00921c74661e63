"""Pictures of what each head or block has to do with the followed logit: its direct share, or the effect of a sweep."""

from collections.abc import Sequence

from unembed.results.inspection import Inspection
from unembed.results.interpretability import Effect, TargetLogit
from unembed.views.colours import ColourScale, signed, signed_legend
from unembed.views.escape import visible
from unembed.views.heat_map import heat_map, short_number
from unembed.views.lines import MAX_WIDTH, Column, Line, Span, clip, facts, heading, paragraph, signed_bar, table

_EXTREMES_LISTED = 4


def target_label(token: str, versus: str | None) -> str:
    return " − ".join(clip(visible(each), 20) for each in (token, versus) if each is not None)


def _name(followed: TargetLogit | None) -> str:
    assert followed
    return target_label(followed.token, followed.versus)


def _by_block(values: dict[str, float]) -> dict[str, list[float]]:
    blocks: dict[str, list[float]] = {}
    for site, value in values.items():
        blocks.setdefault(site.partition(".")[0], []).append(value)
    return blocks


def _head_map(values: dict[str, float], width: int, more: dict[str, Sequence[float]]) -> list[Line]:
    """`values` are by head, and `more` are further columns, by their titles."""
    scale: ColourScale = signed(max(map(abs, values.values())))
    blocks = _by_block(values)
    most = max(map(len, blocks.values()))
    rows = []
    for i, (block, heads) in enumerate(blocks.items()):
        cells: list[Span] = [(short_number(value), scale(value)) for value in heads]
        cells += [("", "")] * (most - len(heads))
        rows.append((block, cells + [(short_number(column[i]), "") for column in more.values()]))
    titles = ["block", *(f".{head}" for head in range(most)), *more]
    return [*heat_map(titles, rows, 4, width), signed_legend(scale, "logit")]


def _extremes(values: dict[str, float], width: int) -> list[Line]:
    ordered = sorted(values, key=values.__getitem__)
    lines = []
    for title, sites, sign in (("highest", ordered[::-1], 1), ("lowest", ordered, -1)):
        if named := [f"{site} {values[site]:+.2f}" for site in sites[:_EXTREMES_LISTED] if sign * values[site] > 0]:
            lines += facts(width, f"{title}: {named[0]}", *named[1:], style="")
    return lines


def head_lines(result: Inspection, width: int) -> list[Line]:
    assert result.heads and result.attention_shares and result.followed
    shares = {f"{each.layer}.{each.head}": each.logit for each in result.heads}
    more: dict[str, Sequence[float]] = {}
    intro = "What each head adds directly to this logit" + (" difference" if result.followed.versus else "")
    if result.followed.versus is None:
        intro += ", beyond what it adds to the average token's"
    intro += ". A row's sum is its whole attention layer's"
    if any(abs(each.rest) >= 0.005 for each in result.attention_shares):
        more["rest"] = [each.rest for each in result.attention_shares]
        intro += ", and its rest is the bias and whatever else comes from no head"
    more["sum"] = [each.logit for each in result.attention_shares]
    return [
        heading(f"Direct logit attribution by head: {_name(result.followed)}", width),
        *paragraph(min(width, MAX_WIDTH), f"{intro}."),
        *_head_map(shares, width, more),
        *_extremes(shares, width),
    ]


def _block_table(changes: dict[str, float], width: int) -> list[Line]:
    blocks = _by_block(changes)
    largest = max(map(abs, changes.values())) or 1.0
    columns = [Column("block", [(block, "dim") for block in blocks])]
    for title, values in zip(("attn", "mlp"), zip(*blocks.values(), strict=True), strict=True):
        columns.append(Column(title, [f"{value:+.2f}" for value in values]))
        columns.append(
            Column("", [signed_bar(value / largest, min(width, MAX_WIDTH) // 8) for value in values], "<", 1)
        )
    return table(columns, width)


def _effects(changes: dict[str, float], width: int) -> list[Line]:
    is_by_block = next(iter(changes)).endswith(".attn")
    picture = _block_table(changes, width) if is_by_block else _head_map(changes, width, {})
    return picture + _extremes(changes, width)


def sweep_lines(result: Inspection, effects: list[Effect], width: int) -> list[Line]:
    assert result.followed
    prose = min(width, MAX_WIDTH)
    name = _name(result.followed)
    method, what = "Ablation sweep", "is zeroed."
    if patching := result.patch_from:
        method = "Activation patching"
        other = "".join(patching.prompt_tokens)
        what = (
            f"takes its values from “{clip(visible(other).replace('␣', ' '), 200)}”, where it is {patching.logit:.2f}."
        )
    lines = [
        heading(f"{method}: the logit of {name}", width),
        *paragraph(prose, f"How it changes when one site, at every position, {what}"),
        *_effects({each.site: each.change for each in effects}, width),
    ]
    if result.followed.versus is None:
        why = "A change that all logits share moves no probability, so this is the same for the log-probability."
        lines += [[], heading(f"{method}: the log-probability of {name}", width), *paragraph(prose, why)]
        lines += _effects({each.site: each.logprob_change for each in effects}, width)
    return lines

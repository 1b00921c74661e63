"""Views of what each head or block adds to the target logit, and the grid of sites that sweeps use too."""

from unembed.results.inspection import Inspection
from unembed.results.interpretability import Attribution, TargetLogit
from unembed.views.colours import signed, signed_legend
from unembed.views.heat_map import heat_map, short_number
from unembed.views.lines import MAX_WIDTH, Column, Line, facts, section, short_token, signed_columns, table

_EXTREMES_LISTED = 4


def target_label(target: TargetLogit | Attribution | None) -> str:
    assert target
    return " − ".join(short_token(each, 20) for each in (target.token, target.versus) if each is not None)


def extremes(values: dict[str, float], width: int) -> list[Line]:
    ordered = sorted(values, key=values.__getitem__)
    lines = []
    for title, sites, sign in (("highest", ordered[::-1], 1), ("lowest", ordered, -1)):
        if named := [f"{site} {values[site]:+.2f}" for site in sites[:_EXTREMES_LISTED] if sign * values[site] > 0]:
            lines += facts(width, f"{title}: {named[0]}", *named[1:], style="")
    return lines


def by_site(values: dict[str, float], width: int, **totals: list[float]) -> list[Line]:
    """Show a value for each site, with a row for each block. `totals` are further columns of a heat map.

    Numbered parts of a block, such as 9.6, make a heat map. Named parts, such as 9.mlp, make a table with bars.
    """
    blocks: dict[str, dict[str, float]] = {}
    for site, value in values.items():
        block, _, part = site.partition(".")
        blocks.setdefault(block, {})[part] = value
    parts = list(dict.fromkeys(part for row in blocks.values() for part in row))
    largest = max(map(abs, values.values()))
    if not parts[0].isdigit():
        columns = [Column("block", [(block, "dim") for block in blocks])]
        for part in parts:
            columns += signed_columns(part, [row[part] for row in blocks.values()], largest, min(width, MAX_WIDTH) // 8)
        return table(columns, width) + extremes(values, width)
    scale = signed(largest)
    rows = []
    for i, (block, row) in enumerate(blocks.items()):
        cells = [(short_number(row[part]), scale(row[part])) if part in row else ("", "") for part in parts]
        rows.append((block, cells + [(short_number(column[i]), "") for column in totals.values()]))
    titles = ["block", *(f".{part}" for part in parts), *totals]
    return [*heat_map(titles, rows, 4, width), signed_legend(scale, "logit"), *extremes(values, width)]


def head_lines(result: Inspection, width: int) -> list[Line]:
    assert result.heads and result.attention_shares and result.followed
    totals = {"sum": [each.logit for each in result.attention_shares]}
    intro = "What each head adds directly to this logit"
    intro += ", beyond what it adds to the average token's" if result.followed.versus is None else " difference"
    intro += ". A row's sum is its whole attention layer's"
    if any(abs(each.rest) >= 0.005 for each in result.attention_shares):
        totals = {"rest": [each.rest for each in result.attention_shares]} | totals
        intro += ", and its rest is the bias and whatever else comes from no head"
    lines = section(f"Direct logit attribution by head: {target_label(result.followed)}", width, f"{intro}.")
    return lines + by_site({f"{each.layer}.{each.head}": each.logit for each in result.heads}, width, **totals)

"""The view of an inspection: the next-token distribution, and a section for each analysis."""

from itertools import accumulate

from unembed.results.candidates import Contender
from unembed.results.inspection import Inspection, Named
from unembed.results.tool_calls import CallChance
from unembed.settings.call import described
from unembed.views.attention import attention_lines
from unembed.views.circuits import head_lines, target_label
from unembed.views.colours import tint, tint_legend
from unembed.views.escape import visible
from unembed.views.explanation import explanation_sections
from unembed.views.formats import counted
from unembed.views.lens import lens_lines
from unembed.views.lines import (
    Column,
    Line,
    bar_column,
    bits,
    clip,
    facts,
    heading,
    paragraph,
    percent,
    section,
    stacked,
    table,
)
from unembed.views.routing import routing_lines
from unembed.views.sweeps import sweep_lines
from unembed.views.tokens import before_columns, prediction_columns, relative_bars, sampler_columns, token_label
from unembed.views.vocabulary import token_chips
from unembed.views.why import why_lines


def _prompt(result: Inspection, width: int) -> list[Line]:
    title = heading(f"Prompt: {counted(len(result.prompt_ids), 'token')}", width)
    return [title, *token_chips(result.prompt_tokens, result.prompt_ids, width)]


def _next_token(result: Inspection, width: int) -> list[Line]:
    position = result.positions[-1]
    vocab = result.vocab_size
    top = position.top_logprobs
    others = {each.id: each for each in [*position.named, *(position.displaced or [])] if each.rank > len(top)}
    rows = top + list(others.values())
    styles = {each.id: "bold underline" for each in position.named}
    totals = list(accumulate(each.prob for each in top))
    bar_size = min(24, max(6, width // 5))
    columns = [
        Column("rank", [(f"{each.rank:,}", "dim") for each in rows]),
        Column("token", [(token_label(each.token, width), styles.get(each.id, "bold")) for each in rows], "<"),
        Column("id", [(str(each.id), "dim") for each in rows], drop=4),
        Column("logit", [f"{each.logit:.2f}" for each in rows], drop=2),
        *before_columns(rows),
        Column("after" if result.interventions else "prob", [percent(each.prob) for each in rows]),
        *([] if result.sampler else [relative_bars([each.prob for each in rows], bar_size, drop=1)]),
        Column("total", [*((percent(min(total, 1.0)), "dim") for total in totals), *[""] * len(others)], drop=3),
        *sampler_columns(rows),
        *([relative_bars([each.sample_prob or 0 for each in rows], bar_size, drop=1)] if result.sampler else []),
    ]
    left_over = max(0.0, 1 - totals[-1]) if vocab > len(top) else 0.0
    rest = f"the other {vocab - len(top):,} tokens hold {percent(left_over)}"
    summary = facts(width, f"model entropy {bits(position.entropy)}", rest)
    title = f"Next token, before and after {', '.join(result.interventions)}" if result.interventions else "Next token"
    return [heading(title, width), *table(columns, width), *summary]


def _sampler(result: Inspection, width: int) -> list[Line]:
    if not result.sampler:
        return []
    steps = f"sampled with {', '.join(described(result.sampler))}, and nothing else"
    kept = [f"{name} keeps {count:,}" for name, count in (result.positions[-1].kept or {}).items()]
    return paragraph(width, ("; ".join([steps, *kept]), "dim"))


def _draw(contenders: list[Contender], width: int) -> list[Line]:
    columns = [
        Column("token", [(token_label(each.token, width), "bold") for each in contenders], "<"),
        Column("log prob", [f"{each.sample_logprob:.2f}" for each in contenders]),
        Column("+ noise", [f"{each.noise:+.2f}" for each in contenders]),
        Column("= score", [f"{each.score:.2f}" for each in contenders]),
    ]
    intro = "The seed gives each token some random noise, and the highest score is drawn: "
    return [*section("The draw", width, intro, (visible(contenders[0].token), "bold"), "."), *table(columns, width)]


def _named(named: Named, width: int) -> list[Line]:
    title = visible(named.text), "bold"
    pieces = named.pieces
    prob = percent(named.prob)
    if named.prob_before is not None:
        prob += f", from {percent(named.prob_before)}"
    if len(pieces) == 1:
        return paragraph(width, title, f" has rank {pieces[0].rank:,} and probability {prob}.")
    columns = [
        Column("  piece", [f"  {token_label(piece.token, width)}" for piece in pieces], "<"),
        Column("rank", [f"{piece.rank:,}" for piece in pieces]),
        Column("prob", [percent(piece.prob) for piece in pieces]),
    ]
    how = f" is {len(pieces)} tokens, each predicted after those before it. Their product is {prob}."
    return [*paragraph(width, title, how), *table(columns, width)]


def _every_position(result: Inspection, width: int) -> list[Line]:
    positions = result.positions
    actual = [position.next for position in positions if position.next]
    size = max(8, width // 8)
    columns = [
        Column("", [(str(position.position), "dim") for position in positions], drop=1),
        Column("after", [clip(visible(token), size) for token in result.prompt_tokens], "<", drop=1),
        Column("next", [*((clip(visible(each.token), size), f"bold {tint(each.prob)}") for each in actual), ""], "<"),
        Column("rank", [*(f"{each.rank:,}" for each in actual), ""]),
    ]
    if result.interventions:
        columns.append(Column("before", [*(percent(each.prob_before or 0) for each in actual), ""], drop=1))
    columns.append(Column("prob", [*(percent(each.prob) for each in actual), ""], drop=1))
    columns += prediction_columns(positions, width)
    return [heading("Every position", width), *table(columns, width), tint_legend()]


def _difference(result: Inspection, width: int) -> list[Line]:
    before = "" if result.logit_difference_before is None else f", from {result.logit_difference_before:.3f}"
    intro = f"The logit difference {target_label(result.followed)} is "
    return paragraph(width, intro, (f"{result.logit_difference:.3f}", "bold"), f"{before}.")


def _tool_call(chance: CallChance, width: int) -> list[Line]:
    columns = [
        Column("tool", [(tool.name, "bold") for tool in chance.tools], "<"),
        Column("prob", [percent(tool.prob) for tool in chance.tools]),
        bar_column((tool.prob for tool in chance.tools), min(24, max(6, width // 5)), drop=1),
    ]
    intro = "The answer starts with a tool call with probability ", (percent(chance.prob), "bold"), "."
    return [*section("Tool call", width, *intro), *table(columns, width)]


def inspection_lines(result: Inspection, width: int) -> list[Line]:
    sections = [_prompt(result, width)]
    if len(result.positions) > 1:
        sections.append(_every_position(result, width))
    if result.positions[-1].layers:
        sections.append(lens_lines(result, width))
    if result.explanation:
        sections += explanation_sections(result.explanation, width)
    sections.append(_next_token(result, width) + _sampler(result, width))
    if contenders := result.positions[-1].draw:
        sections.append(_draw(contenders, width))
    sections += [_named(named, width) for named in result.named]
    if result.logit_difference is not None:
        sections.append(_difference(result, width))
    if result.tool_call:
        sections.append(_tool_call(result.tool_call, width))
    if result.heads:
        sections.append(head_lines(result, width))
    if result.attention:
        sections.append(attention_lines(result.attention, result.prompt_tokens, width))
    if result.experts:
        sections.append(routing_lines(result, width))
    if result.sweep:
        sections.append(sweep_lines(result, width))
    if result.why:
        # It tells of the prompt and the prediction itself, so alone it takes their place and fits on one screen.
        is_alone = not (result.explanation or result.heads or result.attention or result.sweep or result.sampler)
        sections = [] if is_alone and not (result.positions[-1].layers or result.experts) else sections
        sections.append(why_lines(result, width))
    return stacked(sections)

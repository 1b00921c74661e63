"""The view of a sweep: what ablating or patching each site does to the target."""

from unembed.results.inspection import Inspection
from unembed.results.interpretability import Effect
from unembed.views.circuits import by_site, extremes, target_label
from unembed.views.colours import signed, signed_legend
from unembed.views.escape import join_tokens, one_line, visible
from unembed.views.formats import counted
from unembed.views.heat_map import heat_map, short_number
from unembed.views.lines import (
    MAX_WIDTH,
    Column,
    Line,
    clip,
    facts,
    percent,
    section,
    short_token,
    signed_columns,
    stacked,
    table,
)

_NEURONS_LISTED = 20
_SHARES_LISTED = 4
_SUBJECTS = {
    "tokens": "one token's embedding",
    "positions": "one site, at one position,",
    "neurons": "one neuron, at every position,",
}


def _quoted(tokens: list[str]) -> str:
    return f"“{clip(visible(join_tokens(tokens)).replace('␣', ' '), 200)}”"


def what_is_done(result: Inspection) -> str:
    """Complete the sentence "How it changes when ..."."""
    assert result.followed
    is_difference = result.followed.versus is not None
    action = f"is set to its mean over {counted(result.mean_from, 'prompt')}" if result.mean_from else "is zeroed"
    if source := result.patch_from:
        there = f"it is {source.logit:.2f}" if is_difference else f"the token has {percent(source.prob)}"
        action = f"takes its values from {_quoted(source.prompt_tokens)}, where {there}"
    if noise := result.noise:
        noisy = _quoted([result.prompt_tokens[position] for position in noise.positions])
        left = f"it at {noise.logit:.2f}" if is_difference else f"the token with {percent(noise.prob)}"
        action = f"is restored after noise on {noisy}, which leaves {left} on average over {noise.samples} samples"
    if result.to:
        action += f", and the change reaches only {one_line(', '.join(result.to))}"
    return f"{_SUBJECTS.get(result.sweep_kind or '', 'one site, at every position,')} {action}"


def _largest_shares(effects: list[Effect], width: int) -> list[Line]:
    largest = sorted((each for each in effects if (each.recovered or 0) > 0), key=lambda each: -(each.recovered or 0))
    named = [f"{each.site} {each.recovered:.0%}" for each in largest[:_SHARES_LISTED]]
    return facts(width, f"most recovered: {named[0]}", *named[1:], style="") if named else []


def _grids(result: Inspection, effects: list[Effect], width: int) -> list[Line]:
    """Show heads or blocks, by the target logit and, for a lone token, again by its log-probability."""
    assert result.followed
    method, target = result.sweep_method, target_label(result.followed)
    intro = section(f"{method}: the logit of {target}", width, f"How it changes when {what_is_done(result)}.")
    sections = [intro + by_site({each.site: each.change for each in effects}, width)]
    if result.followed.versus is None:
        again = "The same runs, measured by log-probability, which ignores a change that all logits share."
        intro = section(f"{method}: the log-probability of {target}", width, again)
        sections.append(intro + by_site({each.site: each.logprob_change for each in effects}, width))
    return stacked(sections) + _largest_shares(effects, width)


def _percent_recovered(effect: Effect) -> float:
    return 100 * (effect.recovered or 0)


def _whole_number(value: float) -> str:
    return f"{value:.0f}" if abs(value) > 0.5 else "·"


def _by_position(result: Inspection, effects: list[Effect], width: int) -> list[Line]:
    """Show a row for each token and a column for each block, as the ROME paper does."""
    assert result.followed
    method, target = result.sweep_method, target_label(result.followed)
    title = f"{method}: the {'logit' if result.followed.versus else 'log-probability'} of {target}"
    has_shares = effects[0].recovered is not None
    value = _percent_recovered if has_shares else result.followed.effect
    shown = _whole_number if has_shares else short_number
    intro = "The percentage of the difference that is recovered" if has_shares else "How it changes"
    part = effects[0].site.partition("@")[0].partition(".")[2]
    site = {"attn": "a block's attention", "mlp": "a block's MLP", "": "the residual stream after a block"}[part]
    lines = section(title, width, f"{intro} when {what_is_done(result)}. Each site is {site}.")

    scale = signed(max(abs(value(each)) for each in effects))
    digits = len(str(len(result.prompt_tokens) - 1))
    labels = [f"{short_token(token, 12)} {position:{digits}}" for position, token in enumerate(result.prompt_tokens)]
    rows = [
        (label, [(shown(value(each)), scale(value(each))) for each in effects[position :: len(labels)]])
        for position, label in enumerate(labels)
    ]
    size = max(2, *(len(text) for _, cells in rows for text, _ in cells))
    lines += heat_map(["block", *map(str, range(len(rows[0][1])))], rows, size, width)
    lines.append(signed_legend(scale, "percent" if has_shares else "change"))
    return lines if has_shares else lines + extremes({each.site: value(each) for each in effects}, width)


def _listed(result: Inspection, effects: list[Effect], width: int) -> list[Line]:
    """Show tokens or neurons in a table, with a bar for each."""
    assert result.followed
    target = result.followed
    intro = f"How it changes when {what_is_done(result)}."
    if result.sweep_kind == "neurons":
        intro += " These are the largest changes among the neurons that a gradient picked out."
        effects = sorted(effects, key=lambda each: -abs(target.effect(each)))[:_NEURONS_LISTED]
        columns = [Column("neuron", [(each.site, "bold") for each in effects], "<")]
    else:
        tokens = [(short_token(token, 20), "bold") for token in result.prompt_tokens]
        columns = [Column("", [(str(each.position), "dim") for each in effects]), Column("token", tokens, "<")]
    title = "logit"
    if target.versus is None:
        columns.append(Column("logit", [f"{each.change:+.2f}" for each in effects]))
        title = "log-probability"
    values = [target.effect(each) for each in effects]
    change, bars = signed_columns(title, values, max(map(abs, values)), min(width, MAX_WIDTH) // 6)
    columns.append(change)
    if effects[0].recovered is not None:
        columns.append(Column("recovered", [f"{each.recovered:.0%}" for each in effects]))
    heading = f"{result.sweep_method}: the {title} of {target_label(result.followed)}"
    return section(heading, width, intro) + table([*columns, bars], width)


def sweep_lines(result: Inspection, width: int) -> list[Line]:
    assert result.sweep
    view = {"positions": _by_position, "tokens": _listed, "neurons": _listed}.get(result.sweep_kind or "", _grids)
    return view(result, result.sweep, width)

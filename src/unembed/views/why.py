"""The view of `why`, which says on one screen what a prediction depends on."""

from itertools import pairwise

from unembed.results.candidates import Candidate
from unembed.results.inspection import Inspection
from unembed.results.interpretability import Cause, TargetLogit, Together, Why
from unembed.views.colours import signed
from unembed.views.escape import continues_character, join_tokens, one_line
from unembed.views.lines import (
    MAX_WIDTH,
    Cell,
    Column,
    Line,
    Span,
    heading,
    paragraph,
    percent,
    short_token,
    stacked,
    table,
)

_TOKENS_LISTED = 3
_PROMPT_LINES = 3
# Heads rest their attention on the first position, whichever token is there.
_FIRST_TOKEN = "Switching off the first token can upset any prediction, so its row proves little."


def _prediction(top: Candidate, target_id: int) -> Line:
    if top.id == target_id:
        return [("still ", "dim"), (short_token(top.token), "")]
    return [(short_token(top.token), "bold"), (f" {percent(top.prob)}", "dim")]


def _describe(cause: Cause, tokens: list[str]) -> Cell:
    if cause.position is not None:
        return [("the token ", "dim"), (short_token(tokens[cause.position]), "bold"), (f" at {cause.position}", "dim")]
    return [("the head " if cause.neuron is None else "the neuron ", "dim"), (cause.site, "bold")]


def _introduction(result: Inspection, why: Why, target: TargetLogit, width: int) -> list[Line]:
    name, top = short_token(target.token), result.positions[-1].top_logprobs[0]
    text: list[str | Span] = ["The model gives ", (name, "bold"), f" a probability of {percent(why.prob)}"]
    text += [", its highest."] if top.id == target.id else [", and prefers ", (short_token(top.token), "bold"), "."]
    if result.interventions:
        text.append(f" That is with {one_line(', '.join(result.interventions))}.")
    action = "set to their means" if result.mean_from else "switched off"
    text.append(f" To see why, parts of the prompt and of the model were {action}, one at a time.")
    title = f"Why {name}?" if target.versus is None else f"Why {name} and not {short_token(target.versus)}?"
    return [heading(title, width), *paragraph(width, *text)]


def _prompt(tokens: list[str], why: Why, target: TargetLogit, width: int) -> list[Line]:
    """Colour each token by what the target loses without it. Of a long prompt, only the end is shown."""
    scale = signed(max(abs(target.effect(each)) for each in why.tokens))
    starts = [i for i, token in enumerate(tokens) if not (i and continues_character(token))]
    spans = []
    for start, end in pairwise([*starts, len(tokens)]):  # Tokens that share a character take their strongest colour.
        effect = max(map(target.effect, why.tokens[start:end]), key=abs)
        spans.append((one_line(join_tokens(tokens[start:end])), scale(-effect)))
    lines = paragraph(width, *spans)
    if len(lines) > _PROMPT_LINES:
        lines = [[("…", "dim")], *lines[1 - _PROMPT_LINES :]]
    return [*lines, scale.legend("helps", ["most", "much", "a little", "not at all", "hinders", "much", "most"])]


def _table(causes: list[Cause], tokens: list[str], why: Why, target: TargetLogit, width: int) -> list[Line]:
    names = [_describe(each, tokens) for each in causes]
    runs: list[Cause | Together] = list(causes)
    changes = [f"{each.change:+.2f}" for each in causes]
    if why.together:
        names.append([("these heads and neurons", "dim")])
        runs.append(why.together)
        changes.append("")
    columns = [
        Column("without", names, "<"),
        Column(f"{short_token(target.token)} has", [percent(each.prob) for each in runs]),
        *([Column("its lead changes", changes, drop=2)] if target.versus is not None else []),
        Column("the likeliest token is", [_prediction(each.top, target.id) for each in runs], "<", drop=1),
    ]
    return table(columns, width)


def why_lines(result: Inspection, width: int) -> list[Line]:
    assert result.why and result.followed
    why, target, tokens = result.why, result.followed, result.prompt_tokens
    width = min(width, MAX_WIDTH)
    sections = [_introduction(result, why, target, width), _prompt(tokens, why, target, width)]
    needed = sorted((each for each in why.tokens if target.effect(each) < 0), key=target.effect)[:_TOKENS_LISTED]
    if causes := [*needed, *why.heads, *why.neurons]:
        notes = [_FIRST_TOKEN] if any(each.position == 0 for each in needed) else []
        notes += [f"{each.site} is head {each.head} of layer {each.layer}." for each in why.heads[:1]]
        notes.append(f"To see more of one row, replace --why by --ablate {causes[-1].site}.")
        sections += [_table(causes, tokens, why, target, width), paragraph(width, (" ".join(notes), "dim"))]
    return stacked(sections)

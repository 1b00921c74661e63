"""The view of `why`, which says on one screen what a prediction depends on."""

from unembed.results.candidates import Candidate
from unembed.results.inspection import Inspection
from unembed.results.interpretability import Cause
from unembed.views.circuits import target_label
from unembed.views.colours import Legend, signed
from unembed.views.escape import one_line, visible
from unembed.views.lines import MAX_WIDTH, Cell, Column, Line, Span, clip, heading, paragraph, percent, stacked, table

_TOKENS_LISTED = 3


def _label(token: str) -> str:
    return clip(visible(token), 16)


def _prediction(top: Candidate, target_id: int) -> Line:
    if top.id == target_id:
        return [("still ", "dim"), (_label(top.token), "")]
    return [(_label(top.token), "bold"), (f" {percent(top.prob)}", "dim")]


def _describe(cause: Cause, tokens: list[str]) -> Cell:
    if cause.position is not None:
        return [("the token ", "dim"), (_label(tokens[cause.position]), "bold"), (f" at {cause.position}", "dim")]
    return [("the head " if cause.neuron is None else "the neuron ", "dim"), (cause.site, "bold")]


def why_lines(result: Inspection, width: int) -> list[Line]:
    assert result.why and result.followed
    why, target = result.why, result.followed
    width = min(width, MAX_WIDTH)
    name = _label(target.token)
    top = result.positions[-1].top_logprobs[0]
    verdict: list[str | Span] = ["The model gives ", (name, "bold"), f" a probability of {percent(why.prob)}"]
    verdict += [", its highest."] if top.id == target.id else [", and prefers ", (_label(top.token), "bold"), "."]
    if result.interventions:
        verdict.append(f" That is with {one_line(', '.join(result.interventions))}.")
    verdict.append(" Each token of the prompt, each attention head and the most promising neurons were then ")
    verdict.append("set to their means" if result.mean_from else "switched off")
    verdict.append(", one at a time.")
    title = f"Why {name}?" if target.versus is None else f"Why {name} and not {_label(target.versus)}?"

    scale = signed(max(abs(target.effect(each)) for each in why.tokens))
    tokens = result.prompt_tokens
    prompt = [(one_line(token), scale(-target.effect(each))) for token, each in zip(tokens, why.tokens, strict=True)]
    needed = sorted((each for each in why.tokens if target.effect(each) < 0), key=target.effect)[:_TOKENS_LISTED]
    causes = [*needed, *why.heads, *why.neurons]
    names = [_describe(each, tokens) for each in causes]
    outcomes = [(each.prob, each.top) for each in causes]
    changes = [f"{each.change:+.2f}" for each in causes]
    if why.together:
        names.append([("these heads and neurons", "dim")])
        outcomes.append((why.together.prob, why.together.top))
        changes.append("")
    columns = [
        Column("without", names, "<"),
        Column(f"{name} has", [percent(prob) for prob, _ in outcomes]),
        *([Column(target_label(target), changes, drop=1)] if target.versus is not None else []),
        Column("the likeliest token is", [_prediction(each, target.id) for _, each in outcomes], "<"),
    ]
    key = [("needed", scale.styles[0]), (" ", ""), ("helps", scale.styles[2]), (" ", ""), ("hinders", scale.styles[-1])]
    hint = "9.6 is head 6 of layer 9, and 9.n6 is a neuron there. To try one yourself, add --ablate "
    return stacked(
        [
            [heading(title, width), *paragraph(width, *verdict)],
            [*paragraph(width, *prompt), Legend(key)],
            table(columns, width),
            paragraph(width, (f"{hint}{causes[-1].site}.", "dim")) if causes else [],
        ]
    )

"""The `inspect-logits` command."""

import sys
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING, Any, Literal

import typer

from unembed.cli.command import command
from unembed.cli.options import ESCAPES_HELP, BatchOptions, ModelOptions, option, switch
from unembed.cli.output import result_output, show
from unembed.cli.prompt_input import read_prompt
from unembed.cli.setting_options import RunConfig, setting_options, unescaped
from unembed.errors import InputError
from unembed.settings.call import INSPECTING, INTERVENTIONS, SAMPLER_SETTINGS
from unembed.settings.runtime import RUNTIME
from unembed.systems import system
from unembed.views.formats import csv_rows
from unembed.views.progress import ProgressBar, write_message

if TYPE_CHECKING:
    from unembed.results.inspection import Inspection

_SHOW = "What to show"
_SWEEPS = "Sweeps"
_HELP = {
    "seed": "With sampling options, show which token this seed draws. It also seeds --noise, where the default is 0.",
    "top": "How many of the likeliest tokens to show; 0 shows all. Default: 10.",
    "choice": "Allow only tokens that start one of these texts.",
}
# A result's table is the first of these analyses that was asked for, or else its likeliest tokens.
_COLUMNS = {
    "sweep": ["site", "change", "logprob_change", "layer", "head"],
    "why": ["site", "change", "logprob_change", "layer", "head", "neuron", "position", "prob", "top_token", "top_prob"],
    "heads": ["layer", "head", "logit"],
    "attention": ["layer", "head", "query", "key", "weight"],
    "experts": ["layer", "position", "expert", "weight"],
    "explain": ["id", "token", "part", "layer", "logit", "block"],
}
_SWEEP_COLUMNS = {"tokens": ["position"], "positions": ["position"], "neurons": ["neuron"]}


@dataclass
class InspectOptions(BatchOptions, ModelOptions):
    token: Sequence[str] = option(
        _SHOW, "TEXT", f"Also show this token's probability and rank, however low. {ESCAPES_HELP}", default=()
    )
    token_id: Sequence[int] = option(_SHOW, "N", "The same as --token, for the token with this id.", default=())
    versus: str | None = option(_SHOW, "TEXT", "Explain the logit difference between --token and this token.")
    positions: Literal["last", "all"] = option(
        _SHOW, "WHICH", "Show predictions at the last position (last, the default) or at each (all).", default="last"
    )
    why: bool = switch(_SHOW, "Show which tokens, heads and neurons the prediction depends on.")
    layers: bool = switch(_SHOW, "Logit lens: show the prediction after each layer.")
    explain: bool = switch(_SHOW, "Show the arithmetic from hidden state to probability, and each layer's part in it.")
    heads: bool = switch(_SHOW, "Direct logit attribution: show what each attention head adds to the logit.")
    attention: Sequence[str] = option(
        _SHOW, "SITE", "Show the attention pattern of a head (9.6 is layer 9, head 6), a layer (9) or all.", default=()
    )
    experts: bool = switch(_SHOW, "Show which experts each layer chooses, in a mixture of experts.")
    site: Sequence[str] = option(
        "Output", "SITE", "Add the activations at this site, such as 9.6 or 9.mlp, to --save's arrays.", default=()
    )
    sweep: Literal["heads", "blocks", "tokens", "positions", "neurons"] | None = option(
        _SWEEPS,
        "WHAT",
        "Ablate each of the heads, blocks, tokens, positions or neurons in turn, and show how the logit changes.",
    )
    sweep_site: Literal["attn", "mlp"] | None = option(
        _SWEEPS, "PART", "Make --sweep positions change each layer's attn or mlp, and not the residual stream."
    )
    patch_from: str | None = option(
        _SWEEPS, "TEXT", "Activation patching: make --sweep use this prompt's activations instead of zeros."
    )
    noise: bool = switch(
        _SWEEPS, "Causal tracing: add noise to the embeddings, and make --sweep positions restore each site."
    )
    subject: str | None = option(_SWEEPS, "TEXT", "The part of the prompt that gets --noise. Default: all of it.")
    to: Sequence[str] = option(
        _SWEEPS, "SITE", "Path patching: let each swept head's change reach only this site, such as 9.6.q.", default=()
    )
    summary: bool = switch(
        "Batches", "Show means and standard errors over the rows, for --sweep, --heads and --layers."
    )


@command(
    """
    # See the likeliest next tokens, and where " mat" ranks
    inspect-logits "The cat sat on the" --token " mat"
    # See which words, heads and neurons a prediction depends on
    inspect-logits "The Eiffel Tower is in the city of" --why
    # See what sampling options do to the probabilities
    inspect-logits "The cat sat on the" --temperature 1.5 --top-p 0.3
    # Watch the prediction form, layer by layer
    inspect-logits "The capital of France is" --layers --token " Paris"
    # Find the attention heads that favour one token over another
    inspect-logits "Fire is" --token " hot" --versus " cold" --heads
    """,
    common="--model --token --versus --top --why --layers --explain --heads --attention --sweep --format --save",
    settings=setting_options([*INSPECTING, *RUNTIME], _HELP, {"top": _SHOW, "seed": _SHOW}, show_defaults=False),
)
def inspect_logits(options: InspectOptions) -> None:
    """Show the probabilities of the next token, and how the model arrived at them.

    Sampling options, such as --temperature, add a column that shows the effect of only those that you give.
    """
    config = RunConfig(options, INSPECTING)
    saves_arrays = options.save is not None and options.save.suffix.lower() == ".safetensors"
    if options.site and not saves_arrays:
        raise InputError("--site saves activations to a file of arrays, so add --save NAME.safetensors.")
    if options.summary:
        return _summarize_batch(config, options)
    if options.batch:
        return _inspect_batch(config, options)
    from unembed.views.inspection import inspection_lines

    with result_output(options):
        prompt = read_prompt(options, config.is_chat)
        model = config.open_model(is_brief=True)
        with ProgressBar() as bar:
            keywords = _analyses(options) | config.settings
            result = model.inspect(prompt, progress=bar.counting("variants"), logits=saves_arrays, **keywords)
        if isinstance(prompt, str) and prompt.endswith(" ") and not config.is_chat and system.is_terminal(sys.stderr):
            write_message("The prompt ends in a space, which models expect at the start of the next token instead.")
        show(result, options, "positions", lambda screen: screen.show(inspection_lines(result, screen.size[0])))


def _analyses(options: InspectOptions) -> dict[str, Any]:
    """Return the API's keywords for the analyses that were asked for."""
    same_names = "positions", "why", "layers", "explain", "heads", "attention", "experts"
    sweeping = "sweep", "sweep_site", "patch_from", "noise", "subject", "to"
    keywords = {name: getattr(options, name) for name in (*same_names, *sweeping)}
    keywords["tokens"] = [*map(unescaped, options.token), *options.token_id]
    keywords["versus"] = options.versus and unescaped(options.versus)
    keywords["sites"] = options.site
    return {name: value for name, value in keywords.items() if value or value == ""}


def _inspect_batch(config: RunConfig, options: InspectOptions) -> None:
    from unembed.cli.batch import BatchRun, ResultView
    from unembed.interpret.request import row_settings

    analyses = _analyses(options)
    if options.format == "text" and (asked := [name for name in (*_COLUMNS, "layers") if name in analyses]):
        raise InputError(f"--format text has one value per row, so it can't show --{asked[0]}. Use csv or jsonl.")
    run = BatchRun(config, options, analyses | {"command": "inspect-logits"})
    results = run.model.inspect_batch(run.rows(), **analyses, **run.keywords)
    settings = row_settings("sweep" in analyses, options.noise)
    run.write(results, ResultView(_text, partial(_columns, options.sweep), csv_rows, row_settings=settings))


def _summarize_batch(config: RunConfig, options: InspectOptions) -> None:
    from unembed.cli.batch import BatchRun
    from unembed.interpret.summary import summarize
    from unembed.views.summary import summary_lines

    if not options.batch:
        raise InputError("--summary averages the rows of a batch, so add --batch.")
    analyses = _analyses(options)
    unsummarized = {name: name in analyses for name in ("explain", "attention", "why", "experts")}
    unsummarized |= {"site": bool(options.site), "resume": options.resume, "positions all": options.positions == "all"}
    if asked := [name for name, is_asked in unsummarized.items() if is_asked]:
        raise InputError(f"--summary can't be combined with --{asked[0]}.")
    with result_output(options):
        run = BatchRun(config, replace(options, output=None), {})
        results = run.model.inspect_batch(run.rows(), **analyses, **run.keywords)
        with ProgressBar(after=0) as bar:
            summary = summarize(result for _, result, _ in run.reported(results, bar))
        items = next((name for name in ("sweep", "heads", "layers") if name in analyses), None)
        show(summary, options, items, lambda screen: screen.show(summary_lines(summary, screen.size[0])))
    if summary.failed:
        raise typer.Exit(1)


def _text(result: Inspection) -> str:
    if result.logit_difference is not None:
        return f"{result.logit_difference:.6f}"
    if result.tool_call:
        return f"{result.tool_call.prob:.6g}"
    return result.positions[-1].top_logprobs[0].token


def _columns(sweep: str | None, given: set[str]) -> list[str]:
    if sweep:
        recovered = [] if given.isdisjoint({"patch_from", "noise"}) else ["recovered"]
        return _COLUMNS["sweep"] + _SWEEP_COLUMNS.get(sweep, []) + recovered
    for asked, columns in _COLUMNS.items():
        if asked in given:
            return columns
    has_interventions = not given.isdisjoint(INTERVENTIONS)
    columns = ["position", "layer"] if "layers" in given else ["position"]
    columns += ["rank", "id", "token", "logit", "logprob", "prob"]
    if not given.isdisjoint(SAMPLER_SETTINGS):
        columns += ["sample_prob", "cut_by"]
    if has_interventions:
        columns += ["prob_before", "rank_before"]
    columns += ["cumulative", "kind"]
    if "versus" in given:
        columns += ["logit_difference", "logit_difference_before"] if has_interventions else ["logit_difference"]
    return [*columns, "call_prob"] if "tools" in given else columns

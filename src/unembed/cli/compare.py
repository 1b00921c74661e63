"""The `compare` command."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal

from unembed.cli.command import command
from unembed.cli.options import ModelOptions, PresetOptions, ScoringOptions, model_names, option
from unembed.cli.output import result_output, show
from unembed.cli.prompt_input import read_prompt
from unembed.cli.setting_options import RunConfig, setting_options
from unembed.errors import InputError
from unembed.settings.call import COMPARING
from unembed.settings.runtime import RUNTIME
from unembed.views.formats import csv_rows
from unembed.views.progress import ProgressBar

if TYPE_CHECKING:
    from unembed.results.comparison import Comparison

_SETTINGS = [*COMPARING, *(name for name in RUNTIME if name not in ("quantize", "adapter", "draft"))]
_HELP = {"top": "How many of each model's likeliest tokens to record at each position. Default: 3."}
_ONCE_OR_TWICE = "Give it once for model B, or twice for A and then B."
_TOKEN_COLUMNS = ["index", "id", "token", "logprob_a", "logprob_b", "kl", "agree", "top_a", "top_b"]
_TOTAL_COLUMNS = ["mean_kl", "agreement", "logprob_a", "logprob_b", "tokens"]


@dataclass
class CompareOptions(ScoringOptions, PresetOptions):
    model: Sequence[str] = option(
        "Model",
        "MODEL",
        "A model to compare: first A, then B. With --adapter or --quantize, one model can be both.",
        "--model",
        "-m",
        default=(),
        autocompletion=model_names,
    )
    quantize: Sequence[str] = option("Model", "NAME", f"Quantisation: none or int8. {_ONCE_OR_TWICE}", default=())
    adapter: Sequence[str] = option("Model", "PATH", f"A LoRA adapter. {_ONCE_OR_TWICE}", default=())
    by: Literal["token", "text"] | None = option(
        "Batches", "UNIT", "In CSV, write a line for each token (token, the default) or each text (text)."
    )


@command(
    """
    # Compare a base model with its fine-tune
    unembed compare -m smollm2 -m smollm2-instruct "Sure! Here is a list."
    # See what a LoRA adapter changes
    unembed compare -m smollm2 --adapter my-lora -f essay.txt
    # Measure what int8 quantisation costs
    unembed compare -m gpt2 --quantize int8 -f essay.txt
    """,
    common="--model --adapter --quantize --file --context --chat --top --format --output --save --batch",
    settings=setting_options(_SETTINGS, _HELP),
)
def compare(options: CompareOptions) -> None:
    """Show where two models' predictions differ over a text.

    The models must share a vocabulary. The difference at each token is measured as KL divergence.
    """
    if options.by == "text" and not options.batch:
        raise InputError("--by text gives the totals of each row, so add --batch.")
    first, second = _configs(options)
    if options.batch:
        return _compare_batch(first, second, options)
    from unembed.views.comparison import comparison_lines

    with result_output(options):
        text = read_prompt(options, first.is_chat)
        with ProgressBar() as bar:
            keywords = options.scoring_keywords | first.settings
            result = first.open_model(is_brief=True).compare(
                second.open_model(is_brief=True), text, progress=bar.counting("tokens"), **keywords
            )
        show(result, options, "tokens", lambda out: out.show(comparison_lines(result, out.size[0], out.has_colour)))


def _per_model(values: Sequence[str], flag: str) -> list[str | None]:
    """Return an option's values for models A and B. A single value is B's."""
    if len(values) > 2:
        raise InputError(f"{flag} takes a value for each of two models, but was given {len(values)} times.")
    return [None, None, *values][-2:]


def _configs(options: CompareOptions) -> list[RunConfig]:
    name_a, name_b = _per_model(options.model, "--model")
    if name_a is None and not (options.quantize or options.adapter):
        raise InputError("Name two models, as in -m smollm2 -m smollm2-instruct, or one with --adapter or --quantize.")
    if name_b is None and options.adapter:
        raise InputError("Name the adapter's base model too, with -m.")
    quantizations, adapters = _per_model(options.quantize, "--quantize"), _per_model(options.adapter, "--adapter")
    configs = []
    for name, quantize, adapter in zip((name_a or name_b, name_b), quantizations, adapters, strict=True):
        own = {"quantize": quantize or "none"} if options.quantize else {}
        if adapter:
            own["adapter"] = adapter
        configs.append(RunConfig(ModelOptions(options.settings | own, model=name, config=options.config), COMPARING))
    return configs


def _compare_batch(first: RunConfig, second: RunConfig, options: CompareOptions) -> None:
    from unembed.cli.batch import BatchRun, ResultView

    other = second.open_model()
    run = BatchRun(first, options, options.scoring_keywords | {"command": "compare", "by": options.by}, other)
    results = run.model.compare_batch(other, run.rows(), **options.scoring_keywords, **run.keywords)
    columns, rows = (_TOTAL_COLUMNS, _totals) if options.by == "text" else (_TOKEN_COLUMNS, csv_rows)
    run.write(results, ResultView(lambda result: f"{result.mean_kl:.6g}", lambda given: columns, rows))


def _totals(result: Comparison) -> list[dict[str, Any]]:
    return list(result.table("totals"))

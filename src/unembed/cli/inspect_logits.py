"""The `inspect-logits` command."""

from dataclasses import asdict
from typing import Annotated, Any

from unembed.cli.command import command, with_help
from unembed.cli.options import BatchOptions, Input, InspectFlags, ModelChoice, ResultOutput
from unembed.cli.output import one_result, refuse_saving_rows
from unembed.cli.setting_options import SettingOptions, unescaped
from unembed.errors import InputError
from unembed.settings.call import INSPECTING
from unembed.settings.runtime import RUNTIME

_SETTINGS = [name for name in INSPECTING if name != "seed"]
_OPTIONS = SettingOptions(
    [*_SETTINGS, *RUNTIME],
    {
        "top": "How many of the likeliest tokens to show; 0 shows all. Default: 10.",
        "choice": "Allow only tokens that start one of these texts.",
    },
    panels={"top": "What to show"},
    defaults=False,
)


def _question(flags: InspectFlags) -> dict[str, Any]:
    """The API's keywords for what was asked."""
    question = asdict(flags)
    question["tokens"] = [unescaped(text) for text in question.pop("token") or ()]
    question["versus"] = flags.versus and unescaped(flags.versus)
    question["sites"] = question.pop("site")
    return {name: value for name, value in question.items() if value or value == ""}


@command
@with_help(
    """
    # See the likeliest next tokens, and where " mat" ranks
    inspect-logits "The cat sat on the" --token " mat"
    # See what sampling options do to the probabilities
    inspect-logits "The cat sat on the" --temperature 1.5 --top-p 0.3
    # Watch the prediction form, layer by layer
    inspect-logits "The capital of France is" --layers --token " Paris"
    # Find the attention heads that favour one token over another
    inspect-logits "Fire is" --token " hot" --versus " cold" --heads
    """,
    common="--model --token --versus --top --layers --explain --heads --attention --sweep --format --save",
)
def inspect_logits(
    source: Input,
    flags: InspectFlags,
    output: ResultOutput,
    model_choice: ModelChoice,
    typed: Annotated[dict[str, Any], _OPTIONS],
    batching: BatchOptions,
) -> None:
    """Show the probabilities of the next token, and how the model arrived at them.

    Sampling options, such as --temperature, add a column that shows the effect of only those that you give.
    """
    from unembed.cli.setup import Setup

    setup = Setup(model_choice, typed, _SETTINGS)
    if flags.site and not output.saves_arrays:
        raise InputError("--site reads values for a file of arrays, so add --save NAME.safetensors.")
    if batching.batch:
        from unembed.cli.runs.many_inspections import inspect_rows

        refuse_saving_rows(output)
        inspect_rows(setup, source, batching, _question(flags), output)
    else:
        from unembed.cli.runs.one_inspection import inspect_one

        with one_result(output):
            inspect_one(setup, source, _question(flags), output)

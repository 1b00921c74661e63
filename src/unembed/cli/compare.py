"""The `compare` command."""

from typing import Annotated, Any, Literal

from unembed.cli.command import command, with_help
from unembed.cli.options import BatchOptions, Config, Input, ModelChoice, ResultOutput, Windows, model_names, option
from unembed.cli.output import one_result, refuse_saving_rows
from unembed.cli.setting_options import SettingOptions
from unembed.errors import InputError
from unembed.settings.call import COMPARING
from unembed.settings.runtime import RUNTIME

_OPTIONS = SettingOptions(
    [*COMPARING, *(name for name in RUNTIME if name not in ("quantize", "adapter"))],
    {"top": "How many of each model's likeliest tokens to record at each position. Default: 3."},
)


def _for_each_model(values: list[str] | None, flag: str) -> tuple[str | None, str | None]:
    """One value is for the second model."""
    if values and len(values) > 2:
        raise InputError(f"{flag} takes a value for each of two models, but was given {len(values)} times.")
    padded: list[str | None] = [None, None, *(values or [])]
    return padded[-2], padded[-1]


@command
@with_help(
    """
    # Compare a base model with its fine-tune
    unembed compare -m smollm2 -m smollm2-instruct "Sure! Here is a list."
    # See what a LoRA adapter changes
    unembed compare -m smollm2 --adapter my-lora -f essay.txt
    # Measure what int8 quantisation costs
    unembed compare -m gpt2 --quantize int8 -f essay.txt
    """,
    common="--model --adapter --quantize --file --context --chat --top --format --output --save --batch",
)
def compare(
    source: Input,
    *,
    model: Annotated[
        list[str] | None,
        option(
            "Model",
            "A model to compare. Give the option twice, for model A and then model B.",
            "--model",
            "-m",
            metavar="MODEL",
            autocompletion=model_names,
        ),
    ] = None,
    quantize: Annotated[
        list[str] | None,
        option("Model", "none or int8. Give it once for model B, or twice for A and then B.", metavar="NAME"),
    ] = None,
    adapter: Annotated[
        list[str] | None,
        option("Model", "A LoRA adapter. Give it once for model B, or twice for A and then B.", metavar="PATH"),
    ] = None,
    config: Config = None,
    typed: Annotated[dict[str, Any], _OPTIONS],
    windows: Windows,
    output: ResultOutput,
    batching: BatchOptions,
    by: Annotated[
        Literal["token", "text"] | None,
        option(
            "Batches", "In CSV, write a line for each token (token, the default) or each text (text).", metavar="UNIT"
        ),
    ] = None,
) -> None:
    """Show where two models' predictions differ over a text.

    The models must share a vocabulary. The difference at each token is measured as KL divergence.
    """
    from unembed.cli.setup import Setup

    name_a, name_b = _for_each_model(model, "--model")
    if name_a is None and not (quantize or adapter):
        raise InputError("Name two models, as in -m smollm2 -m smollm2-instruct, or one with --adapter or --quantize.")
    if name_b is None and adapter:
        raise InputError("Name the adapter's base too, with -m.")
    if by == "text" and not batching.batch:
        raise InputError("--by text gives the totals of each row, so add --batch.")
    setups = []
    for name, precision, own_adapter in zip(
        (name_a or name_b, name_b),
        _for_each_model(quantize, "--quantize"),
        _for_each_model(adapter, "--adapter"),
        strict=True,
    ):
        own = {"quantize": precision or "none"} if quantize else {}
        if own_adapter:
            own["adapter"] = own_adapter
        setups.append(Setup(ModelChoice(name, config), typed | own, COMPARING))
    first, second = setups

    from unembed.cli.runs.comparing import compare_one, compare_rows

    if batching.batch:
        refuse_saving_rows(output)
        compare_rows(first, second, source, batching, windows, output, by)
    else:
        with one_result(output):
            compare_one(first, second, source, windows, output)

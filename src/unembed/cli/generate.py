"""The `generate` command."""

from typing import Annotated, Any

from unembed.cli.command import command, with_help
from unembed.cli.options import BatchOptions, GenerateOutput, Input, ModelChoice, option
from unembed.cli.output import check_saving, format_for, stdout_to
from unembed.cli.setting_options import SettingOptions
from unembed.errors import InputError
from unembed.settings.call import SETTINGS
from unembed.settings.runtime import RUNTIME


def _check(output: GenerateOutput, batch: bool, samples: int | None) -> None:
    if not 0 <= output.delay <= 3600:
        raise InputError(f"--delay must be from 0 to 3600 seconds, not {output.delay}.")
    if samples is not None and not 1 <= samples <= 10**9:
        raise InputError(f"--samples must be from 1 to 1,000,000,000, not {samples}.")
    if batch and samples is not None:
        raise InputError("--samples draws from one prompt, so it doesn't go with --batch. Repeat the line instead.")
    if (batch or (samples or 1) > 1) and (output.step or output.delay or output.live):
        raise InputError("--live, --step and --delay follow one text, so they don't go with --batch or --samples.")
    if (batch or (samples or 1) > 1) and output.save:
        raise InputError("--save is for one text, so it doesn't go with --batch or --samples. Use -o.")
    check_saving(output.save, output.theme, output.output)


@command
@with_help(
    """
    # Continue a text. Add --step to go one token at a time.
    generate "The cat sat on the"
    # Ask a chat model about a file
    cat notes.txt | generate --chat "Summarise this."
    # Allow only certain answers
    generate --chat "Is a whale a fish?" --choice Yes --choice No
    # Run every row of a table
    generate --batch tickets.csv --chat --template 'Urgent? {body}' -o out.csv
    """,
    common="--model --chat --file --max-tokens --temperature --seed --stop --choice --step --format --output --batch",
)
def generate(
    source: Input,
    model_choice: ModelChoice,
    typed: Annotated[dict[str, Any], SettingOptions([*SETTINGS, *RUNTIME])],
    output: GenerateOutput,
    batching: BatchOptions,
    samples: Annotated[
        int | None, option("Sampling", "Generate N continuations of the prompt, with consecutive seeds.", metavar="N")
    ] = None,
) -> None:
    """Continue a text, and show what else the model might have said."""
    from unembed.cli.setup import Setup

    _check(output, batching.batch, samples)
    setup = Setup(model_choice, typed)
    if batching.batch:
        from unembed.cli.runs.many_texts import generate_rows

        generate_rows(setup, source, batching, output)
        return
    output.format = format_for(output.format, output.output, ("json", "jsonl", "csv", "tsv"), is_prose=True)
    if output.format in ("csv", "tsv"):
        raise InputError(f"{output.format} is a format for rows, so it needs --batch.")
    with stdout_to(output.output):
        if samples is not None and samples > 1:
            from unembed.cli.runs.many_texts import generate_samples

            generate_samples(setup, source, output, samples)
        else:
            from unembed.cli.runs.one_text import generate_one

            generate_one(setup, source, output, sampling=samples is not None)

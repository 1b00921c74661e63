"""The `score` command."""

from typing import Annotated, Any

from unembed.cli.command import command, with_help
from unembed.cli.options import BatchOptions, Input, ModelChoice, ResultOutput, ScoreFlags, Windows
from unembed.cli.output import one_result, refuse_saving_rows
from unembed.cli.setting_options import SettingOptions
from unembed.errors import InputError
from unembed.settings.call import SCORING
from unembed.settings.runtime import RUNTIME

_SETTINGS = [*SCORING, "choice"]
_HELP = {
    "choice": "A possible continuation of TEXT. The choices are ranked by probability.",
    "top": "How many of the likeliest tokens to record at each position, in JSON. Default: 0.",
}


@command
@with_help(
    """
    # Get the log-probability and perplexity of a text
    unembed score "Colourless green ideas sleep furiously."
    # Score only what follows a context
    unembed score --context "The capital of France is" " Paris"
    # Find which continuation is likelier
    unembed score "The film was dull. I felt" --choice " happy" --choice " sad"
    # Get the surprisal of each word in a table's sentences
    unembed score --batch items.csv --column sentence --by word -o out.csv
    """,
    common="--model --file --context --choice --by --normalize --chat --format --output --save --batch --column",
)
def score(
    source: Input,
    windows: Windows,
    flags: ScoreFlags,
    output: ResultOutput,
    model_choice: ModelChoice,
    typed: Annotated[dict[str, Any], SettingOptions([*_SETTINGS, *RUNTIME], _HELP, panels={"choice": "Scoring"})],
    batching: BatchOptions,
) -> None:
    """Measure how likely a text is, or which of several continuations is likeliest."""
    from unembed.cli.setup import Setup

    setup = Setup(model_choice, typed, _SETTINGS)
    if flags.by and "choice" in setup.settings:
        raise InputError(f"--by {flags.by} splits a text's score, so it doesn't go with --choice.")
    if flags.by and batching.batch and output.format == "text":
        raise InputError("--format text has one value a row, so it can't show --by. Use csv or jsonl.")
    if flags.normalize and "choice" not in setup.settings and not batching.batch:
        raise InputError("--normalize ranks choices, so it needs --choice.")
    if batching.batch:
        from unembed.cli.runs.many_scores import score_rows

        refuse_saving_rows(output)
        score_rows(setup, source, batching, windows, flags, output)
    else:
        from unembed.cli.runs.one_score import score_one

        with one_result(output):
            score_one(setup, source, windows, flags, output)

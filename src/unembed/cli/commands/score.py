"""The `score` command."""

from typing import Annotated, Any

from unembed.cli.command import command
from unembed.cli.options import BatchOptions, Input, ModelChoice, ResultOutput, ScoreFlags, Windows
from unembed.cli.output_file import one_result, refuse_saving_rows
from unembed.cli.setting_options import SettingOptions
from unembed.errors import InputError
from unembed.settings.call import SCORING
from unembed.settings.runtime import RUNTIME

EXAMPLES = (
    'unembed score "Colourless green ideas sleep furiously."',
    'unembed score --context "The capital of France is" " Paris"',
    'unembed score "The film was dull. I felt" --choice " happy" --choice " bored"',
    "unembed score -f book.txt --window 1024 --save book.html",
    "cat sentences.txt | unembed score --batch --format csv",
    "unembed score --batch items.csv --column sentence --by word -o surprisal.csv",
)
_SETTINGS = [*SCORING, "choice"]
_HELP = {
    "choice": "Rank these as continuations of the text.",
    "top": "Candidates recorded a token in JSON. Default: 0.",
}


@command
def score(
    source: Input,
    windows: Windows,
    flags: ScoreFlags,
    output: ResultOutput,
    model_choice: ModelChoice,
    typed: Annotated[dict[str, Any], SettingOptions([*_SETTINGS, *RUNTIME], _HELP, panels={"choice": "Scoring"})],
    batching: BatchOptions,
) -> None:
    """Measure how likely a text is, or which of several continuations is most likely."""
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

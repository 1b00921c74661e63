"""The `score` command."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any, Literal

from unembed.batch.resume import RowFlags
from unembed.cli.command import command
from unembed.cli.options import ModelOptions, ScoringOptions, option, switch
from unembed.cli.output import result_output, show
from unembed.cli.prompt_input import read_prompt
from unembed.cli.setting_options import RunConfig, setting_options
from unembed.errors import InputError
from unembed.results.scores import Ranking, Score
from unembed.settings.call import INTERVENTIONS, SCORING
from unembed.settings.runtime import RUNTIME
from unembed.views.formats import csv_rows
from unembed.views.progress import ProgressBar

if TYPE_CHECKING:
    from unembed.views.screen import Screen

_SETTINGS = [*SCORING, "choice"]
_HELP = {
    "choice": "A possible continuation of TEXT. The choices are ranked by probability.",
    "top": "How many of the likeliest tokens to record at each position, in JSON. Default: 0.",
}


@dataclass
class ScoreOptions(ScoringOptions, ModelOptions):
    by: Literal["token", "word"] | None = option(
        "Scoring", "UNIT", "Report each token (token), or each word with its surprisal (word)."
    )
    regions: str | None = option(
        "Scoring", "MARK", "With --by word, sum the words between these marks in the text, such as '|'."
    )
    split_punctuation: bool = switch("Scoring", "With --by word, count the punctuation around a word as its own word.")
    normalize: Literal["tokens", "bytes"] | None = option(
        "Scoring", "UNIT", "Divide each choice's log-probability by its length. UNIT is tokens or bytes."
    )

    @property
    def word_keywords(self) -> dict[str, Any]:
        given = {"by": self.by, "regions": self.regions, "split_punctuation": self.split_punctuation or None}
        return {name: value for name, value in given.items() if value is not None}


@command(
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
    settings=setting_options([*_SETTINGS, *RUNTIME], _HELP, {"choice": "Scoring"}),
)
def score(options: ScoreOptions) -> None:
    """Measure how likely a text is, or which of several continuations is likeliest."""
    config = RunConfig(options, _SETTINGS)
    has_choices = "choice" in config.settings
    if options.word_keywords and has_choices:
        flag = next(iter(options.word_keywords)).replace("_", "-")
        raise InputError(f"--{flag} splits a text's score, so it can't be combined with --choice.")
    if options.batch:
        return _score_batch(config, options)
    if options.normalize and not has_choices:
        raise InputError("--normalize ranks choices, so it needs --choice.")
    with result_output(options):
        text = read_prompt(options, config.is_chat)
        (_rank_choices if has_choices else _score_text)(config, options, text)


def _score_text(config: RunConfig, options: ScoreOptions, text: str | list[int]) -> None:
    from unembed.views.scores import score_lines

    model = config.open_model(is_brief=True)
    with ProgressBar() as bar:
        keywords = options.scoring_keywords | options.word_keywords | config.settings
        result = model.score(text, progress=bar.counting("tokens"), **keywords)
    items = result.table_names()[0]
    show(result, options, items, lambda screen: screen.show(score_lines(result, screen.size[0], screen.has_colour)))


def _rank_choices(config: RunConfig, options: ScoreOptions, text: str | list[int]) -> None:
    from unembed.scoring.scorer import context_for_choices
    from unembed.views.scores import ranking_fields, ranking_lines

    keywords = options.scoring_keywords | config.settings
    context, choices = context_for_choices(keywords.pop("context"), text), keywords.pop("choice")
    result = config.open_model(is_brief=True).rank(context, choices, normalize=options.normalize, **keywords)

    def as_text(screen: Screen) -> None:
        if screen.is_terminal:
            screen.show(ranking_lines(result, screen.size[0]))
        else:
            screen.stream.writelines(f"{line}\n" for line in ranking_fields(result))

    show(result, options, "choices", as_text)


def _score_batch(config: RunConfig, options: ScoreOptions) -> None:
    from unembed.cli.batch import BatchRun, ResultView
    from unembed.scoring.scorer import ROW_SETTINGS

    if options.by and options.format == "text":
        raise InputError("--format text has one value per row, so it can't show --by. Use csv or jsonl.")
    keywords: dict[str, Any] = options.scoring_keywords | options.word_keywords | {"normalize": options.normalize}
    run = BatchRun(config, options, keywords | {"command": "score"})
    results = run.model.score_batch(run.rows(), **keywords, **run.keywords)
    columns, rows = partial(_columns, by=options.by), partial(_table_rows, by=options.by)
    run.write(results, ResultView(_text, columns, rows, row_settings=ROW_SETTINGS, flags=_flags, summary=_accuracy))


def _text(result: Score | Ranking) -> str:
    return result.best if isinstance(result, Ranking) else f"{result.perplexity:.6f}"


def _table_rows(result: Score | Ranking, by: str | None) -> Iterable[dict[str, Any]]:
    return csv_rows(result) if by and isinstance(result, Score) else result.table("totals")


def _columns(given: set[str], by: str | None) -> list[str]:
    if by == "word":
        columns = ["index", "word", "start", "end", "logprob", "surprisal", "token_surprisal"]
        if "regions" in given:
            columns[1:4] = ["text", "start", "end", "word_count"]
        before = ["surprisal_before"]
    elif by == "token" and "choice" not in given:
        columns, before = ["index", "id", "token", "logprob", "rank"], ["logprob_before"]
    elif "choice" in given:
        columns, before = ["best", "prob", "logprob"], ["best_before"]
        if "answer" in given:
            columns.append("correct")
    else:  # A later row may still bring choices of its own.
        columns = ["logprob", "perplexity", "bits_per_byte", "tokens", "best", "prob"]
        before = ["logprob_before", "perplexity_before"]
    return columns if given.isdisjoint(INTERVENTIONS) else columns + before


def _flags(result: Score | Ranking) -> RowFlags:
    if not isinstance(result, Ranking) or result.answer is None:
        return RowFlags(0)
    applies = {
        RowFlags.ANSWERED: True,
        RowFlags.CORRECT: result.correct,
        RowFlags.INTERVENED: result.best_before is not None,
        RowFlags.CORRECT_BEFORE: (result.best_before or result.best) == result.answer,
    }
    return RowFlags(sum(flag for flag, is_set in applies.items() if is_set))


def _accuracy(counts: Counter[RowFlags], rows: int) -> str | None:
    """Describe the accuracy over the rows that had an answer."""
    answered, right = counts[RowFlags.ANSWERED], counts[RowFlags.CORRECT]
    if not answered:
        return None
    notes = [f"accuracy {right / answered:.4f} ({right:,} of {answered:,})"]
    if counts[RowFlags.INTERVENED]:
        notes.append(f"{counts[RowFlags.CORRECT_BEFORE] / answered:.4f} before the interventions")
    if rows > answered:
        notes.append(f"{rows - answered:,} more failed or had no answer")
    return "; ".join(notes)

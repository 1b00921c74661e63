"""The methods of a `Model` that score a given text, rank choices and compare two models."""

from collections.abc import Callable, Iterable, Sequence
from functools import cached_property, partial
from typing import TYPE_CHECKING, Literal, Unpack

from unembed.api.keywords import CompareKeywords, ProgressCallback, ScoreKeywords, expand_keywords
from unembed.engine.batch import run_in_order
from unembed.loaded_model import LoadedModel
from unembed.prompts import Prompt

if TYPE_CHECKING:
    from unembed.batch.results import BatchResults
    from unembed.batch.rows import Row
    from unembed.results.comparison import Comparison
    from unembed.results.scores import Ranking, Score
    from unembed.scoring.scorer import Scorer


class ScoringMethods(LoadedModel):
    @cached_property
    def scoring(self) -> "Scorer":
        from unembed.scoring.scorer import Scorer

        return Scorer(self)

    @expand_keywords
    def score(
        self,
        text: Prompt,
        *,
        context: Prompt | None = None,
        window: int | None = None,
        stride: int | None = None,
        by: Literal["token", "word"] = "token",
        regions: str | None = None,
        split_punctuation: bool = False,
        progress: ProgressCallback | None = None,
        **settings: Unpack[ScoreKeywords],
    ) -> "Score":
        """Return a text's log-probability and perplexity, with those of each token.

        Args:
            context: Text that the model reads first, and that isn't scored.
            window: The most tokens that the model reads at once. A longer text is scored in a sliding window.
            stride: How many tokens the window moves at a time.
            by: "word" adds each word's surprisal.
            regions: A mark, such as "|", that divides the text into regions whose words to sum. It isn't scored.
            split_punctuation: Count the punctuation before and after a word as words of their own.
            progress: A function that is called with the number of tokens done and the total.
        """
        options = self.scoring.options(
            window, stride, settings, by=by, regions=regions, split_punctuation=split_punctuation
        )
        work = self.scoring.score(text, context, options, progress=progress is not None)
        return self.engine.run_reporting(work, progress)

    @expand_keywords
    def rank(
        self,
        context: Prompt,
        choices: Sequence[str],
        *,
        window: int | None = None,
        stride: int | None = None,
        normalize: Literal["tokens", "bytes"] | None = None,
        answer: str | int | None = None,
        **settings: Unpack[ScoreKeywords],
    ) -> "Ranking":
        """Score each of the `choices` after the `context`, as `score` does, and say which is likeliest.

        Args:
            normalize: Divide each choice's log-probability by its length in this unit before ranking.
            answer: The right choice, as its text or index, for the result's `correct`.
        """
        options = self.scoring.options(window, stride, settings, normalize=normalize)
        return self.engine.run(self.scoring.rank(context, choices, options, answer))

    @expand_keywords
    def score_batch(
        self,
        rows: "Iterable[Row]",
        *,
        column: str | None = None,
        template: str | None = None,
        first_row: int = 0,
        ready: Callable[[], bool] = lambda: True,
        context: Prompt | None = None,
        choice: Sequence[str] = (),
        window: int | None = None,
        stride: int | None = None,
        by: Literal["token", "word"] = "token",
        regions: str | None = None,
        split_punctuation: bool = False,
        normalize: Literal["tokens", "bytes"] | None = None,
        **settings: Unpack[ScoreKeywords],
    ) -> "BatchResults[Score | Ranking]":
        """Run `score`, or `rank` where there is a `choice`, on rows as `generate_batch` takes them.

        A row may set its own `context` and `choice`, and its `answer` says which choice is right.
        """
        from unembed.batch.rows import RowReader, run_rows
        from unembed.scoring.scorer import ROW_SETTINGS

        reader = RowReader(ROW_SETTINGS, column, template, choice)
        options = self.scoring.options(
            window, stride, settings, by=by, regions=regions, split_punctuation=split_punctuation, normalize=normalize
        )
        start = self.scoring.row_starter(context, choice, options)
        return run_rows(rows, reader, start, partial(run_in_order, self.engine), first_row, ready)

    @expand_keywords
    def compare(
        self,
        other: LoadedModel,
        text: Prompt,
        *,
        context: Prompt | None = None,
        window: int | None = None,
        stride: int | None = None,
        progress: ProgressCallback | None = None,
        **settings: Unpack[CompareKeywords],
    ) -> "Comparison":
        """Score a text as `score` does, here and on an `other` model with the same vocabulary, and compare the two."""
        from unembed.scoring.comparer import Comparer

        comparer = Comparer(self, other, window, stride, settings)
        return comparer.compare(comparer.text(text, context, {}), progress)

    @expand_keywords
    def compare_batch(
        self,
        other: LoadedModel,
        rows: "Iterable[Row]",
        *,
        column: str | None = None,
        template: str | None = None,
        first_row: int = 0,
        ready: Callable[[], bool] = lambda: True,
        context: Prompt | None = None,
        window: int | None = None,
        stride: int | None = None,
        **settings: Unpack[CompareKeywords],
    ) -> "BatchResults[Comparison]":
        """Run `compare` on rows as `generate_batch` takes them."""
        from unembed.batch.rows import RowReader, run_rows
        from unembed.scoring.comparer import ROW_SETTINGS, Comparer

        reader = RowReader(ROW_SETTINGS, column, template)
        comparer = Comparer(self, other, window, stride, settings)
        return run_rows(
            rows, reader, lambda _, row: comparer.row(row, context), comparer.compare_rows, first_row, ready
        )

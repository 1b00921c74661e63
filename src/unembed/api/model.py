"""The Python API. Each method turns its arguments into work for the engine, and imports only what that needs."""

import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, Unpack

import numpy as np

from unembed.api.keywords import (
    CompareKeywords,
    GenerateKeywords,
    InspectKeywords,
    LoadKeywords,
    PromptKeywords,
    SamplingKeywords,
    ScoreKeywords,
    expand_keywords,
)
from unembed.arrays import Floats
from unembed.batch.results import BatchResults
from unembed.batch.rows import ParsedRow, Row, RowReader, run_rows
from unembed.decoding.context_shift import ContextShift
from unembed.decoding.distribution import Distribution
from unembed.decoding.stream import Stream
from unembed.engine.batch import run_in_order
from unembed.engine.requests import Work, next_logits, project
from unembed.errors import InputError, UnembedError
from unembed.loaded_model import LoadedModel
from unembed.prompts import Prompt
from unembed.results.generation import Generation
from unembed.settings.call import EXPLORING, SETTINGS, Settings, checked, overridden
from unembed.settings.runtime import RUNTIME, Runtime

if TYPE_CHECKING:
    from unembed.api.conversation import Conversation
    from unembed.decoding.tree import Tree
    from unembed.results.comparison import Comparison
    from unembed.results.inspection import Inspection
    from unembed.results.scores import Ranking, Score
    from unembed.results.vocabulary import Similarity, Tokenization
    from unembed.scoring.scorer import Scorer

type ProgressCallback = Callable[[int, int], None]  # is given the amount done and the total


class Model(LoadedModel):
    """A language model, as `unembed.load` returns it. Calls from several threads are batched together.

    A prompt, a context or a text is a string, a list of token ids, or a list of {"role", "content"} messages.
    """

    @cached_property
    def scoring(self) -> "Scorer":
        from unembed.scoring.scorer import Scorer

        return Scorer(self)

    @expand_keywords
    def generate(self, prompt: Prompt, *, sampling: bool = False, **settings: Unpack[GenerateKeywords]) -> Generation:
        """Continue a text, or answer chat messages. `sampling` samples even where the default would be greedy."""
        [request] = self.generation_requests(prompt, self.defaults.settings(checked(settings), sampling))
        return self.engine.run(request.generate())

    @expand_keywords
    def stream(self, prompt: Prompt, *, sampling: bool = False, **settings: Unpack[GenerateKeywords]) -> Stream:
        """Generate as `generate` does, but yield a Step for each token and then the Generation."""
        [request] = self.generation_requests(prompt, self.defaults.settings(checked(settings), sampling))
        processor = request.processor

        def without_interventions(generated: list[int]) -> Distribution:
            ids = ContextShift.of(processor, self.max_positions).window(processor.prompt.ids + generated)
            return Distribution(self.engine.run(next_logits(ids)), self.tokenizer)

        events = self.engine.stream(request.generate(streaming=True))
        return Stream(processor.prompt, events, without_interventions if processor.settings.interventions else None)

    @expand_keywords
    def samples(self, prompt: Prompt, count: int, **settings: Unpack[GenerateKeywords]) -> Iterator[Generation]:
        """Yield `count` sampled continuations of one prompt, with seeds that count up."""
        if not isinstance(count, int | np.integer) or count < 1:
            raise InputError(f"The count of samples must be a whole number, 1 or more, not {count!r}.")
        requests = self.generation_requests(prompt, self.defaults.settings(checked(settings), sampling=True), count)

        def results() -> Iterator[Generation]:
            for result in run_in_order(self.engine, (request.generate() for request in requests), ready=lambda: True):
                if isinstance(result, UnembedError):
                    raise result
                yield result

        return results()

    @expand_keywords
    def generate_batch(
        self,
        rows: Iterable[Row],
        *,
        column: str | None = None,
        template: str | None = None,
        first_row: int = 0,
        ready: Callable[[], bool] = lambda: True,
        **settings: Unpack[GenerateKeywords],
    ) -> BatchResults[Generation]:
        """Yield a Generation for each row, in order, or the error of a row that fails. Row i uses seed + i.

        Args:
            rows: Each is a prompt, or a mapping with a prompt, settings of its own and any other keys. A pandas
                DataFrame is read as a table, and `to_pandas()` on the results gives one back.
            column: The key that holds each row's prompt.
            template: A prompt to fill in from each row, such as "Ticket: {body}".
            first_row: The number of the first row, when continuing an earlier batch.
            ready: A function that says whether the next row has arrived, so that slow input delays no finished result.
        """
        reader = RowReader(SETTINGS, column, template, settings.get("choice"))
        given = checked(settings)
        shared = self.defaults.settings(given)
        first_seed = shared.seed_or_random()
        self.check_shared_settings(shared)

        def start(index: int, row: ParsedRow) -> Work[Generation]:
            own = checked(row.settings)
            chosen = self.defaults.settings(overridden(given, own)) if own else shared
            [request] = self.generation_requests(row.prompt, chosen, seed=own.get("seed", first_seed + index))
            return request.generate()

        return run_rows(rows, reader, start, partial(run_in_order, self.engine), first_row, ready)

    @expand_keywords
    def chat(
        self, session: str | os.PathLike[str] | None = None, **settings: Unpack[GenerateKeywords]
    ) -> "Conversation":
        """Start a conversation. If `session` names a file, continue from it and save each turn to it."""
        from unembed.api.conversation import Conversation

        return Conversation(self, None if session is None else Path(session), checked(settings))

    @expand_keywords
    def explore(self, prompt: Prompt, **settings: Unpack[SamplingKeywords]) -> "Tree":
        """Return the tree of a prompt's continuations, for one thread to walk a token at a time."""
        from unembed.decoding.tree import Tree

        processor = self.logits_processor(prompt, self.defaults.settings(checked(settings, EXPLORING), sampling=True))
        return Tree(self.engine, self.intervener, self.prompts, processor, processor.settings.seed_or_random())

    @expand_keywords
    def inspect(
        self, prompt: Prompt, *, progress: ProgressCallback | None = None, **settings: Unpack[InspectKeywords]
    ) -> "Inspection":
        """Return the `top` next tokens (10 by default, 0 for all). Only sampling settings that are given apply.

        With those and a `seed`, each position's `draw` shows which token that seed draws, and how narrowly.

        Args:
            tokens: Texts or token ids whose probability to report. The first is the target that the analyses below
                explain, which is otherwise the likeliest token.
            versus: Explain the logit difference between the target and this token.
            positions: Report the "last" position of the prompt, or "all".
            layers: Add the logit lens, which is the prediction after each block.
            explain: Add the arithmetic from the final hidden state to the probability.
            heads: Add each attention head's direct logit attribution.
            attention: Add the attention patterns of these heads or blocks, such as "9.6".
            experts: Add the experts that each block chooses, in a mixture of experts.
            sweep: Ablate each of the "heads", "blocks", "tokens", "positions" or "neurons" in turn, and report the
                change in the target logit.
            sweep_site: Make a sweep of positions change each block's "attn" or "mlp", and not the residual stream.
            patch_from: Make the sweep patch in the activations of this other prompt.
            noise: Causal tracing: add noise to the embeddings, and make a sweep of positions restore each site.
            subject: The part of the prompt that gets the noise, which is otherwise all of it.
            to: Path patching: let each swept head's change reach only these sites, such as "9.6.q".
            why: Add the prompt tokens, heads and neurons that the prediction depends on most.
            sites: Return the activations at these sites, such as "9.mlp".
            logits: Return the logits of the whole vocabulary.
            progress: A function that is called with the amount done and the total.
        """
        from unembed.interpret.inspector import Inspector
        from unembed.interpret.request import split_keywords

        inspector = Inspector(self, prompt, *split_keywords(settings))
        return self.engine.run_reporting(inspector.work(progress=progress is not None), progress)

    @expand_keywords
    def inspect_batch(
        self,
        rows: Iterable[Row],
        *,
        column: str | None = None,
        template: str | None = None,
        first_row: int = 0,
        ready: Callable[[], bool] = lambda: True,
        **settings: Unpack[InspectKeywords],
    ) -> BatchResults["Inspection"]:
        """Run `inspect` on rows as `generate_batch` takes them. A row may set `token`, `versus` and `patch_from`."""
        from unembed.interpret.inspector import row_starter
        from unembed.interpret.request import row_settings, split_keywords

        analyses, given = split_keywords(settings)
        reader = RowReader(row_settings(bool(analyses.sweep), analyses.noise), column, template)
        start = row_starter(self, analyses, given)
        # A sweep fills forward passes by itself, so running other rows beside it would only take memory.
        may_read_ahead = (lambda: False) if analyses.sweep or analyses.why else ready
        return run_rows(rows, reader, start, partial(run_in_order, self.engine), first_row, may_read_ahead)

    def embeddings(self, kind: Literal["input", "output", "positions"] = "input") -> Floats:
        """Return a copy of an embedding matrix, with a row for each token or position."""
        from unembed.interpret.embeddings import embedding_matrix

        return self.engine.run(embedding_matrix(self.backend, kind))

    def similar(self, token: str | int, *, top: int = 10, context: Prompt | None = None) -> "Similarity":
        """Find the `top` tokens nearest to one in the output embedding, and their probabilities after any `context`."""
        from unembed.interpret.embeddings import similar, single_token_id

        count = SETTINGS["top"].check(top)
        token_id = single_token_id(token, self.tokenizer)
        encoded = None if context is None else self.prompts.encode_for_inspection(context, Settings())
        return self.engine.run(similar(self, token_id, count, encoded))

    @expand_keywords
    def tokenize(self, prompt: Prompt, **settings: Unpack[PromptKeywords]) -> "Tokenization":
        """Return the tokens that the model would read for a prompt, or the text of a list of ids."""
        from unembed.api.tokenization import tokenization

        return tokenization(self.prompts, self.name, prompt, settings)

    def project(self, hidden: Floats) -> Floats:
        """Apply the output projection to final hidden states: (rows, width) becomes logits of (rows, vocabulary)."""
        try:
            hidden = np.asarray(hidden)
        except ValueError as error:
            raise InputError(f"Hidden states must be an array ({error}).") from error
        width = self.checkpoint.spec.width
        if hidden.ndim != 2 or hidden.shape[1] != width or not len(hidden) or hidden.dtype.kind not in "fi":
            raise InputError(f"Hidden states must be numbers in the shape (rows, {width}), not {hidden.shape}.")
        return np.stack([row.values for row in self.engine.run(project(hidden))])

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
        rows: Iterable[Row],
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
    ) -> BatchResults["Score | Ranking"]:
        """Run `score`, or `rank` where there is a `choice`, on rows as `generate_batch` takes them.

        A row may set its own `context` and `choice`, and its `answer` says which choice is right.
        """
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
        other: "Model",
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
        other: "Model",
        rows: Iterable[Row],
        *,
        column: str | None = None,
        template: str | None = None,
        first_row: int = 0,
        ready: Callable[[], bool] = lambda: True,
        context: Prompt | None = None,
        window: int | None = None,
        stride: int | None = None,
        **settings: Unpack[CompareKeywords],
    ) -> BatchResults["Comparison"]:
        """Run `compare` on rows as `generate_batch` takes them."""
        from unembed.scoring.comparer import ROW_SETTINGS, Comparer

        reader = RowReader(ROW_SETTINGS, column, template)
        comparer = Comparer(self, other, window, stride, settings)
        return run_rows(
            rows, reader, lambda _, row: comparer.row(row, context), comparer.compare_rows, first_row, ready
        )


@expand_keywords
def load(name: str | os.PathLike[str] | None = None, **settings: Unpack[LoadKeywords]) -> Model:
    """Load a model, downloading it if necessary. `name` is an alias, a Hub id, a folder or a name in checkpoints/."""
    if unknown := [setting for setting in settings if setting not in RUNTIME]:
        raise InputError(f"No setting {unknown[0]!r}. A model is loaded with {', '.join(RUNTIME)}.")
    given: dict[str, Any] = dict(settings)
    model = Model(name, Runtime(**given))
    _ = model.engine
    return model

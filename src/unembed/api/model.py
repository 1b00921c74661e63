"""The Python API, which the commands are a thin layer on. A method turns its arguments into work for the engine."""

import os
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

import numpy as np

from unembed.arrays import Floats
from unembed.backends.base import Backend
from unembed.backends.choose import open_backend
from unembed.batch.rows import ParsedRow, Row, RowBatch, RowReader
from unembed.checkpoint.catalog import default_model
from unembed.checkpoint.locate import locate
from unembed.decoding.context_shift import ContextShift
from unembed.decoding.distribution import Distribution
from unembed.decoding.generation import TextGenerator
from unembed.decoding.logits_processor import LogitsProcessor
from unembed.decoding.stream import Stream
from unembed.engine.batch import run_in_order
from unembed.engine.engine import Engine
from unembed.engine.interventions import edited, edits_for
from unembed.engine.requests import Work, next_logits, project
from unembed.errors import InputError, UnembedError
from unembed.prompts import Prompt, PromptEncoder
from unembed.results.base import Origin
from unembed.results.generation import Generation
from unembed.settings.call import (
    EXPLORING,
    SEEDS,
    SETTINGS,
    Settings,
    checked,
    overridden,
)
from unembed.settings.defaults import Defaults
from unembed.settings.runtime import RUNTIME, Runtime
from unembed.text.tokenizer import Tokenizer

if TYPE_CHECKING:
    from unembed.api.conversation import Conversation
    from unembed.decoding.tree import Tree
    from unembed.results.comparison import Comparison
    from unembed.results.inspection import Inspection
    from unembed.results.scores import Ranking, Score
    from unembed.results.vocabulary import Similarity, Tokenization
    from unembed.scoring.comparer import Comparer
    from unembed.scoring.requests import ScoreRequests

type Ready = Callable[[], bool]
type OnProgress = Callable[[int, int], None] | None  # is given how much is done, and of how much


class Model:
    """A model, whose weights load at first use. Several threads may call it at once, and then share its passes."""

    def __init__(self, name: str | os.PathLike[str] | None = None, runtime: Runtime | None = None) -> None:
        self.runtime = runtime or Runtime()
        adapter = self.runtime.adapter
        if name is None:  # an adapter then names its own base
            name, adapter = adapter or default_model(), None
        self.checkpoint = locate(name, adapter, self.runtime.tokenizer)
        self.name = self.checkpoint.name
        self.tokenizer = Tokenizer(self.checkpoint)
        self.prompts = PromptEncoder(self.checkpoint, self.tokenizer)
        self.max_positions = self.checkpoint.spec.max_positions
        self.defaults = Defaults(self.checkpoint.generation_config, self.tokenizer.size, self.max_positions)
        self.origin = Origin(self.name, self.runtime.quantize)
        # By process, since a forked child could inherit a lock that is taken.
        self._opening: dict[int, threading.Lock] = {}

    @cached_property
    def engine(self) -> Engine:
        with self._opening.setdefault(os.getpid(), threading.Lock()):
            if "engine" not in vars(self):  # or another thread has opened it meanwhile
                self.engine = Engine(
                    open_backend(self.checkpoint, self.runtime, self.tokenizer.encode_known), self.runtime.prefix_cache
                )
        return self.engine

    @property
    def backend(self) -> Backend:
        return self.engine.backend

    def rules(self, prompt: object, settings: Settings) -> LogitsProcessor:
        return LogitsProcessor(self.prompts.to_continue(prompt, settings), settings, self.tokenizer)

    def writing(self, rules: LogitsProcessor, seed: int, streaming: bool = False) -> Work[Generation]:
        """The work of one text. This and `rules` are for callers that drive the engine, as the server does."""
        writer = TextGenerator(rules, seed, self.max_positions, self.origin)
        edits = edits_for(rules.settings, self.backend, len(rules.prompt.ids))
        return edited(writer.work(self.engine.clock, self.backend, streaming), edits)

    def stream(self, prompt: Prompt, *, sampling: bool = False, **settings: Any) -> Stream:
        """A Step for each token as it is drawn, then the Generation. With `sampling`, it draws as `samples` does."""
        rules = self.rules(prompt, self.defaults.settings(checked(settings), sampling))
        work = self.writing(rules, rules.settings.seed_or_random(), streaming=True)

        def before(written: list[int]) -> Distribution:
            ids = ContextShift.of(rules, self.max_positions).window(rules.prompt.ids + written)
            return Distribution(self.engine.run(next_logits(ids)), self.tokenizer)

        return Stream(rules.prompt, self.engine.stream(work), before if rules.settings.interventions else None)

    def generate(self, prompt: Prompt, **settings: Any) -> Generation:
        """Continue a text, or answer a list of chat messages."""
        rules = self.rules(prompt, self.defaults.settings(checked(settings)))
        work = self.writing(rules, rules.settings.seed_or_random())
        return self.engine.run(work)

    def samples(self, prompt: Prompt, count: int, **settings: Any) -> Iterator[Generation]:
        """Several draws from one prompt, with seeds that count up, even from a model that is greedy by default."""
        if not isinstance(count, int | np.integer) or count < 1:
            raise InputError(f"The count of samples must be a whole number, 1 or more, not {count!r}.")
        chosen = self.defaults.settings(checked(settings), sampling=True)
        encoded = self.rules(prompt, chosen).prompt
        first_seed = chosen.seed_or_random()
        works = (
            self.writing(LogitsProcessor(encoded, chosen, self.tokenizer), (first_seed + i) % SEEDS)
            for i in range(count)
        )

        def results() -> Iterator[Generation]:
            for result in run_in_order(self.engine, works, ready=lambda: True):
                if isinstance(result, UnembedError):
                    raise result
                yield result

        return results()

    def generate_batch(
        self,
        rows: Iterable[Row],
        *,
        column: str | None = None,
        template: str | None = None,
        first_row: int = 0,
        ready: Ready = lambda: True,
        **settings: Any,
    ) -> Iterator[Generation | UnembedError]:
        """A result for each row, in order; a bad row's is its error.

        A row is a prompt, or a mapping with a prompt, settings of its own and any other keys. Row i uses seed + i.
        If rows arrive slowly, `ready` should say whether the next has, so that earlier ones needn't wait for it.
        """
        batch = RowBatch(rows, RowReader(SETTINGS, column, template, settings.get("choice")), ready, first_row)
        given = checked(settings)
        shared = self.defaults.settings(given)
        first_seed = shared.seed_or_random()
        LogitsProcessor(
            self.prompts.stand_in(shared), shared, self.tokenizer
        )  # a bad shared setting is no row's own error
        edits_for(shared, self.backend)

        def start(index: int, row: ParsedRow) -> Work[Generation]:
            own = checked(row.own)
            chosen = self.defaults.settings(overridden(given, own)) if own else shared
            return self.writing(self.rules(row.prompt, chosen), own.get("seed", (first_seed + index) % SEEDS))

        return batch.run(self.engine, start)

    def chat(self, session: str | os.PathLike[str] | None = None, **settings: Any) -> "Conversation":
        """A conversation, which goes on from a session file and is saved to it if one is named."""
        from unembed.api.conversation import Conversation

        return Conversation(self, None if session is None else Path(session), checked(settings))

    def inspect(self, prompt: Prompt, *, progress: OnProgress = None, **keywords: Any) -> "Inspection":
        """The `top` candidates (10; 0 is all) after a prompt, and whatever else is asked about it.

        The keywords are settings, and the fields of `analysis.questions.Question`: tokens, versus, positions, layers,
        explain, heads, attention, sweep, patch_from, sites and logits. Only the sampler settings that are given apply.
        """
        from unembed.interpret.inspector import Inspector
        from unembed.interpret.questions import question_and_settings

        question, given = question_and_settings(keywords)
        inspector = Inspector(self.backend, self.prompts, self.origin, prompt, question, given)
        return self.engine.run_reporting(inspector.work(progress=progress is not None), progress)

    def inspect_batch(
        self,
        rows: Iterable[Row],
        *,
        column: str | None = None,
        template: str | None = None,
        first_row: int = 0,
        ready: Ready = lambda: True,
        **keywords: Any,
    ) -> Iterator["Inspection | UnembedError"]:
        """An Inspection for each row, as in generate_batch. A row may have its own token, versus and patch_from."""
        from unembed.interpret.inspector import row_starter
        from unembed.interpret.questions import question_and_settings, row_settings

        question, given = question_and_settings(keywords)
        batch = RowBatch(rows, RowReader(row_settings(bool(question.sweep)), column, template), ready, first_row)
        return batch.run(self.engine, row_starter(self.backend, self.prompts, self.origin, question, given))

    def embeddings(self, kind: Literal["input", "output", "positions"] = "input") -> Floats:
        """A copy of a matrix as it is stored, with a row for each token or position."""
        from unembed.interpret.embeddings import embedding_matrix

        return self.engine.run(embedding_matrix(self.backend, kind))

    def similar(self, token: str | int, *, top: int = 10, context: Prompt | None = None) -> "Similarity":
        """The tokens nearest to one in the output embedding. With a context, also how likely each is after it."""
        from unembed.interpret.embeddings import one_token, similar

        count = SETTINGS["top"].check(top)
        token_id = one_token(token, self.tokenizer)
        encoded = None if context is None else self.prompts.to_inspect(context, Settings())
        return self.engine.run(similar(self.backend, self.tokenizer, self.origin, token_id, count, encoded))

    def tokenize(self, prompt: Prompt, **settings: Any) -> "Tokenization":
        """The tokens that the model would read, or the text of some ids."""
        from unembed.api.tokenization import tokenization

        return tokenization(self.prompts, self.name, prompt, settings)

    def project(self, hidden: Floats) -> Floats:
        """The logits of final hidden states: (rows, width) to (rows, vocabulary)."""
        try:
            hidden = np.asarray(hidden)
        except ValueError as error:
            raise InputError(f"Hidden states must be an array ({error}).") from error
        width = self.checkpoint.spec.width
        if hidden.ndim != 2 or hidden.shape[1] != width or not len(hidden) or hidden.dtype.kind not in "fi":
            raise InputError(f"Hidden states must be numbers in the shape (rows, {width}), not {hidden.shape}.")
        return np.stack([row.values for row in self.engine.run(project(hidden))])

    @cached_property
    def scoring(self) -> "ScoreRequests":
        from unembed.scoring.requests import ScoreRequests

        return ScoreRequests(self.prompts, self.backend, self.max_positions, self.origin)

    def score(
        self,
        text: Prompt,
        *,
        context: Prompt | None = None,
        window: int | None = None,
        stride: int | None = None,
        by: Literal["token", "word"] = "token",
        progress: OnProgress = None,
        **settings: Any,
    ) -> "Score":
        """How likely a text is, after a context or else from the start."""
        options = self.scoring.options(window, stride, settings, by=by)
        work = self.scoring.score(text, context, options, progress=progress is not None)
        return self.engine.run_reporting(work, progress)

    def rank(
        self,
        context: Prompt,
        choices: Sequence[str],
        *,
        window: int | None = None,
        stride: int | None = None,
        normalize: Literal["tokens", "bytes"] | None = None,
        answer: str | int | None = None,
        **settings: Any,
    ) -> "Ranking":
        """Which of several continuations is most likely."""
        options = self.scoring.options(window, stride, settings, normalize=normalize)
        work = self.scoring.rank(context, choices, options, answer)
        return self.engine.run(work)

    def score_batch(
        self,
        rows: Iterable[Row],
        *,
        column: str | None = None,
        template: str | None = None,
        first_row: int = 0,
        ready: Ready = lambda: True,
        context: Prompt | None = None,
        choice: Sequence[str] = (),
        window: int | None = None,
        stride: int | None = None,
        by: Literal["token", "word"] = "token",
        normalize: Literal["tokens", "bytes"] | None = None,
        **settings: Any,
    ) -> Iterator["Score | Ranking | UnembedError"]:
        """A Score for each row, or a Ranking where there are choices, as in generate_batch.

        A row's own settings may include `context` and `choice`, and its `answer` says which choice is right.
        """
        from unembed.scoring.requests import ROW_SETTINGS

        batch = RowBatch(rows, RowReader(ROW_SETTINGS, column, template, choice), ready, first_row)
        options = self.scoring.options(window, stride, settings, by=by, normalize=normalize)
        start = self.scoring.row_starter(context, choice, options)
        return batch.run(self.engine, start)

    def _comparer(self, other: Model, window: int | None, stride: int | None, settings: dict[str, Any]) -> "Comparer":
        from unembed.scoring.comparer import Comparer

        if not isinstance(other, Model):
            raise InputError(f"The model to compare with must come from unembed.load, not be a {type(other).__name__}.")
        return Comparer(self, other, window, stride, settings)

    def compare(
        self,
        other: Model,
        text: Prompt,
        *,
        context: Prompt | None = None,
        window: int | None = None,
        stride: int | None = None,
        progress: OnProgress = None,
        **settings: Any,
    ) -> "Comparison":
        """How another model with the same vocabulary differs from this one, over the tokens that `score` scores."""
        comparer = self._comparer(other, window, stride, settings)
        return comparer.compare(comparer.text(text, context, {}), progress)

    def compare_batch(
        self,
        other: Model,
        rows: Iterable[Row],
        *,
        column: str | None = None,
        template: str | None = None,
        first_row: int = 0,
        ready: Ready = lambda: True,
        context: Prompt | None = None,
        window: int | None = None,
        stride: int | None = None,
        **settings: Any,
    ) -> Iterator["Comparison | UnembedError"]:
        """A Comparison for each row, as in generate_batch."""
        from unembed.scoring.comparer import ROW_SETTINGS

        batch = RowBatch(rows, RowReader(ROW_SETTINGS, column, template), ready, first_row)
        comparer = self._comparer(other, window, stride, settings)
        return batch.answered(lambda _, row: comparer.row(row, context), comparer.compare_rows)

    def explore(self, prompt: Prompt, **settings: Any) -> "Tree":
        """A walk through the continuations of a prompt, for one thread."""
        from unembed.decoding.tree import Tree

        rules = self.rules(prompt, self.defaults.settings(checked(settings, EXPLORING), sampling=True))
        return Tree(self.engine, self.prompts, rules, rules.settings.seed_or_random())


def load(name: str | os.PathLike[str] | None = None, **runtime: Any) -> Model:
    """Load a folder, a name under checkpoints/, an alias or a Hub id, fetching and preparing it if need be."""
    if unknown := [setting for setting in runtime if setting not in RUNTIME]:
        raise InputError(f"No setting {unknown[0]!r}. A model is loaded with {', '.join(RUNTIME)}.")
    model = Model(name, Runtime(**runtime))
    _ = model.engine
    return model

"""The Python API, which the commands are a thin layer on."""

import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Literal, TypeAlias, Unpack

from unembed.arrays import Floats
from unembed.backends.base import Backend
from unembed.backends.choose import BackendName, Quantization, Runtime, open_backend
from unembed.checkpoint.catalog import default_model
from unembed.checkpoint.locate import locate
from unembed.decoding.events import Generation, Step
from unembed.decoding.loop import Batch, run_in_order
from unembed.decoding.row import Row
from unembed.decoding.settings import Options, Settings, check_range, model_defaults
from unembed.errors import InputError, UnembedError
from unembed.lazy import lazy
from unembed.text.prompts import BatchRow, Prompt, Prompts, split_row
from unembed.text.tokenizer import Tokenizer

if TYPE_CHECKING:
    from llguidance import LLTokenizer

    from unembed.analysis.inspection import Inspection
    from unembed.analysis.requests import ScoreRequests
    from unembed.analysis.scoring import Progress, Ranking, Score
    from unembed.analysis.tree import Tree

Ready: TypeAlias = Callable[[], bool]


def _seed(settings: Settings) -> int:
    return int.from_bytes(os.urandom(4)) if settings.seed is None else settings.seed


def _each(rows: Iterable[BatchRow]) -> Iterator[BatchRow]:
    if isinstance(rows, str):
        raise InputError("A batch is a list of rows, not one string.")
    return iter(rows)


class Model:
    """A model, whose weights load at first use. Several threads may call it at once."""

    def __init__(self, name: str | os.PathLike[str] | None = None, runtime: Runtime | None = None) -> None:
        self.runtime = runtime or Runtime()
        self.checkpoint = locate(default_model() if name is None else name)
        self.name = self.checkpoint.name
        self.tokenizer = Tokenizer(self.checkpoint)
        self.defaults = model_defaults(self.checkpoint.generation_config)
        self.prompts = Prompts(self.checkpoint, self.tokenizer)

    @lazy
    def backend(self) -> Backend:
        def sample() -> list[int]:
            text = Path(__file__).with_name("calibration.txt").read_text(encoding="utf-8")
            return [token for token in self.tokenizer.inner.encode(text).ids if token < self.tokenizer.size]

        return open_backend(self.checkpoint, self.runtime, sample)

    @lazy
    def _vocabulary(self) -> "LLTokenizer":
        from unembed.decoding.constraint import vocabulary

        return vocabulary(self.tokenizer)

    def _row(self, prompt: Prompt, settings: Settings, seed: int) -> Row:
        encoded, constraint = self.prompts.encode(prompt, back_up=True), None
        if settings.constrained:
            from unembed.decoding.constraint import Constraint, grammar

            constraint = Constraint(grammar(settings, encoded.owes_space), self._vocabulary, self.tokenizer.size)
        return Row(encoded, settings, seed, self.tokenizer, self.checkpoint.spec.context, constraint)

    def stream(self, prompt: Prompt, **options: Unpack[Options]) -> Iterator[Step | Generation]:
        """A Step for each token as it is drawn, then the Generation."""
        settings = self.defaults.but(options)
        row = self._row(prompt, settings, _seed(settings))
        batch = Batch(self.backend)

        def events() -> Iterator[Step | Generation]:
            batch.add(row)
            while not row.done:
                yield from batch.step()
            yield row.result(self.name, self.runtime.quantize)

        return events()

    def generate(self, prompt: Prompt, **options: Unpack[Options]) -> Generation:
        """Continue a text, or answer a list of chat messages."""
        return next(event for event in self.stream(prompt, **options) if isinstance(event, Generation))

    def generate_batch(
        self, rows: Iterable[BatchRow], *, ready: Ready = lambda: True, **options: Unpack[Options]
    ) -> Iterator[Generation | UnembedError]:
        """A result for each row, in order; a bad row's is its error.

        A row is a prompt, or a mapping with `prompt` or `messages` and settings of its own. Row i uses seed + i.
        If rows arrive slowly, `ready` should say whether the next has, so that earlier ones needn't wait for it.
        """
        shared = self.defaults.but(options)
        seed = _seed(shared)
        self._row("a", shared, seed)  # a bad shared setting is the caller's error, not each row's

        def start(index: int, row: BatchRow) -> Row | UnembedError:
            try:
                prompt, own = split_row(row)
                settings = shared.but(own) if own else shared
                return self._row(
                    prompt, settings, (seed + index) % 2**64 if own.get("seed") is None else _seed(settings)
                )
            except UnembedError as error:
                return error

        return (
            row if isinstance(row, UnembedError) else row.error or row.result(self.name, self.runtime.quantize)
            for row in run_in_order(Batch(self.backend), (start(*pair) for pair in enumerate(_each(rows))), ready)
        )

    def inspect(
        self,
        prompt: Prompt,
        *,
        tokens: Sequence[str] = (),
        positions: Literal["last", "all"] = "last",
        layers: bool = False,
        explain: bool = False,
        **options: Unpack[Options],
    ) -> "Inspection":
        """The `top` candidates (10; 0 is all) after a prompt.

        Sampler settings add each candidate's probability after them. Those not given keep generate's defaults.
        """
        from unembed.analysis.inspection import Inspector, Question

        if positions not in ("last", "all"):
            raise InputError(f"positions must be last or all, not {positions!r}.")
        top, named = options.pop("top", 10), [tokens] if isinstance(tokens, str) else list(tokens)
        check_range("top", top)
        question = Question(
            top, named, positions == "all", layers, explain, self.defaults.but(options) if options else None
        )
        ids = self.prompts.encode(prompt).ids
        return Inspector(self.backend, self.tokenizer, ids, question).run(self.name, self.runtime.quantize)

    def project(self, hidden: Floats) -> Floats:
        """The logits of final hidden states: (rows, width) to (rows, vocabulary)."""
        if hidden.ndim != 2 or hidden.shape[1] != self.checkpoint.spec.width or not len(hidden):
            raise InputError(f"Hidden states must have shape (rows, {self.checkpoint.spec.width}), not {hidden.shape}.")
        return self.backend.project(hidden)

    def _scoring(self, top: int, window: int | None, stride: int | None) -> "ScoreRequests":
        from unembed.analysis.requests import ScoreRequests
        from unembed.analysis.scoring import Scorer

        check_range("top", top)
        scorer = Scorer(self.backend, self.tokenizer, top, window, stride)
        return ScoreRequests(self.name, self.runtime.quantize, self.prompts, self.tokenizer, scorer)

    def score(
        self,
        text: str,
        *,
        context: Prompt | None = None,
        top: int = 0,
        window: int | None = None,
        stride: int | None = None,
        progress: "Progress | None" = None,
    ) -> "Score":
        """How likely a text is, after a context or else from the start."""
        return self._scoring(top, window, stride).score(text, context, progress)

    def rank(
        self,
        context: Prompt,
        choices: Sequence[str],
        *,
        top: int = 0,
        window: int | None = None,
        stride: int | None = None,
    ) -> "Ranking":
        """Which of several continuations is most likely."""
        return self._scoring(top, window, stride).rank(context, choices)

    def score_batch(
        self,
        rows: Iterable[BatchRow],
        *,
        ready: Ready = lambda: True,
        context: Prompt | None = None,
        choice: Sequence[str] = (),
        top: int = 0,
        window: int | None = None,
        stride: int | None = None,
    ) -> Iterator["Score | Ranking | UnembedError"]:
        """A Score for each row, or a Ranking where there are choices, as in generate_batch.

        A row is a text, or a mapping with `text` (or `prompt`, or `messages`), and its own `context` or `choice`.
        """
        scoring = self._scoring(top, window, stride)
        scoring.check_choices(choice)
        return scoring.batch(_each(rows), ready, context, choice)

    def explore(self, prompt: Prompt, **options: Unpack[Options]) -> "Tree":
        """A walk through the continuations of a prompt, for one thread."""
        from unembed.analysis.tree import Tree

        settings, encoded = self.defaults.but(options), self.prompts.encode(prompt, back_up=True)
        return Tree(self.backend, self.tokenizer, encoded, settings, _seed(settings))


def load(
    name: str | os.PathLike[str] | None = None,
    *,
    backend: BackendName = "auto",
    device: str = "cpu",
    threads: int | None = None,
    quantize: Quantization = "none",
    compile: bool = False,
) -> Model:
    """Load a folder, a name under checkpoints/, an alias or a Hub id, fetching and preparing it if need be."""
    model = Model(name, Runtime(backend, device, threads, quantize, compile))
    _ = model.backend
    return model

"""How likely the model finds given text."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from itertools import chain

import numpy as np

from unembed.arrays import Floats
from unembed.backends.base import MAX_ROWS, Backend, Feed
from unembed.backends.pages import WORTH_SHARING, Sequence, common_length
from unembed.decoding.distribution import Candidate, Distribution
from unembed.errors import InputError
from unembed.text.tokenizer import Tokenizer

_HEAD_ROWS = 36  # rows of logits held at once
Progress = Callable[[int, int], None]  # tokens scored, and tokens to score


@dataclass(slots=True)
class ScoredToken(Candidate):
    rank: int
    top_logprobs: list[Candidate]


@dataclass(slots=True)
class Score:
    model: str
    quantize: str
    logprob: float
    perplexity: float
    bits_per_byte: float
    tokens: list[ScoredToken]


@dataclass(slots=True)
class Choice:
    text: str
    logprob: float
    prob: float  # its share among the choices
    tokens: list[ScoredToken]


@dataclass(slots=True)
class Ranking:
    model: str
    quantize: str
    best: str
    choices: list[Choice]  # in the order given


def distributions(backend: Backend, tokenizer: Tokenizer, hidden: Floats) -> Iterator[Distribution]:
    """The distribution that follows each hidden state, without holding all their logits."""
    for start in range(0, len(hidden), _HEAD_ROWS):
        for logits in backend.project(hidden[start : start + _HEAD_ROWS]):
            yield Distribution(logits, tokenizer)


def summarize(model: str, quantize: str, tokens: list[ScoredToken], size: int) -> Score:
    """`size` is the text's length in bytes."""
    logprob = math.fsum(token.logprob for token in tokens)
    perplexity = math.exp(min(-logprob / len(tokens), 700))
    return Score(model, quantize, logprob, perplexity, -logprob / math.log(2) / size, tokens)


def rank_choices(model: str, quantize: str, texts: list[str], scored: list[list[ScoredToken]]) -> Ranking:
    logprobs = [math.fsum(token.logprob for token in tokens) for tokens in scored]
    weights = [math.exp(logprob - max(logprobs)) for logprob in logprobs]
    shares = [weight / sum(weights) for weight in weights]
    choices = [Choice(*fields) for fields in zip(texts, logprobs, shares, scored, strict=True)]
    return Ranking(model, quantize, texts[logprobs.index(max(logprobs))], choices)


@dataclass(eq=False)
class _Window:
    """Tokens that are read together, of which those from `first` on are scored."""

    ids: list[int]
    first: int
    sequence: Sequence = field(default_factory=Sequence)
    scored: list[ScoredToken] = field(default_factory=list)

    def reusable(self, other: "_Window") -> int:
        """How many tokens at the start of this window the other has already dealt with."""
        shared = min(common_length(self.ids, other.ids), len(self.ids) - 1)
        return shared if other.first <= self.first else min(shared, self.first)


class Scorer:
    """Scores texts a window at a time. Short ones share passes, and a shared start is computed once."""

    def __init__(
        self, backend: Backend, tokenizer: Tokenizer, top: int, window: int | None, stride: int | None
    ) -> None:
        self._backend, self._tokenizer, self._top = backend, tokenizer, top
        self._window = backend.spec.context if window is None else window
        if not isinstance(self._window, int | np.integer) or not 2 <= self._window <= backend.spec.context:
            raise InputError(f"--window must be from 2 to the model's context of {backend.spec.context} tokens.")
        self._stride = self._window // 2 if stride is None else stride
        if not isinstance(self._stride, int | np.integer) or not 1 <= self._stride <= self._window:
            raise InputError(f"--stride must be from 1 to the window of {self._window} tokens.")
        self._stride = min(self._stride, self._window - 1)  # every token needs one before it
        self._queue: list[tuple[_Window, Feed, list[int]]] = []
        self._finished = _Window([], 0)

    def _windows(self, context: list[int], text: list[int]) -> Iterator[_Window]:
        ids, done = context + text, len(context)
        for begin in range(0, len(ids), self._stride):
            end = min(begin + self._window, len(ids))
            if end > done:
                yield _Window(ids[begin:end], done - begin)
                done = end

    def score(
        self, jobs: list[tuple[list[int], list[int]]], progress: Progress | None = None
    ) -> list[list[ScoredToken]]:
        """The tokens of each (context, text), scored."""
        results: list[list[list[ScoredToken]]] = [[] for _ in jobs]
        total, done = sum(len(text) for _, text in jobs), 0
        for parts, job in zip(results, jobs, strict=True):
            for window in self._windows(*job):
                parts.append(window.scored)
                for _ in self._enqueue(window):
                    if progress:
                        progress(done + len(window.scored), total)
                done += len(window.ids) - window.first
        self._flush()
        return [list(chain.from_iterable(parts)) for parts in results]

    def _enqueue(self, window: _Window) -> Iterator[None]:
        """Queue a window's passes, yielding whenever some have run."""
        if self._queue and window.reusable(self._queue[-1][0]) >= window.reusable(self._finished) + WORTH_SHARING:
            self._flush()
        donor = self._finished
        if (shared := window.reusable(donor)) >= WORTH_SHARING:
            window.sequence = donor.sequence.fork(shared - 1)
            if shared > window.first:
                window.scored += donor.scored[window.first - donor.first : shared - donor.first]
        elif len(window.ids) > MAX_ROWS:
            self._flush()
            self._finished = donor = _Window([], 0)  # frees its pages for this one
        for start in range(len(window.sequence), len(window.ids) - 1, MAX_ROWS):
            end = min(start + MAX_ROWS, len(window.ids) - 1)
            targets = window.ids[max(start + 1, window.first) : end + 1]
            self._queue.append((window, Feed(window.sequence, window.ids[start:end], len(targets)), targets))
            if sum(len(feed.tokens) for _, feed, _ in self._queue) >= MAX_ROWS:
                self._flush()
                yield

    def _flush(self) -> None:
        queue, self._queue = self._queue, []
        if not queue:
            return
        following = distributions(self._backend, self._tokenizer, self._backend.forward([feed for _, feed, _ in queue]))
        for window, _, targets in queue:
            for target, model in zip(targets, following, strict=False):
                found = model.candidate(target)
                record = ScoredToken(
                    target, found.token, found.bytes, found.logprob, model.rank(target), model.top(self._top)
                )
                window.scored.append(record)
        self._finished = queue[-1][0]

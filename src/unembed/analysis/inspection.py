"""The distributions a prompt leads to: at its end or at every position, at the output or at every layer."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np

from unembed.analysis.explanation import Explanation, explain, residuals
from unembed.analysis.scoring import distributions
from unembed.arrays import Floats
from unembed.backends.base import MAX_ROWS, Backend, Feed
from unembed.backends.pages import Sequence
from unembed.decoding.distribution import Candidate, Distribution
from unembed.decoding.sampler import Sampler, Shaped
from unembed.decoding.settings import Settings
from unembed.errors import InputError
from unembed.text.tokenizer import Tokenizer

MAX_CANDIDATES = 1_000_000
_PRODUCTS_SHOWN = 5


@dataclass(slots=True)
class Prediction(Candidate):
    logit: float
    rank: int
    sample_prob: float | None = None  # after the sampler's settings, if any were given
    cut_by: str | None = None


@dataclass(slots=True)
class Named:
    """Text that was asked about. Each piece is predicted after the ones before it."""

    text: str
    logprob: float
    prob: float
    pieces: list[Prediction]


@dataclass(slots=True)
class LayerView:
    layer: int
    entropy: float
    top_logprobs: list[Prediction]
    named: list[Prediction]  # the first piece of each named text


@dataclass(slots=True)
class Position:
    """What the model expects after the prompt's token at this position."""

    position: int
    entropy: float
    top_logprobs: list[Prediction]
    next: Prediction | None  # the prompt's own next token
    named: list[Prediction]
    layers: list[LayerView] | None = None


@dataclass(slots=True)
class Inspection:
    model: str
    quantize: str
    prompt_ids: list[int]
    prompt_tokens: list[str]
    vocab_size: int
    positions: list[Position]
    named: list[Named]
    explanation: Explanation | None
    hidden: Floats = field(repr=False)  # (positions, width)
    layer_hidden: Floats | None = field(repr=False)  # (positions, layers + 1, width), each after the final norm


@dataclass(frozen=True)
class Question:
    top: int  # 0 is all
    named: list[str]
    every_position: bool
    layers: bool
    explain: bool
    sampling: Settings | None


def predict(model: Distribution, found: Candidate, shaped: Shaped | None = None, rank: int | None = None) -> Prediction:
    token = found.id
    after = (math.exp(shaped.logprob(token)), shaped.cut_by(token)) if shaped else ()
    logit = float(model.logits[token])
    return Prediction(token, found.token, found.bytes, found.logprob, logit, rank or model.rank(token), *after)


def top_predictions(model: Distribution, count: int, shaped: Shaped | None = None) -> list[Prediction]:
    return [predict(model, found, shaped, rank) for rank, found in enumerate(model.top(count), 1)]


class Inspector:
    def __init__(self, backend: Backend, tokenizer: Tokenizer, ids: list[int], question: Question) -> None:
        self._backend, self._tokenizer, self._ids, self._question = backend, tokenizer, ids, question
        self._top = min(question.top or backend.spec.vocab, backend.spec.vocab)
        self._first = 0 if question.every_position else len(ids) - 1
        self._sampler = question.sampling and Sampler(question.sampling, tokenizer, len(ids))
        self._named = [tokenizer.encode_continuation(text) for text in question.named]
        self._sequence = Sequence()
        if not all(self._named):
            raise InputError("--token needs some text.")
        if len(ids) + max(map(len, self._named), default=1) - 1 > backend.spec.context:
            raise InputError(f"The prompt and --token together overflow the context of {backend.spec.context} tokens.")
        count = self._top * (len(ids) - self._first) * (len(backend.spec.layers) + 2 if question.layers else 1)
        if count > MAX_CANDIDATES:
            raise InputError(
                f"That is {count:,} candidates, and the limit is {MAX_CANDIDATES:,}. "
                "Lower --top, and --save a .safetensors file for all the logits."
            )

    def _states(self) -> Iterator[tuple[Floats, Floats | None]]:
        """For each position asked about, its hidden states (the final one last) and the parts they come from."""
        deep = self._question.layers or self._question.explain
        for start in range(0, len(self._ids), MAX_ROWS):
            tokens = self._ids[start : start + MAX_ROWS]
            wanted = max(0, start + len(tokens) - max(start, self._first))
            for row in self._backend.forward([Feed(self._sequence, tokens, wanted)], parts=deep):
                if deep:
                    yield self._backend.normalize(residuals(row)[0 if self._question.layers else -1 :]), row
                else:
                    yield row[None], None

    def _position(self, position: int, models: list[Distribution]) -> Position:
        def named(model: Distribution, shaped: Shaped | None = None) -> list[Prediction]:
            return [predict(model, model.candidate(i), shaped) for i in dict.fromkeys(ids[0] for ids in self._named)]

        model = models[-1]
        shaped = self._sampler.shape(model.logits, self._ids[: position + 1]) if self._sampler else None
        actual = [predict(model, model.candidate(i), shaped) for i in self._ids[position + 1 : position + 2]]
        top = top_predictions(model, self._top, shaped)
        result = Position(position, model.entropy, top, actual[0] if actual else None, named(model, shaped))
        if self._question.layers:
            result.layers = [
                LayerView(i, m.entropy, top_predictions(m, self._top), named(m)) for i, m in enumerate(models)
            ]
        return result

    def _follow(self, text: str, ids: list[int], last: Position) -> Named:
        pieces = [found for found in last.named if found.id == ids[0]]
        if ids[1:]:
            hidden = self._backend.forward([Feed(self._sequence.fork(len(self._ids)), ids[:-1], len(ids) - 1)])
            following = distributions(self._backend, self._tokenizer, hidden)
            pieces += [predict(model, model.candidate(i)) for i, model in zip(ids[1:], following, strict=True)]
        logprob = math.fsum(piece.logprob for piece in pieces)
        return Named(text, logprob, math.exp(logprob), pieces)

    def run(self, model: str, quantize: str) -> Inspection:
        rows, parts = [], None
        for row, parts in self._states():  # noqa: B007 (the last position's parts are the ones explained)
            rows.append(row)
        states = np.stack(rows)
        models = distributions(self._backend, self._tokenizer, states.reshape(-1, states.shape[-1]))
        positions = [self._position(self._first + i, [next(models) for _ in row]) for i, row in enumerate(states)]
        last, explanation = positions[-1], None
        if self._question.explain and parts is not None:
            shown = [found.id for found in last.top_logprobs[:_PRODUCTS_SHOWN]]
            followed = [ids[0] for ids in self._named] or shown[:1]
            explanation = explain(self._backend, self._tokenizer, parts, self._ids[-1], shown, followed)
        return Inspection(
            model=model,
            quantize=quantize,
            prompt_ids=self._ids,
            prompt_tokens=[self._tokenizer.piece(token)[0] for token in self._ids],
            vocab_size=self._backend.spec.vocab,
            positions=positions,
            named=[self._follow(text, ids, last) for text, ids in zip(self._question.named, self._named, strict=True)],
            explanation=explanation,
            hidden=states[:, -1],
            layer_hidden=states if self._question.layers else None,
        )

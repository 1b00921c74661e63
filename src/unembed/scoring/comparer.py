"""Runs `Model.compare`: two models over the same tokens. Each has its own engine, so they take turns."""

import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np

from unembed.backends.base import MAX_ROWS
from unembed.batch.rows import ParsedRow
from unembed.decoding.distribution import Distribution
from unembed.engine.requests import MAX_LOGIT_ROWS, ForwardRequest, forward_together, project
from unembed.errors import InputError, UnembedError
from unembed.loaded_model import LoadedModel
from unembed.results.comparison import ComparedToken, Comparison
from unembed.results.scores import perplexity
from unembed.scoring.passages import Passage, PassageEncoder, is_empty, shown_context
from unembed.scoring.windows import Window, Windowing
from unembed.settings.call import COMPARING, Settings, checked, overridden

ROW_SETTINGS = [*COMPARING, "context"]
_MAX_GROUP_TEXTS = 72


@dataclass
class _Text:
    """A text to compare, with the tokens that are done so far."""

    passage: Passage
    windowing: Windowing
    top: int
    context: str
    tokens: list[ComparedToken] = field(default_factory=list)

    @property
    def is_one_window(self) -> bool:
        return self.windowing.holds(self.passage)


def _shared_vocab_size(first: LoadedModel, second: LoadedModel) -> int:
    """Count the ids that both models have. One may have added tokens, or rows that only pad its embedding."""
    one, other = first.tokenizer, second.tokenizer
    size = min(one.size, other.size)
    renamed = (i for i in range(size) if one.inner.id_to_token(i) != other.inner.id_to_token(i))
    # A GGUF file may spell a token differently, as with spaces in the place of Gemma's `▁▁`.
    token = next((i for i in renamed if one.piece(i).bytes != other.piece(i).bytes), None)
    if token is None:
        return size if one.size != other.size else min(model.checkpoint.spec.vocab for model in (first, second))
    why = f"token {token} is {one.piece(token).text!r} in one and {other.piece(token).text!r} in the other"
    raise InputError(
        f"{first.name} and {second.name} have different vocabularies ({why}), so their tokens can't "
        "be compared. Score the text with each, and compare bits per byte."
    )


class Comparer:
    """Compares texts on two models, which must share a vocabulary."""

    def __init__(
        self,
        first: LoadedModel,
        second: LoadedModel,
        window: int | None,
        stride: int | None,
        settings: Mapping[str, Any],
    ) -> None:
        if not isinstance(second, LoadedModel):
            raise InputError(
                f"The model to compare with must come from unembed.load, not be a {type(second).__name__}."
            )
        self._vocab_size = _shared_vocab_size(first, second)
        self._models = first, second
        self._tokenizer = first.tokenizer
        self._windowing_for = partial(Windowing.choose, window, stride, min(first.max_positions, second.max_positions))
        self._windowing_for([])  # This rejects a bad window or stride before any text is read.
        self._given = checked(settings, COMPARING)

    def text(self, text: object, context: object, own: Mapping[str, Any]) -> _Text:
        """Encode a text with the first model's tokenizer, and with the second's chat template if only it has one."""
        settings = replace(Settings(top=3), **overridden(self._given, checked(own)))
        first, second = (model.prompts for model in self._models)
        parts = [text] if is_empty(context) else [text, context]
        is_chat = any(isinstance(first.parse(part, settings), list) for part in parts)
        prompts = second if is_chat and not first.has_chat_template and second.has_chat_template else first
        passage = PassageEncoder(prompts, settings).of_text(text, context)
        if (token := max(passage.context + passage.ids)) >= self._vocab_size:
            name = prompts.tokenizer.piece(token).text
            raise InputError(f"Only one of the models has the token {name!r}, so they can't both read this text.")
        return _Text(passage, self._windowing_for([passage]), settings.top, shown_context(context, settings))

    def row(self, row: ParsedRow, context: object) -> _Text:
        return self.text(row.prompt, row.settings.pop("context", context), row.settings)

    def _run(self, windows: list[tuple[_Text, Window]]) -> None:
        requests = [ForwardRequest(ids[:-1], len(ids) - first, cacheable=False) for _, (ids, first) in windows]
        targets = [(text, ids[i - 1], ids[i]) for text, (ids, first) in windows for i in range(first, len(ids))]
        engines = [model.engine for model in self._models]
        tokenizers = [model.tokenizer for model in self._models]
        hidden = [np.concatenate([one.hidden for one in engine.run(forward_together(requests))]) for engine in engines]
        for start in range(0, len(targets), MAX_LOGIT_ROWS):
            rows = slice(start, start + MAX_LOGIT_ROWS)
            logits = [engine.run(project(states[rows])) for engine, states in zip(engines, hidden, strict=True)]
            for (text, previous, token), *pair in zip(targets[rows], *logits, strict=True):
                first, second = map(Distribution, pair, tokenizers, strict=True)
                compared = ComparedToken(
                    id=token,
                    token=self._tokenizer.piece(token).text,
                    bytes=self._tokenizer.token_bytes.bytes_after(previous, token),
                    logprobs=[first.logprob(token), second.logprob(token)],
                    kl=first.divergence(second, self._vocab_size),
                    agree=bool(first.logits[: self._vocab_size].argmax() == second.logits[: self._vocab_size].argmax()),
                    top_logprobs=[first.top(text.top), second.top(text.top)],
                )
                text.tokens.append(compared)

    def _result(self, text: _Text) -> Comparison:
        tokens = text.tokens
        logprobs = [math.fsum(token.logprobs[side] for token in tokens) for side in (0, 1)]
        return Comparison(
            models=[model.name for model in self._models],
            quantize=[model.origin.quantize for model in self._models],
            mean_kl=math.fsum(token.kl for token in tokens) / len(tokens),
            agreement=sum(token.agree for token in tokens) / len(tokens),
            logprobs=logprobs,
            perplexities=[perplexity(logprob, len(tokens)) for logprob in logprobs],
            tokens=tokens,
            start_token=text.passage.start_token,
            window=text.windowing.size,
            stride=text.windowing.stride,
            context=text.context,
        )

    def compare(self, text: _Text, progress: Callable[[int, int], None] | None = None) -> Comparison:
        for window in text.windowing.windows(text.passage):
            self._run([(text, window)])
            if progress:
                progress(len(text.tokens), len(text.passage.ids))
        return self._result(text)

    def _compare_group(self, group: list[_Text | UnembedError]) -> Iterator[Comparison | UnembedError]:
        """Compare texts in order. Those that fit in one window share their forward passes."""
        short = [each for each in group if isinstance(each, _Text) and each.is_one_window]
        if short:
            self._run([(text, window) for text in short for window in text.windowing.windows(text.passage)])
        for each in group:
            if isinstance(each, UnembedError):
                yield each
            else:
                yield self._result(each) if each.is_one_window else self.compare(each)

    def compare_rows(
        self, texts: Iterator[_Text | UnembedError], ready: Callable[[], bool]
    ) -> Iterator[Comparison | UnembedError]:
        """Compare a batch in groups. A group ends early if `ready` says that the next row hasn't arrived."""
        group: list[_Text | UnembedError] = []
        tokens = 0
        for text in texts:
            group.append(text)
            if isinstance(text, _Text):
                tokens += len(text.passage.context) + len(text.passage.ids)
            if tokens >= 2 * MAX_ROWS or len(group) == _MAX_GROUP_TEXTS or not ready():
                yield from self._compare_group(group)
                group = []
                tokens = 0
        yield from self._compare_group(group)

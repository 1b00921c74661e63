"""Scoring in terms of text: where a context ends and its continuation begins, and batches of such requests."""

import logging
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice

from unembed.analysis.scoring import Progress, Ranking, Score, ScoredToken, Scorer, rank_choices, summarize
from unembed.backends.base import MAX_ROWS
from unembed.errors import InputError, UnembedError
from unembed.text.prompts import BatchRow, Prompt, Prompts, check_text, split_row
from unembed.text.tokenizer import Tokenizer

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class _Request:
    texts: list[str]
    sizes: list[int]
    jobs: list[tuple[list[int], list[int]]]
    is_choice: bool


@dataclass(frozen=True)
class ScoreRequests:
    model: str
    quantize: str
    prompts: Prompts
    tokenizer: Tokenizer
    scorer: Scorer

    def _request(self, context: Prompt | None, texts: Sequence[str], is_choice: bool) -> _Request:
        """The context and each text are tokenised apart, but a space that ends the context moves to the text."""
        if isinstance(texts, str) or not isinstance(texts, Sequence) or not texts:
            raise InputError("The choices must be a list of strings.")
        if not all(map(check_text, texts)):
            raise InputError(f"There is nothing to score: {'a choice' if is_choice else 'the text'} is empty.")
        scored = list(texts)
        if context:
            _, before, owes_space = self.prompts.encode(context, back_up=True, must_fit=False)
            if owes_space and all(text.startswith(" ") for text in texts):
                log.warning("The context ends in a space and the text starts with one, so two spaces are scored.")
            scored = [" " * owes_space + text for text in texts]
            jobs = [(before, self.tokenizer.encode_continuation(text)) for text in scored]
        else:
            start = self.tokenizer.start_id
            scored = [text.removeprefix(self.tokenizer.piece(start)[0]) or text for text in texts]  # only one BOS
            jobs = [([start], self.tokenizer.encode(text)) for text in scored]
        if not all(ids for _, ids in jobs):
            raise InputError("There is nothing to score: the tokenizer drops the whole text.")
        return _Request(list(texts), [len(text.encode()) for text in scored], jobs, is_choice)

    def _result(self, request: _Request, scored: list[list[ScoredToken]]) -> Score | Ranking:
        if request.is_choice:
            return rank_choices(self.model, self.quantize, request.texts, scored)
        return summarize(self.model, self.quantize, scored[0], request.sizes[0])

    def score(self, text: str, context: Prompt | None, progress: Progress | None) -> Score:
        request = self._request(context, [text], is_choice=False)
        return summarize(self.model, self.quantize, self.scorer.score(request.jobs, progress)[0], request.sizes[0])

    def rank(self, context: Prompt, choices: Sequence[str]) -> Ranking:
        request = self._request(context, choices, is_choice=True)
        return rank_choices(self.model, self.quantize, request.texts, self.scorer.score(request.jobs))

    def _row(self, row: BatchRow, context: Prompt | None, choice: Sequence[str]) -> _Request | UnembedError:
        try:
            text, own = split_row(row, ("text", "prompt", "messages"))
            context, choice = own.pop("context", context), own.pop("choice", choice)
            if own:
                raise InputError(f"No setting {next(iter(own))!r}. A row to score can have `context` and `choice`.")
            if choice:
                return self._request(joined(context, text), choice, is_choice=True)
            if isinstance(text, str):
                return self._request(context, [text], is_choice=False)
            if not isinstance(text, list) or len(text) < 2 or not isinstance(text[-1], dict):
                raise InputError("To score `messages`, end them with the answer to score, or give choices.")
            return self._request(text[:-1], [text[-1].get("content", "")], is_choice=False)
        except UnembedError as error:
            return error

    def check_choices(self, choices: Sequence[str]) -> None:
        if choices:
            self._request(None, choices, is_choice=True)

    def batch(
        self, rows: Iterator[BatchRow], ready: Callable[[], bool], context: Prompt | None, choice: Sequence[str]
    ) -> Iterator[Score | Ranking | UnembedError]:
        for first in rows:
            group, size = [], 0
            row: BatchRow | None = first
            while row is not None:
                group.append(request := self._row(row, context, choice))
                size += sum(len(ids) for _, ids in request.jobs) if isinstance(request, _Request) else 1
                row = next(rows, None) if size < 2 * MAX_ROWS and ready() else None
            jobs = [job for request in group if isinstance(request, _Request) for job in request.jobs]
            scored = iter(self.scorer.score(jobs))
            for request in group:
                if isinstance(request, _Request):
                    yield self._result(request, list(islice(scored, len(request.jobs))))
                else:
                    yield request


def joined(context: Prompt | None, text: Prompt) -> Prompt:
    """With choices, the text is the context, and a context given as well goes before it."""
    if not context:
        return text
    if not isinstance(context, str) or not isinstance(text, str):
        raise InputError("With choices, a context and a text must both be plain text.")
    return context + text

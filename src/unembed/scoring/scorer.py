"""Runs `Model.score`, `Model.rank` and `Model.score_batch`: checks their input, and builds their results."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from unembed.backends.base import Backend
from unembed.backends.edits import Edit
from unembed.batch.rows import ParsedRow
from unembed.batch.tables import normalize_name
from unembed.engine.requests import ForwardRequest, Work, edited, forward
from unembed.errors import InputError, SettingError
from unembed.interventions import edits_for
from unembed.prompts import PromptEncoder
from unembed.results.base import Origin
from unembed.results.scores import Choice, Ranking, Score, ScoredToken, perplexity
from unembed.scoring.answers import right_choice
from unembed.scoring.passages import Passage, PassageEncoder, is_empty, shown_context
from unembed.scoring.token_scorer import TokenScorer
from unembed.scoring.windows import Windowing
from unembed.scoring.words import TokenSets, WordScorer, WordSpan, word_spans
from unembed.settings.call import SCORING, SETTINGS, Settings, checked, overridden

ROW_SETTINGS = [*SCORING, "context", "choice"]


@dataclass(frozen=True)
class ScoringConfig:
    window: int | None
    stride: int | None
    given: dict[str, Any]  # checked settings
    by: str = "token"
    normalize: str | None = None

    def __post_init__(self) -> None:
        if self.by not in ("token", "word"):
            raise SettingError(f"`by` must be token or word, not {self.by!r}.")
        if self.normalize not in (None, "tokens", "bytes"):
            raise SettingError(f"`normalize` must be tokens or bytes, not {self.normalize!r}.")

    @property
    def settings(self) -> Settings:
        return replace(Settings(top=0), **self.given)


def context_for_choices(context: Any, text: Any) -> Any:
    """Return what choices are scored after: the text, with any context before it."""
    if is_empty(context):
        return text
    if not isinstance(context, str) or not isinstance(text, str):
        raise InputError("With choices, a context and a text must both be plain text.")
    return context + text


def _answer_in(fields: Mapping[Any, Any]) -> object:
    """Find the `answer` among a row's own fields. An empty cell counts as none."""
    answer = next((value for key, value in fields.items() if normalize_name(str(key)) == "answer"), None)
    return None if isinstance(answer, str) and not answer.strip() else answer


def _total_logprob(tokens: list[ScoredToken]) -> float:
    return math.fsum(token.logprob for token in tokens)


def _copy_logprobs_before(after: list[ScoredToken], before: list[ScoredToken]) -> None:
    for token, unedited in zip(after, before, strict=True):
        token.logprob_before = unedited.logprob


class Scorer:
    """Makes scoring work for one model's engine. Bad input is rejected at the call, before any work runs."""

    def __init__(self, prompts: PromptEncoder, backend: Backend, max_positions: int, origin: Origin) -> None:
        self._prompts = prompts
        self._backend = backend
        self._max_positions = max_positions
        self._origin = origin
        self._passages = PassageEncoder(prompts)
        self._token_sets = TokenSets(prompts.tokenizer)
        self._scorer = TokenScorer(prompts.tokenizer)

    def options(
        self, window: int | None, stride: int | None, settings: Mapping[str, Any], **more: Any
    ) -> ScoringConfig:
        Windowing.choose(window, stride, self._max_positions)
        return ScoringConfig(window, stride, checked(settings, SCORING), **more)

    def _edits(self, settings: Settings) -> tuple[Edit, ...]:
        edits = edits_for(settings, self._backend)
        if any(edit.values.ndim > 1 for edit in edits):
            raise SettingError("In scoring, `replace` and `steer` take one vector for each site, not one per position.")
        return edits

    def _score(
        self, passage: Passage, windowing: Windowing, spans: list[WordSpan] | None, progress: bool, top: int
    ) -> Work[Score]:
        words = WordScorer(self._token_sets, passage, spans) if spans else None
        # The last word's surprisal needs the distribution after it, which a dummy token brings.
        extended = replace(passage, ids=[*passage.ids, 0]) if words else passage
        [tokens] = yield from self._scorer.score([extended], windowing, top, progress, words.observe if words else None)
        del tokens[len(passage.ids) :]
        logprob = _total_logprob(tokens)
        return Score(
            *self._origin,
            logprob=logprob,
            perplexity=perplexity(logprob, len(tokens)),
            bits_per_byte=-logprob / math.log(2) / passage.byte_count,
            tokens=tokens,
            start_token=passage.start_token,
            window=windowing.size,
            stride=windowing.stride,
            words=words.words(tokens) if words else None,
        )

    def score(self, text: object, context: object, options: ScoringConfig, progress: bool = False) -> Work[Score]:
        if options.normalize:
            raise SettingError("`normalize` ranks choices, so it needs `choice`.")
        settings = options.settings
        passage = self._passages.of_text(text, context, settings)
        windowing = Windowing.choose(options.window, options.stride, self._max_positions, [passage])
        edits = self._edits(settings)
        spans = word_spans(self._prompts.tokenizer, passage.text, passage.own_ids) if options.by == "word" else None
        scoring = partial(self._score, passage, windowing, spans, progress)

        def work() -> Work[Score]:
            result = yield from edited(scoring(top=settings.top), edits)
            if edits:
                before = yield from scoring(top=0)
                _copy_logprobs_before(result.tokens, before.tokens)
                for word, unedited in zip(result.words or (), before.words or (), strict=True):
                    word.surprisal_before = unedited.surprisal
                result.interventions = settings.interventions
                result.logprob_before = before.logprob
                result.perplexity_before = before.perplexity
            result.context = shown_context(context, settings)
            return result

        return work()

    def _rank(
        self, texts: Sequence[str], passages: list[Passage], windowing: Windowing, top: int, normalize: str | None
    ) -> Work[Ranking]:
        if len(passages) > 1 and windowing.holds(passages[0]):
            yield from forward(ForwardRequest(passages[0].context))  # so that every choice hits the prefix cache
        scored = yield from self._scorer.score(passages, windowing, top, progress=False)
        choices = [Choice(text, _total_logprob(each), 0.0, each) for text, each in zip(texts, scored, strict=True)]
        if normalize:
            for choice in choices:
                length = len(choice.tokens) if normalize == "tokens" else len(choice.text.encode())
                choice.normalized = choice.logprob / length
        best = max(choices, key=lambda choice: choice.ranking_score)
        total = sum(math.exp(choice.ranking_score - best.ranking_score) for choice in choices)
        for choice in choices:
            choice.prob = math.exp(choice.ranking_score - best.ranking_score) / total
        start_token = passages[0].start_token
        return Ranking(*self._origin, best.text, choices, start_token, windowing.size, windowing.stride, normalize)

    def rank(
        self,
        context: object,
        choices: object,
        options: ScoringConfig,
        answer: object = None,
        digits_may_count: bool = False,
    ) -> Work[Ranking]:
        if options.by == "word":
            raise SettingError("`by` word splits a text's score, so it can't be combined with `choice`.")
        texts = () if isinstance(choices, str) else SETTINGS["choice"].check(choices)
        if not texts:
            raise InputError("The choices must be a list of strings.")
        right = None if answer is None else right_choice(answer, texts, digits_may_count)
        settings = options.settings
        passages = self._passages.of_choices(texts, context, settings)
        windowing = Windowing.choose(options.window, options.stride, self._max_positions, passages)
        edits = self._edits(settings)
        ranking = partial(self._rank, texts, passages, windowing, settings.top, options.normalize)

        def work() -> Work[Ranking]:
            result = yield from edited(ranking(), edits)
            if edits:
                before = yield from ranking()
                for choice, unedited in zip(result.choices, before.choices, strict=True):
                    _copy_logprobs_before(choice.tokens, unedited.tokens)
                    choice.logprob_before = unedited.logprob
                    choice.prob_before = unedited.prob
                result.interventions = settings.interventions
                result.best_before = before.best
            if right is not None:
                result.answer = right
                result.correct = result.best == right
            return result

        return work()

    def row_starter(
        self, context: object, choice: object, options: ScoringConfig
    ) -> Callable[[int, ParsedRow], Work[Score | Ranking]]:
        """Return the function that makes the work for each row of a batch."""
        shared_choices = () if choice is None else SETTINGS["choice"].check(choice)
        self._prompts.placeholder(options.settings)  # a bad shared setting must fail the call, and not each row
        self._edits(options.settings)

        def start(index: int, row: ParsedRow) -> Work[Score | Ranking]:
            own = row.settings
            digits_may_count = row.is_table and "choice" in own
            row_context = own.pop("context", context)
            choices = SETTINGS["choice"].check(own.pop("choice", shared_choices))
            row_options = replace(options, given=overridden(options.given, checked(own)))
            if choices:
                question = context_for_choices(row_context, row.prompt)
                return self.rank(question, choices, row_options, _answer_in(row.fields), digits_may_count)
            return self.score(row.prompt, row_context, row_options)

        return start

    def prompt_tokens(self, ids: list[int], top: int) -> Work[list[ScoredToken]]:
        """Score each of a prompt's tokens but the first, after all those before it."""
        if len(ids) == 1:
            return []
        passage = Passage(ids[:1], ids[1:], text="", byte_count=1, start_token=None, window_start=[])
        whole = Windowing.choose(self._max_positions, None, self._max_positions)
        return (yield from self._scorer.score([passage], whole, top, progress=False))[0]

"""Runs `Model.score`, `Model.rank` and `Model.score_batch`: checks their input, and builds their results."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, fields, replace
from typing import Any

from unembed.backends.edits import Edit
from unembed.batch.rows import ParsedRow
from unembed.batch.tables import normalize_name
from unembed.engine.requests import ForwardRequest, Work, edited, forward
from unembed.errors import InputError, SettingError
from unembed.loaded_model import LoadedModel
from unembed.results.scores import Choice, Ranking, Score, ScoredToken, perplexity
from unembed.scoring.answers import right_choice
from unembed.scoring.passages import Passage, PassageEncoder, is_empty, shown_context
from unembed.scoring.regions import MarkedText
from unembed.scoring.token_scorer import TokenScorer
from unembed.scoring.windows import Windowing
from unembed.scoring.words import TokenSets, WordScorer, word_spans
from unembed.settings.call import SCORING, SETTINGS, Settings, checked, overridden
from unembed.settings.declaring import SWITCH, one_of

ROW_SETTINGS = [*SCORING, "context", "choice"]


@dataclass(frozen=True)
class ScoringConfig:
    """Holds the arguments of a scoring call, apart from its texts."""

    window: int | None
    stride: int | None
    given: dict[str, Any]  # checked settings
    by: str = "token"
    regions: str | None = None  # the mark between them
    split_punctuation: bool = False
    normalize: str | None = None

    def __post_init__(self) -> None:
        one_of("token", "word").check("by", self.by)
        if self.split_punctuation is not None:
            SWITCH.check("split_punctuation", self.split_punctuation)
        if self.regions is not None and not (isinstance(self.regions, str) and self.regions.strip(" ")):
            raise SettingError("`regions` must be the mark that stands between them, such as |.")
        if (self.regions or self.split_punctuation) and self.by != "word":
            raise SettingError("`regions` and `split_punctuation` are for words, so add `by` word.")
        if self.normalize is not None:
            one_of("tokens", "bytes").check("normalize", self.normalize)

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


def _answer_in(row_fields: Mapping[Any, Any]) -> object:
    """Find the `answer` among a row's own fields. An empty cell counts as none."""
    answer = next((value for key, value in row_fields.items() if normalize_name(str(key)) == "answer"), None)
    return None if isinstance(answer, str) and not answer.strip() else answer


def _total_logprob(tokens: list[ScoredToken]) -> float:
    return math.fsum(token.logprob for token in tokens)


def _fill_before(result: Any, unedited: Any) -> None:
    """Set each field `x_before` of a result, and of its parts, to the unedited model's `x`."""
    for name in (each.name for each in fields(result)):
        if name.endswith("_before"):
            setattr(result, name, getattr(unedited, name.removesuffix("_before")))
        elif name in ("tokens", "words", "regions", "choices") and getattr(result, name):
            for pair in zip(getattr(result, name), getattr(unedited, name), strict=True):
                _fill_before(*pair)


def _with_vectors(settings: Settings) -> Settings:
    """Reject values that have a row for each position, and take a single row as a vector."""
    if any(values.size > values.shape[-1] for values in (*settings.replace.values(), *settings.steer.values())):
        raise SettingError("In scoring, `replace` and `steer` take one vector for each site, not one per position.")
    return replace(settings, replace={site: values.ravel() for site, values in settings.replace.items()})


def _with_interventions[T: (Score, Ranking)](
    work: Callable[[int], Work[T]], settings: Settings, edits: tuple[Edit, ...]
) -> Work[T]:
    """Run `work(top)` with the edits and, if there are any, again without them, for the result's `_before` fields."""
    result = yield from edited(work(settings.top), edits)
    if edits:
        _fill_before(result, (yield from work(0)))
        result.interventions = settings.interventions
    return result


def _choices(texts: Sequence[str], scored: list[list[ScoredToken]], normalize: str | None) -> list[Choice]:
    """Total each choice's tokens, and share out a probability of 1 among the choices."""
    choices = [Choice(text, _total_logprob(each), 0.0, each) for text, each in zip(texts, scored, strict=True)]
    if normalize:
        for choice in choices:
            length = len(choice.tokens) if normalize == "tokens" else len(choice.text.encode())
            choice.normalized = choice.logprob / length
    peak = max(choice.ranking_score for choice in choices)
    total = sum(math.exp(choice.ranking_score - peak) for choice in choices)
    for choice in choices:
        choice.prob = math.exp(choice.ranking_score - peak) / total
    return choices


class Scorer:
    """Makes scoring work for one model's engine. Bad input is rejected at the call, before any work runs."""

    def __init__(self, model: LoadedModel) -> None:
        # The model holds this scorer, so holding the model in turn would keep its weights after it is deleted.
        self._prompts = model.prompts
        self._intervener = model.intervener
        self._max_positions = model.max_positions
        self._origin = model.origin
        self._token_sets = TokenSets(model.tokenizer)
        self._scorer = TokenScorer(model.tokenizer)

    def options(
        self, window: int | None, stride: int | None, settings: Mapping[str, Any], **more: Any
    ) -> ScoringConfig:
        Windowing.choose(window, stride, self._max_positions)
        return ScoringConfig(window, stride, checked(settings, SCORING), **more)

    def _edits(self, settings: Settings, passages: list[Passage], windowing: Windowing) -> tuple[Edit, ...]:
        """Make the edits. Positions count through the context and the text, or back from the end of the context."""
        settings = _with_vectors(settings)
        longest = max(passages, key=lambda passage: len(passage.ids))
        edits = self._intervener.edits(settings, len(longest.context), following=len(longest.ids))
        if not windowing.holds(longest) and any(edit.values.ndim > 1 for edit in edits):
            raise SettingError("A site can name a position only if the context and the text fit in one `window`.")
        return edits

    def score(self, text: object, context: object, options: ScoringConfig, progress: bool = False) -> Work[Score]:
        if options.normalize:
            raise SettingError("`normalize` ranks choices, so it needs `choice`.")
        settings = options.settings
        marked = MarkedText.parse(text, options.regions, not is_empty(context)) if options.regions else None
        passage = PassageEncoder(self._prompts, settings).of_text(marked.text if marked else text, context)
        windowing = Windowing.choose(options.window, options.stride, self._max_positions, [passage])
        edits = self._edits(settings, [passage], windowing)
        spans = []
        if options.by == "word":
            spans = word_spans(self._prompts.tokenizer, passage.text, passage.own_ids, options.split_punctuation)
        if marked:
            marked.check(spans)

        def work(top: int) -> Work[Score]:
            words = WordScorer(self._token_sets, passage, spans, options.split_punctuation) if spans else None
            # The last word's surprisal needs the distribution after it, which a dummy token brings.
            extended = replace(passage, ids=[*passage.ids, 0]) if words else passage
            observe = words.observe if words else None
            [tokens] = yield from self._scorer.score([extended], windowing, top, progress, observe)
            del tokens[len(passage.ids) :]
            logprob = _total_logprob(tokens)
            scored_words = words.words(tokens) if words else None
            return Score(
                *self._origin,
                logprob=logprob,
                perplexity=perplexity(logprob, len(tokens)),
                bits_per_byte=-logprob / math.log(2) / passage.byte_count,
                tokens=tokens,
                start_token=passage.start_token,
                window=windowing.size,
                stride=windowing.stride,
                words=scored_words,
                regions=marked.regions(scored_words) if marked and scored_words else None,
                context=shown_context(context, settings),
            )

        return _with_interventions(work, settings, edits)

    def rank(
        self,
        context: object,
        choices: object,
        options: ScoringConfig,
        answer: object = None,
        digits_may_be_index: bool = False,
    ) -> Work[Ranking]:
        if options.by == "word":
            raise SettingError("`by` word splits a text's score, so it can't be combined with `choice`.")
        texts = () if isinstance(choices, str) else SETTINGS["choice"].check(choices)
        if not texts:
            raise InputError("The choices must be a list of strings.")
        right = None if answer is None else right_choice(answer, texts, digits_may_be_index)
        settings = options.settings
        passages = PassageEncoder(self._prompts, settings).of_choices(texts, context)
        windowing = Windowing.choose(options.window, options.stride, self._max_positions, passages)

        def work(top: int) -> Work[Ranking]:
            if len(passages) > 1 and windowing.holds(passages[0]):
                yield from forward(ForwardRequest(passages[0].context))  # so that every choice hits the prefix cache
            scored = yield from self._scorer.score(passages, windowing, top, progress=False)
            ranked = _choices(texts, scored, options.normalize)
            best = max(ranked, key=lambda choice: choice.ranking_score).text
            result = Ranking(*self._origin, best, ranked, passages[0].start_token, windowing.size, windowing.stride)
            result.normalize = options.normalize
            if right is not None:
                result.answer, result.correct = right, best == right
            return result

        return _with_interventions(work, settings, self._edits(settings, passages, windowing))

    def row_starter(
        self, context: object, choice: object, options: ScoringConfig
    ) -> Callable[[int, ParsedRow], Work[Score | Ranking]]:
        """Return the function that makes the work for each row of a batch."""
        shared_choices = () if choice is None else SETTINGS["choice"].check(choice)
        self._prompts.placeholder(options.settings)  # A bad shared setting must fail the call, and not each row.
        self._intervener.edits(_with_vectors(options.settings), length=None)

        def start(index: int, row: ParsedRow) -> Work[Score | Ranking]:
            own = row.settings
            digits_may_be_index = row.is_table and "choice" in own
            row_context = own.pop("context", context)
            choices = SETTINGS["choice"].check(own.pop("choice", shared_choices))
            row_options = replace(options, given=overridden(options.given, checked(own)))
            if choices:
                whole_context = context_for_choices(row_context, row.prompt)
                return self.rank(whole_context, choices, row_options, _answer_in(row.fields), digits_may_be_index)
            return self.score(row.prompt, row_context, row_options)

        return start

    def prompt_tokens(self, ids: list[int], top: int) -> Work[list[ScoredToken]]:
        """Score each of a prompt's tokens but the first, after all those before it."""
        if len(ids) == 1:
            return []
        passage = Passage(ids[:1], ids[1:], text="", byte_count=1, start_token=None, window_start=[])
        whole = Windowing.choose(self._max_positions, None, self._max_positions)
        return (yield from self._scorer.score([passage], whole, top, progress=False))[0]

"""Answers a question about a prompt, as work for the engine."""

import logging
import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from unembed.arrays import Floats
from unembed.backends.base import Backend
from unembed.backends.logits import Logits
from unembed.batch.rows import ParsedRow
from unembed.decoding.distribution import Distribution
from unembed.decoding.logits_processor import LogitsProcessor
from unembed.decoding.predictions import Predictor
from unembed.engine.interventions import edited, edits_for
from unembed.engine.requests import MAX_LOGIT_ROWS, ForwardRequest, Work, forward, next_logits, project
from unembed.engine.sites import heads_of, resolve_site
from unembed.errors import InputError, SettingError
from unembed.interpret.attention import attention_patterns, chosen_heads
from unembed.interpret.attribution import stream_sites
from unembed.interpret.explanation import explain
from unembed.interpret.heads import head_shares
from unembed.interpret.questions import Question
from unembed.interpret.sweeps import sweep
from unembed.prompts import PromptEncoder
from unembed.results.base import Origin
from unembed.results.inspection import Inspection, LayerView, Named, Patching, Position
from unembed.results.interpretability import TargetLogit
from unembed.settings.call import RESHAPING, UNFILTERED, Settings, checked, overridden

log = logging.getLogger(__name__)
MAX_CANDIDATES = 1_000_000
_PRODUCTS_SHOWN = 5


def _sampler_settings(given: dict[str, Any]) -> dict[str, Any]:
    """Those that were given, as JSON can hold them."""
    shown = {name: value for name, value in given.items() if name in RESHAPING}
    if "logit_bias" in shown:
        biases = shown["logit_bias"].items()
        shown["logit_bias"] = {str(token): bias if math.isfinite(bias) else "-inf" for token, bias in biases}
    return shown


class Inspector:
    """Making one refuses whatever can't be answered. `given` are checked settings, and only those apply."""

    def __init__(
        self,
        backend: Backend,
        prompts: PromptEncoder,
        origin: Origin,
        prompt: object,
        question: Question,
        given: dict[str, Any],
    ) -> None:
        self._backend = backend
        self._tokenizer = prompts.tokenizer
        self._origin = origin
        self._question = question
        self._settings = settings = Settings(**UNFILTERED | given)
        self._sampler = _sampler_settings(given)
        self._top = min(given.get("top", 10) or backend.spec.vocab, backend.spec.vocab)

        encoded = prompts.to_inspect(prompt, settings)
        self._ids = encoded.ids
        self._rules = LogitsProcessor(encoded, settings, self._tokenizer)
        self._first = 0 if question.positions == "all" else len(self._ids) - 1
        self._edits = edits_for(settings, backend, len(self._ids))
        self._places = {name: resolve_site(name, backend) for name in question.sites}
        self._heads_to_show = chosen_heads(question.attention, backend, len(self._ids))
        self._other = None if question.patch_from is None else prompts.to_inspect(question.patch_from, settings).ids

        asked = [(text, prompts.following(encoded, text)) for text in question.tokens]
        rivals = [(question.versus, prompts.following(encoded, question.versus))] if question.versus else []
        self._named = asked + rivals
        self._first_pieces = list(dict.fromkeys(ids[0] for _, ids in self._named))
        self._asked_for = list(dict.fromkeys(ids[0] for _, ids in asked))
        self._versus = next((ids[0] for _, ids in rivals), None)
        self._check()

    def _check(self) -> None:
        spec = self._backend.spec
        if len(self._ids) + max((len(ids) for _, ids in self._named), default=1) - 1 > spec.max_positions:
            raise InputError(
                f"The prompt and the text asked about overflow the context of {spec.max_positions} tokens."
            )
        views = len(spec.layers) + 2 if self._question.layers else 1
        count = self._top * (len(self._ids) - self._first) * views
        if count > MAX_CANDIDATES:
            raise SettingError(
                f"That is {count:,} candidates, and the limit is {MAX_CANDIDATES:,}. "
                "Lower `top`: the hidden states, saved or projected, give all the logits."
            )
        if (self._question.heads or self._question.sweep == "heads") and not heads_of(self._backend):
            raise InputError("This model has no heads.")
        if self._versus is not None and self._versus in self._asked_for:
            raise SettingError(
                f"The text to find and `versus` both start with the token {self._name(self._versus)!r}, and only "
                "first tokens are compared. Move what they share into the prompt."
            )
        if self._other is not None and len(self._other) != len(self._ids):
            raise SettingError(
                f"The prompt has {len(self._ids)} tokens and `patch_from` has {len(self._other)}. Values are swapped "
                "position by position, so they need equally many."
            )

    def _name(self, token: int) -> str:
        return self._tokenizer.piece(token).text

    def work(self, progress: bool) -> Work[Inspection]:
        """With `progress`, a sweep emits its Progress."""
        result = yield from self._distributions()
        last = result.positions[-1]
        for text, ids in self._named:
            result.named.append((yield from self._follow(text, ids, last)))
        question = self._question
        if question.versus or question.explain or question.heads or question.sweep:
            yield from self._analyse(result, progress)
        if self._heads_to_show:
            work = attention_patterns(self._backend, self._ids, self._heads_to_show)
            result.attention = yield from edited(work, self._edits)
        return result

    def _distributions(self) -> Work[Inspection]:
        spec = self._backend.spec
        stream = stream_sites(self._backend) if self._question.layers else ()
        plain = ForwardRequest(self._ids, wanted=len(self._ids) - self._first)
        sites = *stream, *(place.site for place in self._places.values())
        states = yield from forward(replace(plain, sites=sites, edits=self._edits))
        result = Inspection(
            *self._origin,
            prompt_ids=self._ids,
            prompt_tokens=[self._name(token) for token in self._ids],
            vocab_size=spec.vocab,
            positions=[],
            named=[],
            hidden=states.hidden,
            sampler=self._sampler or None,
            interventions=self._settings.interventions or None,
            sites={name: states.sites[place.site][:, place.columns].copy() for name, place in self._places.items()},
        )
        if self._question.logits:
            result.logits = np.empty((plain.wanted, spec.vocab), np.float32)
        hidden = states.hidden[:, None]
        if stream:
            result.residual = residual = np.stack([states.sites.pop(site) for site in stream], axis=1)
            hidden = result.layer_hidden = self._backend.normalize(residual.reshape(-1, spec.width)).reshape(
                residual.shape
            )
        if self._edits:
            unedited = yield from forward(plain)
            hidden = np.concatenate([hidden, unedited.hidden[:, None]], axis=1)
        yield from self._add_positions(result, hidden)
        return result

    def _add_positions(self, result: Inspection, hidden: Floats) -> Work[None]:
        """`hidden` is (positions, depths, width): any layers, the output, and with edits the output without them."""
        _, depths, width = hidden.shape
        at_once = max(1, MAX_LOGIT_ROWS // depths)
        for start in range(0, len(hidden), at_once):
            logits = yield from project(hidden[start : start + at_once].reshape(-1, width))
            for top_row in range(0, len(logits), depths):
                by_depth = [Distribution(row, self._tokenizer) for row in logits[top_row : top_row + depths]]
                before = by_depth.pop() if self._edits else None
                if result.logits is not None:
                    result.logits[len(result.positions)] = by_depth[-1].logits
                result.positions.append(self._position(self._first + len(result.positions), by_depth, before))

    def _position(self, index: int, by_depth: list[Distribution], before: Distribution | None) -> Position:
        output = by_depth[-1]
        shaped = self._rules.shape(output.ranked, self._ids[: index + 1]) if self._sampler else None
        predictor = Predictor(output, shaped, before)
        actual = predictor.of(self._ids[index + 1]) if index + 1 < len(self._ids) else None
        named = [predictor.of(token) for token in self._first_pieces]
        position = Position(index, output.entropy, predictor.top(self._top), actual, named)
        if before:
            position.displaced = predictor.displaced(self._top)
        if self._question.layers:
            position.layers = []
            for layer, distribution in zip([None, *range(len(by_depth) - 1)], by_depth, strict=True):
                predictor = Predictor(distribution)
                named = [predictor.of(token) for token in self._first_pieces]
                position.layers.append(LayerView(layer, distribution.entropy, predictor.top(self._top), named))
        return position

    def _follow(self, text: str, ids: list[int], last: Position) -> Work[Named]:
        pieces = [each for each in last.named if each.id == ids[0]]
        for start in range(1, len(ids), MAX_LOGIT_ROWS):
            some = ids[start : start + MAX_LOGIT_ROWS]
            request = ForwardRequest(self._ids + ids[: start + len(some) - 1], wanted=len(some))
            after = yield from self._distributions_at(replace(request, edits=self._edits))
            before = (yield from self._distributions_at(request)) if self._edits else [None] * len(some)
            pieces += [Predictor(after[i], before=before[i]).of(token) for i, token in enumerate(some)]
        logprob = math.fsum(piece.logprob for piece in pieces)
        prob_before = math.prod(piece.prob_before or 0 for piece in pieces) if self._edits else None
        return Named(text, logprob, math.exp(logprob), pieces, prob_before)

    def _distributions_at(self, request: ForwardRequest) -> Work[list[Distribution]]:
        states = yield from forward(request)
        return [Distribution(row, self._tokenizer) for row in (yield from project(states.hidden))]

    def _followed(self, logits: Logits) -> list[TargetLogit]:
        """Unless tokens were asked for, the likeliest other than `versus`."""
        best = Distribution(logits, self._tokenizer).top(2)
        tokens = self._asked_for or [each.id for each in best if each.id != self._versus][:1]
        versus = None if self._versus is None else self._name(self._versus)
        return [TargetLogit(token, self._name(token), self._versus, versus) for token in tokens]

    def _analyse(self, result: Inspection, progress: bool) -> Work[None]:
        """All that follows one logit at the last position."""
        backend = self._backend
        question = self._question
        logits = yield from edited(next_logits(self._ids), self._edits)
        every_followed = self._followed(logits)
        for text, ids in self._named:
            if len(ids) > 1:
                log.warning("%r is %d tokens, and only the first, %r, is followed.", text, len(ids), self._name(ids[0]))
        result.followed = followed = every_followed[0]
        if question.versus:
            result.logit_difference = followed.value(logits.values)
            if self._edits:
                result.logit_difference_before = followed.value((yield from next_logits(self._ids)).values)
        if question.explain:
            shown = [each.id for each in result.positions[-1].top_logprobs[:_PRODUCTS_SHOWN]] + self._first_pieces
            work = explain(backend, self._tokenizer, self._ids, self._edits, shown, every_followed)
            result.explanation = yield from work
        if question.heads:
            result.heads, result.attention_shares = yield from head_shares(backend, self._ids, self._edits, followed)
        if question.sweep:
            effects = sweep(backend, self._tokenizer, self._ids, question.sweep, self._other, followed, progress)
            result.sweep = yield from edited(effects, self._edits)
        if self._other:
            other_logits = yield from edited(next_logits(self._other), self._edits)
            result.patch_from = Patching(
                self._other, list(map(self._name, self._other)), followed.value(other_logits.values)
            )


def row_starter(
    backend: Backend, prompts: PromptEncoder, origin: Origin, question: Question, given: dict[str, Any]
) -> Callable[[int, ParsedRow], Work[Inspection]]:
    """What makes work of each row, given what the rows share."""
    shared = Settings(**given)
    LogitsProcessor(prompts.stand_in(shared), shared, prompts.tokenizer)  # a bad shared setting is no row's own error
    edits_for(shared, backend)
    chosen_heads(question.attention, backend, positions=1)

    def start(index: int, row: ParsedRow) -> Work[Inspection]:
        own = row.own
        own_question = replace(
            question,
            tokens=own.pop("token", question.tokens),
            versus=own.pop("versus", question.versus),
            patch_from=own.pop("patch_from", question.patch_from),
        )
        inspector = Inspector(backend, prompts, origin, row.prompt, own_question, overridden(given, checked(own)))
        return inspector.work(progress=False)

    return start

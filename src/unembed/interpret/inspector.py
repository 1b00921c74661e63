"""Runs `Model.inspect`: the next-token distribution, the logit lens, and the other analyses that were asked for."""

import logging
import math
from collections.abc import Callable
from dataclasses import replace
from itertools import batched
from typing import Any

import numpy as np

from unembed.arrays import Floats
from unembed.batch.rows import ParsedRow
from unembed.decoding.distribution import Distribution
from unembed.decoding.logits_processor import LogitsProcessor
from unembed.decoding.predictions import Predictor
from unembed.engine.requests import MAX_LOGIT_ROWS, ForwardRequest, Work, edited, forward, next_logits, project
from unembed.errors import InputError, SettingError
from unembed.interpret.attention import attention_patterns, chosen_heads
from unembed.interpret.attribution import attribute_heads
from unembed.interpret.explanation import explain
from unembed.interpret.request import InspectRequest
from unembed.interpret.routing import experts_of, routings
from unembed.interpret.sweeping import SweepAnalysis
from unembed.interpret.sweeps.sweep import SweepInputs
from unembed.interpret.tool_calls import call_chance
from unembed.interpret.why import WhyAnalysis
from unembed.interventions.sites import heads_of, resolve_site, stream_sites
from unembed.loaded_model import LoadedModel
from unembed.results.inspection import Inspection, LayerView, Named, Position
from unembed.results.interpretability import TargetLogit
from unembed.settings.call import SAMPLER_SETTINGS, UNFILTERED, Settings, checked, overridden

log = logging.getLogger(__name__)
MAX_CANDIDATES = 1_000_000
_EXPLAINED_CANDIDATES = 5


def _sampler_settings(given: dict[str, Any]) -> dict[str, Any]:
    """Pick out the sampler's settings, in a form that JSON can hold."""
    shown = {name: value for name, value in given.items() if name in SAMPLER_SETTINGS}
    if "logit_bias" in shown:
        biases = shown["logit_bias"].items()
        shown["logit_bias"] = {str(token): bias if math.isfinite(bias) else "-inf" for token, bias in biases}
    return shown


class Inspector:
    """Inspects one prompt. The constructor rejects bad input. Only the settings in `given` apply, and no defaults."""

    def __init__(self, model: LoadedModel, prompt: object, analyses: InspectRequest, given: dict[str, Any]) -> None:
        backend, prompts = model.backend, model.prompts
        self._backend = backend
        self._tokenizer = model.tokenizer
        self._model = model
        self._analyses = analyses
        self._settings = settings = Settings(**UNFILTERED | given)
        self._sampler = _sampler_settings(given)
        self._top = min(given.get("top", 10) or backend.spec.vocab, backend.spec.vocab)

        encoded = prompts.encode_for_inspection(prompt, settings)
        self._ids = encoded.ids
        self._processor = LogitsProcessor(encoded, settings, self._tokenizer)
        self._first_position = 0 if analyses.positions == "all" else len(self._ids) - 1
        self._edits = model.intervener.edits(settings, len(self._ids))
        self._sites = {name: resolve_site(name, backend).in_prompt(len(self._ids)) for name in analyses.sites}
        self._attention_heads = chosen_heads(analyses.attention, backend, len(self._ids))
        self._experts = experts_of(backend) if analyses.experts else None

        asked = [self._text_and_ids(token) for token in analyses.tokens]
        versus = [self._text_and_ids(analyses.versus)] if analyses.versus else []
        self._named = asked + versus
        self._named_ids = list(dict.fromkeys(ids[0] for _, ids in self._named))
        self._target_ids = list(dict.fromkeys(ids[0] for _, ids in asked))
        self._versus = next((ids[0] for _, ids in versus), None)
        self._check()
        inputs = SweepInputs(model, settings, self._ids, self._edits)
        self._sweep = SweepAnalysis(analyses.sweep, analyses, inputs) if analyses.sweep else None
        self._why = WhyAnalysis(inputs) if analyses.why else None

    def _text_and_ids(self, token: str | int) -> tuple[str, list[int]]:
        if isinstance(token, str):
            return token, self._model.prompts.encode_continuation(self._processor.prompt, token)
        if not 0 <= token < self._backend.spec.vocab:
            raise InputError(f"No token has the id {token}.")
        return self._token_text(token), [token]

    def _check(self) -> None:
        spec = self._backend.spec
        if len(self._ids) + max((len(ids) for _, ids in self._named), default=1) - 1 > spec.max_positions:
            raise InputError(f"The prompt and the text to find exceed the context of {spec.max_positions} tokens.")
        views = len(spec.layers) + 2 if self._analyses.layers else 1
        count = self._top * (len(self._ids) - self._first_position) * views
        if count > MAX_CANDIDATES:
            raise SettingError(
                f"That is {count:,} candidates, and the limit is {MAX_CANDIDATES:,}. "
                "Lower `top`: the hidden states, saved or projected, give all the logits."
            )
        if self._analyses.heads and not heads_of(self._backend):
            raise InputError("This model has no heads.")
        if self._versus is not None and self._versus in self._target_ids:
            raise SettingError(
                f"The text to find and `versus` both start with the token {self._token_text(self._versus)!r}, and only "
                "first tokens are compared. Move what they share into the prompt."
            )

    def _token_text(self, token: int) -> str:
        return self._tokenizer.piece(token).text

    def work(self, progress: bool) -> Work[Inspection]:
        """Compute the Inspection. With `progress`, a sweep emits Progress events as it goes."""
        sites = (yield from self._read_sites()) if self._sites else {}
        result = yield from self._distributions()
        result.sites = sites
        last = result.positions[-1]
        for text, ids in self._named:
            result.named.append((yield from self._score_text(text, ids, last)))
        chance = call_chance(self._model, self._processor.prompt, self._settings)
        result.tool_call = yield from edited(chance, self._edits)
        analyses = self._analyses
        if analyses.versus or analyses.explain or analyses.heads or analyses.sweep or analyses.why:
            yield from self._analyse(result, progress)
        if self._attention_heads:
            work = attention_patterns(self._backend, self._ids, self._attention_heads)
            result.attention = yield from edited(work, self._edits)
        if self._experts:
            result.experts = yield from edited(routings(self._experts, self._ids, self._first_position), self._edits)
            result.expert_count = self._experts.count
        return result

    def _read_sites(self) -> Work[dict[str, Floats]]:
        """Read each site at the positions that are reported, or at the one that its name gives."""
        count = len(self._ids)
        rows = {
            name: range(self._first_position, count) if place.position is None else [place.position]
            for name, place in self._sites.items()
        }
        first = min(positions[0] for positions in rows.values())
        sites = tuple(place.site for place in self._sites.values())
        values = (yield from forward(ForwardRequest(self._ids, count - first, sites, self._edits))).sites
        return {
            name: values[place.site][np.subtract(rows[name], first), place.columns]
            for name, place in self._sites.items()
        }

    def _distributions(self) -> Work[Inspection]:
        spec = self._backend.spec
        stream = stream_sites(self._backend) if self._analyses.layers else ()
        plain = ForwardRequest(self._ids, wanted=len(self._ids) - self._first_position)
        states = yield from forward(replace(plain, sites=stream, edits=self._edits))
        result = Inspection(
            *self._model.origin,
            prompt_ids=self._ids,
            prompt_tokens=[self._token_text(token) for token in self._ids],
            vocab_size=spec.vocab,
            positions=[],
            named=[],
            hidden=states.hidden,
            sampler=self._sampler or None,
            interventions=self._settings.interventions or None,
            mean_from=len(self._settings.mean_from) or None,
        )
        if self._analyses.logits:
            result.logits = np.empty((plain.wanted, spec.vocab), np.float32)
        hidden = states.hidden[:, None]
        if stream:
            result.residual = residual = np.stack([states.sites.pop(site) for site in stream], axis=1)
            normed = self._backend.normalize(residual.reshape(-1, spec.width))  # for the logit lens
            hidden = result.layer_hidden = normed.reshape(residual.shape)
        if self._edits:
            unedited = yield from forward(plain)
            hidden = np.concatenate([hidden, unedited.hidden[:, None]], axis=1)
        yield from self._add_positions(result, hidden)
        return result

    def _add_positions(self, result: Inspection, hidden: Floats) -> Work[None]:
        """Project `hidden`, which is (positions, depths, width), and add a Position to the result for each.

        The depths are any layers of the logit lens, the output, and under interventions the unmodified output.
        """
        _, depths, width = hidden.shape
        chunk_size = max(1, MAX_LOGIT_ROWS // depths)
        for start in range(0, len(hidden), chunk_size):
            logits = yield from project(hidden[start : start + chunk_size].reshape(-1, width))
            for rows in batched(logits, depths, strict=True):
                by_depth = [Distribution(row, self._tokenizer) for row in rows]
                before = by_depth.pop() if self._edits else None
                if result.logits is not None:
                    result.logits[len(result.positions)] = by_depth[-1].logits
                result.positions.append(self._position(self._first_position + len(result.positions), by_depth, before))

    def _position(self, index: int, by_depth: list[Distribution], before: Distribution | None) -> Position:
        output = by_depth[-1]
        sampling = self._processor.process(output.ranked, self._ids[: index + 1]) if self._sampler else None
        predictor = Predictor(output, sampling, before)
        actual = predictor.of(self._ids[index + 1]) if index + 1 < len(self._ids) else None
        named = [predictor.of(token) for token in self._named_ids]
        position = Position(index, output.entropy, predictor.top(self._top), actual, named)
        if sampling:
            position.kept = {name: len(ids) for name, ids in sampling.kept.items()}
            if self._settings.seed is not None:
                position.draw = predictor.contenders(self._settings.seed, index + 1, _EXPLAINED_CANDIDATES)
        if before:
            position.displaced = predictor.displaced(self._top)
        if self._analyses.layers:
            position.layers = []
            for layer, distribution in zip([None, *range(len(by_depth) - 1)], by_depth, strict=True):
                predictor = Predictor(distribution)
                named = [predictor.of(token) for token in self._named_ids]
                position.layers.append(LayerView(layer, distribution.entropy, predictor.top(self._top), named))
        return position

    def _score_text(self, text: str, ids: list[int], last: Position) -> Work[Named]:
        """Predict each token of a named text after the prompt and the tokens before it."""
        pieces = [each for each in last.named if each.id == ids[0]]
        for start in range(1, len(ids), MAX_LOGIT_ROWS):
            chunk = ids[start : start + MAX_LOGIT_ROWS]
            request = ForwardRequest(self._ids + ids[: start + len(chunk) - 1], wanted=len(chunk))
            after = yield from self._distributions_at(replace(request, edits=self._edits))
            before = (yield from self._distributions_at(request)) if self._edits else [None] * len(chunk)
            pieces += [Predictor(after[i], before=before[i]).of(token) for i, token in enumerate(chunk)]
        logprob = math.fsum(piece.logprob for piece in pieces)
        prob_before = math.prod(piece.prob_before or 0 for piece in pieces) if self._edits else None
        return Named(text, logprob, math.exp(logprob), pieces, prob_before)

    def _distributions_at(self, request: ForwardRequest) -> Work[list[Distribution]]:
        states = yield from forward(request)
        return [Distribution(row, self._tokenizer) for row in (yield from project(states.hidden))]

    def _analyse(self, result: Inspection, progress: bool) -> Work[None]:
        """Add the analyses of the target logit, which is the top token's other than `versus` unless one was named."""
        backend = self._backend
        analyses = self._analyses
        logits = yield from edited(next_logits(self._ids), self._edits)
        distribution = Distribution(logits, self._tokenizer)
        best = [token for token in distribution.top_ids(2) if token != self._versus]
        versus = None if self._versus is None else self._token_text(self._versus)
        target_ids = self._target_ids or best[:1]
        targets = [TargetLogit(token, self._token_text(token), self._versus, versus) for token in target_ids]
        for text, ids in self._named:
            if len(ids) > 1:
                first = self._token_text(ids[0])
                log.warning("%r is %d tokens, and only the first, %r, is measured.", text, len(ids), first)
        result.followed = target = targets[0]
        if analyses.versus:
            result.logit_difference = target.value(logits.values)
            if self._edits:
                result.logit_difference_before = target.value((yield from next_logits(self._ids)).values)
        if analyses.explain:
            shown = [each.id for each in result.positions[-1].top_logprobs[:_EXPLAINED_CANDIDATES]] + self._named_ids
            result.explanation = yield from explain(self._model, self._ids, self._edits, shown, targets)
        if analyses.heads:
            result.heads, result.attention_shares = yield from attribute_heads(backend, self._ids, self._edits, target)
        if self._sweep:
            yield from self._sweep.add_to(result, target, progress)
        if self._why:
            result.why = yield from self._why.run(target, progress)


def row_starter(
    model: LoadedModel, analyses: InspectRequest, given: dict[str, Any]
) -> Callable[[int, ParsedRow], Work[Inspection]]:
    """Check what the rows of a batch share, and return the function that makes the work for each."""
    model.check_shared_settings(Settings(**given))
    chosen_heads(analyses.attention, model.backend, positions=1)
    if analyses.experts:
        experts_of(model.backend)

    def start(index: int, row: ParsedRow) -> Work[Inspection]:
        own = row.settings
        own_analyses = replace(
            analyses,
            tokens=own.pop("token", analyses.tokens),
            versus=own.pop("versus", analyses.versus),
            patch_from=own.pop("patch_from", analyses.patch_from),
            subject=own.pop("subject", analyses.subject),
        )
        return Inspector(model, row.prompt, own_analyses, overridden(given, checked(own))).work(progress=False)

    return start

"""Averages the inspections of a batch. Rows are added one at a time, so memory doesn't grow with their number."""

import logging
import math
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import zip_longest
from statistics import fmean
from typing import Any

from unembed.errors import InputError, UnembedError
from unembed.results.candidates import Prediction
from unembed.results.inspection import Inspection, LayerView, Position
from unembed.results.interpretability import Effect
from unembed.results.summary import ROLES, Mean, MeanEffect, MeanHeadShare, MeanLayer, MeanOutput, MeanTrace, Summary

log = logging.getLogger(__name__)
_EFFECT_NUMBERS = ("change", "logprob_change", "recovered")

# One row's part of a summary's record: its class, the fields that identify it, and the numbers to average.
type _Observation = tuple[type, dict[str, Any], dict[str, float | None]]


class _RunningMean:
    """Keeps a mean and a sum of squared deviations by Welford's method, which large values don't make inexact."""

    def __init__(self) -> None:
        self._count = 0
        self._mean = 0.0
        self._squares = 0.0

    def add(self, value: float) -> None:
        self._count += 1
        deviation = value - self._mean
        self._mean += deviation / self._count
        self._squares += deviation * (value - self._mean)

    def result(self) -> Mean:
        count = self._count
        return Mean(self._mean, math.sqrt(self._squares / (count - 1) / count) if count > 1 else None, count)


class _RunningShare:
    """Keeps the mean change as a share of the mean gap between the rows' two runs.

    A plain mean of the rows' own shares would be ruled by any row whose gap is near zero.
    """

    def __init__(self) -> None:
        self._count = 0
        self._changes = self._gaps = self._change_squares = self._products = self._gap_squares = 0.0

    def add(self, share: float, gap: float) -> None:
        change = share * gap
        self._count += 1
        self._changes += change
        self._gaps += gap
        self._change_squares += change**2
        self._products += change * gap
        self._gap_squares += gap**2

    def result(self) -> Mean | None:
        """Return the ratio with its standard error by the delta method, or None if the gaps cancel."""
        count = self._count
        if not self._gaps:
            return None
        share = self._changes / self._gaps
        residuals = max(0.0, self._change_squares - 2 * share * self._products + share**2 * self._gap_squares)
        return Mean(share, math.sqrt(residuals * count / (count - 1)) / abs(self._gaps) if count > 1 else None, count)


def _gap(result: Inspection) -> float:
    """Return the difference between a row's two runs, which its sweep's `recovered` are shares of."""
    target = result.followed
    return next((target.effect(e) / e.recovered for e in result.sweep or () if target and e.recovered), 0.0)


def _target_and_versus(result: Inspection, view: LayerView | Position) -> tuple[Prediction | None, Prediction | None]:
    """Find the two among a view's named tokens. The target is missing if it is only the model's top token."""
    if result.followed is None:
        return next(iter(view.named), None), None
    named = {each.id: each for each in view.named}
    return named.get(result.followed.id), named.get(result.followed.versus_id)  # type: ignore[arg-type]


def _by_role(sweep: list[Effect], subject: list[int], length: int) -> Iterator[_Observation]:
    """Average one row's effects over the tokens of each role. A token can have two roles, and a role no token."""
    first, last = subject[0], subject[-1]
    spans = [(0, first), (first, first + 1), (first + 1, last), (last, last + 1)]
    spans += [(last + 1, min(last + 2, length)), (last + 2, length - 1), (length - 1, length)]
    by_layer = defaultdict(list)
    for effect in sweep:
        by_layer[effect.layer].append(effect)
    for role, (start, end) in zip(ROLES, spans, strict=True):
        for layer, effects in by_layer.items():
            if own := [each for each in effects if each.position in range(start, end)]:
                names = [name for name in _EFFECT_NUMBERS if getattr(own[0], name) is not None]
                numbers: dict[str, Any] = {name: fmean(getattr(each, name) for each in own) for name in names}
                yield MeanTrace, {"role": role, "layer": layer}, numbers


def _observations(result: Inspection) -> Iterator[_Observation]:
    [last] = result.positions
    target, _ = _target_and_versus(result, last)
    numbers = {name: getattr(target, name, None) for name in ("prob", "logprob", "prob_before")}
    numbers |= {name: getattr(result, name) for name in ("logit_difference", "logit_difference_before")}
    numbers["patch_from_logit"] = result.patch_from and result.patch_from.logit
    yield MeanOutput, {}, numbers | {"entropy": last.entropy}
    for view in last.layers or ():
        target, versus = _target_and_versus(result, view)
        numbers = {name: getattr(target, name, None) for name in ("prob", "logprob", "rank")}
        numbers["logit_difference"] = target.logit - versus.logit if target and versus else None
        numbers["agreement"] = float(view.top_logprobs[0].id == last.top_logprobs[0].id)
        yield MeanLayer, {"layer": view.layer}, numbers | {"entropy": view.entropy}
    for head in result.heads or ():
        yield MeanHeadShare, {"layer": head.layer, "head": head.head}, {"logit": head.logit}
    for effect in result.sweep or ():
        place = {name: getattr(effect, name) for name in ("site", "layer", "head", "neuron", "position")}
        numbers = {name: getattr(effect, name) for name in _EFFECT_NUMBERS}
        yield MeanEffect, place, numbers
    if result.sweep and result.noise and len(result.noise.positions) < len(result.prompt_ids):
        yield from _by_role(result.sweep, result.noise.positions, len(result.prompt_ids))


def _inspections(results: Iterable[Inspection | UnembedError], errors: list[UnembedError]) -> Iterator[Inspection]:
    """Yield the results that can be averaged, and collect the errors of the rows that failed."""
    origins = set()
    for result in results:
        if isinstance(result, UnembedError):
            errors.append(result)
            continue
        if not isinstance(result, Inspection):
            raise InputError(f"Only inspections can be summarized, not a {type(result).__name__}.")
        if len(result.positions) > 1:
            raise InputError("A summary is of each prompt's last position, so inspect only that one.")
        origins.add((result.model, result.quantize, result.sweep_kind, result.sweep_method))
        if len(origins) > 1:
            raise InputError("A summary is of one experiment, but these rows differ in their model or their sweep.")
        yield result


def summarize(results: Iterable[Inspection | UnembedError]) -> Summary:
    """Average the sweeps, heads and logit lenses of `results`, which are what `Model.inspect_batch` yields.

    Rows that failed are counted and left out. It is an error if no other row remains.
    """
    if not isinstance(results, Iterable):
        raise InputError(f"A summary is of a list of inspections, not of one {type(results).__name__}.")
    running: dict[tuple[type, Any], dict[str, _RunningMean]] = defaultdict(lambda: defaultdict(_RunningMean))
    shares: dict[tuple[type, Any], _RunningShare] = defaultdict(_RunningShare)
    errors: list[UnembedError] = []
    interventions: dict[str, None] = {}
    lengths = set()
    shared: list[Any] | None = None
    for result in _inspections(results, errors):
        gap = _gap(result)
        for kind, place, numbers in _observations(result):
            if (share := numbers.pop("recovered", None)) is not None:
                shares[kind, tuple(place.items())].add(share, gap)
            for name, value in numbers.items():
                if value is not None:
                    running[kind, tuple(place.items())][name].add(value)
        interventions |= dict.fromkeys(result.interventions or ())
        tokens = result.prompt_tokens
        lengths.add(len(tokens))
        shared = [old if old == new else None for old, new in zip_longest(shared or tokens, tokens)]
    if shared is None:
        raise InputError(f"Every row failed, the first with: {errors[0]}" if errors else "There are no rows.")

    records: dict[type, list[Any]] = defaultdict(list)
    for (kind, identity), means in running.items():
        found: dict[str, Mean | None] = {name: each.result() for name, each in means.items()}
        if (kind, identity) in shares:
            found["recovered"] = shares[kind, identity].result()
        records[kind].append(kind(**dict(identity), **found))
    [output] = records[MeanOutput]
    summary = Summary(result.model, result.quantize, output.entropy.count, len(errors), shared, output)
    summary.sweep_kind, summary.to, summary.sweep_method = result.sweep_kind, result.to, result.sweep_method
    sweep = records[MeanEffect]
    trace = sorted(records[MeanTrace], key=lambda each: ROLES.index(each.role))
    if len(lengths) > 1 and not trace and any(each.position is not None for each in sweep):
        log.warning("The prompts have %d to %d tokens, and are lined up at their start.", min(lengths), max(lengths))
    if any(each.neuron is not None for each in sweep):  # Each row tries its own neurons, and one row proves little.
        sweep.sort(key=lambda each: -abs(getattr(each, summary.effect_field).mean) * each.change.count)
    lists = {"layers": records[MeanLayer], "heads": records[MeanHeadShare], "sweep": sweep, "trace": trace}
    filled: dict[str, Any] = {
        name: each for name, each in (lists | {"interventions": [*interventions]}).items() if each
    }
    return replace(summary, **filled)

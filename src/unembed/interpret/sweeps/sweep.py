"""What every kind of sweep shares: the values that a site is given, and how each run is measured."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Sequence
from functools import partial
from statistics import fmean
from typing import NamedTuple

import numpy as np

from unembed.arrays import Floats
from unembed.backends.edits import Edit
from unembed.decoding.distribution import Distribution
from unembed.engine.requests import MAX_LOGIT_ROWS, Emit, Progress, Work, project
from unembed.errors import InputError
from unembed.interpret.sweeps.runs import BaseRun, Edits
from unembed.interventions.sites import resolve_site
from unembed.loaded_model import LoadedModel
from unembed.results.interpretability import Effect, TargetLogit
from unembed.settings.call import Settings

type ProgressMaker = Callable[[int, int], Progress]  # makes the event to emit from the runs done and their total


class SweepInputs(NamedTuple):
    """What a sweep is run on. It patches if it has a `source`, and otherwise ablates."""

    model: LoadedModel
    settings: Settings
    ids: list[int]
    edits: Edits = ()  # the call's own interventions, which apply to every run
    source: list[int] | None = None  # the prompt whose activations are patched in
    part: str | None = None  # the part of each block that a sweep of positions changes
    to: Sequence[str] = ()  # the sites that path patching lets a change reach


class SweptSite(NamedTuple):
    """A site's name, and the numbers in it."""

    name: str
    layer: int | None
    head: int | None = None
    neuron: int | None = None
    position: int | None = None


class Outcome(NamedTuple):
    """What one run predicts."""

    logit: float  # the target logit
    logprob: float  # of the target token
    top_id: int
    top_logprob: float


class SweepResult(NamedTuple):
    """The effects, and the outcomes that they are measured from. Logits are means over any corruptions."""

    effects: list[Effect]
    outcomes: dict[str, Outcome]  # by the site's name
    base: Outcome
    source: Outcome | None


def _mean(outcomes: Sequence[Outcome]) -> Outcome:
    logit, logprob = fmean(each.logit for each in outcomes), fmean(each.logprob for each in outcomes)
    return outcomes[0]._replace(logit=logit, logprob=logprob)


def _recovered(target: TargetLogit, outcome: Outcome, base: Outcome, source: Outcome | None) -> float | None:
    """Return how much of the way from the base run to the source an outcome has gone.

    A lone token is measured by its log-probability, since its logit also moves with a shift that all logits share.
    """
    if source is None:
        return None
    value, start, end = (each.logprob if target.versus is None else each.logit for each in (outcome, base, source))
    return None if end == start else (value - start) / (end - start) + 0.0  # Adding 0 turns -0 into 0.


class Sweep(ABC):
    """Ablates or patches each site in turn. The constructor rejects bad input and measures any means."""

    noun: str  # what the sites are, in the plural

    def __init__(self, inputs: SweepInputs) -> None:
        self.inputs = inputs
        self.backend = inputs.model.backend
        self._sites = self.sites()
        if not self._sites:
            raise InputError(f"This model has no {self.noun}.")
        places = [resolve_site(site.name, self.backend) for site in self._sites]
        self.read_sites = {place.site for place in places}  # the backend's sites that the base run must read
        wholes = {resolve_site(place.site, self.backend)._replace(position=place.position) for place in places}
        values = inputs.model.intervener.ablated_values(wholes, inputs.settings) if inputs.source is None else []
        self._ablated = {(place.site, place.position): each for place, each in zip(wholes, values, strict=False)}
        self._source: BaseRun | None = None

    @abstractmethod
    def sites(self) -> list[SweptSite]:
        """List the sites to change."""

    def choose(self, bases: list[BaseRun], target: TargetLogit) -> list[SweptSite]:
        """Return the sites to run, which a kind of sweep can pick once it has seen the base runs."""
        return self._sites

    def replacement(self, site: str, position: int | None = None) -> Floats:
        """Return what one of the backend's sites is set to, as a vector or as a row for each position."""
        return self._source.values[site] if self._source else self._ablated[site, position]

    def edit(self, name: str) -> Edit:
        place = resolve_site(name, self.backend)
        return place.edit(self.replacement(place.site, place.position)[..., place.columns])

    def final_states(self, base: BaseRun, variants: list[Edits]) -> Work[list[Floats]]:
        """Return the last position's final hidden state under each variant in one of `base.passes`."""
        return [run.hidden for run in (yield from base.rerun(variants))]

    def outcomes(self, hidden: Collection[Floats], target: TargetLogit) -> Work[list[Outcome]]:
        outcomes = []
        for logits in (yield from project(np.stack(list(hidden)))):
            distribution = Distribution(logits, self.inputs.model.tokenizer)
            [top] = distribution.top_ids(1)
            logit = target.value(distribution.logits)
            outcomes.append(Outcome(logit, distribution.logprob(target.id), top, distribution.logprob(top)))
        return outcomes

    def _changed_outcomes(
        self, base: BaseRun, variants: list[Edits], target: TargetLogit, report: Callable[[int], Work[None]]
    ) -> Work[dict[int, Outcome]]:
        """Run the variants, and return the outcomes of those that change anything, by their indexes."""
        outcomes: dict[int, Outcome] = {}
        waiting: dict[int, Floats] = {}  # Final states are projected together, since that reads the whole head.
        done = 0
        for group in base.passes(variants):
            states = yield from self.final_states(base, [variants[index] for index in group])
            waiting |= {index: state for index, state in zip(group, states, strict=True) if state is not base.hidden}
            done += len(group)
            while len(waiting) >= (1 if done == len(variants) else MAX_LOGIT_ROWS):
                ready = list(waiting)[:MAX_LOGIT_ROWS]
                projected = yield from self.outcomes([waiting.pop(index) for index in ready], target)
                outcomes.update(zip(ready, projected, strict=True))
            yield from report(done)
        return outcomes

    def run(
        self, target: TargetLogit, progress: ProgressMaker | None, corruptions: Sequence[Edits] = ((),)
    ) -> Work[SweepResult]:
        """Measure each site's mean effect under the `corruptions`, which are edits that the source run is spared."""
        inputs = self.inputs
        source = None
        if inputs.source is not None:
            self._source = yield from BaseRun.of(self.backend, inputs.source, inputs.edits, self.read_sites)
            [source] = yield from self.outcomes([self._source.hidden], target)
        bases = []
        for corruption in corruptions:
            bases.append((yield from BaseRun.of(self.backend, inputs.ids, inputs.edits + corruption, self.read_sites)))
        sites = self.choose(bases, target)
        variants: list[Edits] = [(self.edit(site.name),) for site in sites]

        def report_done(earlier: int, done: int) -> Work[None]:
            if progress:
                yield Emit(progress(earlier + done, len(bases) * len(sites)))

        found: list[list[Outcome]] = [[] for _ in sites]
        unchanged = yield from self.outcomes([base.hidden for base in bases], target)
        for number, (base, own) in enumerate(zip(bases, unchanged, strict=True)):
            report = partial(report_done, number * len(sites))
            changed = yield from self._changed_outcomes(base, variants, target, report)
            for index, outcomes in enumerate(found):
                outcomes.append(changed.get(index, own))

        start = _mean(unchanged)
        means = {site.name: _mean(each) for site, each in zip(sites, found, strict=True)}
        effects = []
        for site in sites:
            outcome = means[site.name]
            changes = outcome.logit - start.logit, outcome.logprob - start.logprob
            recovered = _recovered(target, outcome, start, source)
            effects.append(Effect(site.name, site.layer, site.head, *changes, site.neuron, site.position, recovered))
        return SweepResult(effects, means, start, source)

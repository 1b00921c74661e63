"""Finds the prompt tokens, heads and neurons that a prediction depends on most, by ablating each in turn."""

import math
from dataclasses import asdict

from unembed.engine.requests import Progress, Work
from unembed.interpret.sweeps.harmful import HarmfulHeads, HarmfulNeurons, SharedGradient
from unembed.interpret.sweeps.heads import HeadSweep
from unembed.interpret.sweeps.neurons import neuron_sites
from unembed.interpret.sweeps.runs import BaseRun
from unembed.interpret.sweeps.sweep import Outcome, Sweep, SweepInputs
from unembed.interpret.sweeps.tokens import TokenSweep
from unembed.interventions.sites import heads_of
from unembed.results.candidates import Candidate
from unembed.results.interpretability import Cause, TargetLogit, Together, Why

LISTED = 3  # heads, and as many neurons
_NEURON_CANDIDATES = 64
_SHORT_PROMPT = 10  # Up to this many tokens, every head is run. A longer prompt gets fewer, at the same cost.
_LEAST_SHARE_OF_HEADS = 0.3
_FEWEST_HEADS = 80
_SMALL_MODEL_HEADS = 150  # A model with no more than these is quick enough to run them all.


class WhyAnalysis:
    def __init__(self, inputs: SweepInputs) -> None:
        backend = inputs.model.backend
        self._inputs = inputs
        self._sweeps: dict[str, Sweep] = {"tokens": TokenSweep(inputs)}
        self._runs = [len(inputs.ids)]
        gradient, has_neurons = SharedGradient(inputs), bool(neuron_sites(backend))
        if heads := len(heads_of(backend)):
            # A gradient takes a second copy of the model, which is worth it only if the neurons need one anyway.
            is_screened = has_neurons and heads > _SMALL_MODEL_HEADS
            share = max(_LEAST_SHARE_OF_HEADS, _SHORT_PROMPT / len(inputs.ids)) if is_screened else 1
            count = min(heads, max(_FEWEST_HEADS, math.ceil(share * heads)))
            self._sweeps["heads"] = HarmfulHeads(inputs, count, gradient) if count < heads else HeadSweep(inputs)
            self._runs.append(count)
        if has_neurons:
            self._sweeps["neurons"] = HarmfulNeurons(inputs, _NEURON_CANDIDATES, gradient)
            self._runs.append(_NEURON_CANDIDATES)

    def _top(self, outcome: Outcome) -> Candidate:
        return Candidate(outcome.top_id, *self._inputs.model.tokenizer.piece(outcome.top_id), outcome.top_logprob)

    def run(self, target: TargetLogit, progress: bool) -> Work[Why]:
        causes: dict[str, list[Cause]] = {"heads": [], "neurons": []}
        for index, (kind, sweep) in enumerate(self._sweeps.items()):

            def overall(done: int, total: int, index: int = index) -> Progress:
                return Progress(sum(self._runs[:index]) + done * self._runs[index] // total, sum(self._runs))

            found = yield from sweep.run(target, overall if progress else None)
            effects = found.effects
            if kind != "tokens":
                effects = sorted((each for each in effects if target.effect(each) < 0), key=target.effect)[:LISTED]
            outcomes = [found.outcomes[each.site] for each in effects]
            causes[kind] = [
                Cause(**asdict(effect), prob=math.exp(outcome.logprob), top=self._top(outcome))
                for effect, outcome in zip(effects, outcomes, strict=True)
            ]
        together = yield from self._together(causes["heads"], causes["neurons"], target)
        return Why(math.exp(found.base.logprob), **causes, together=together)

    def _together(self, heads: list[Cause], neurons: list[Cause], target: TargetLogit) -> Work[Together | None]:
        sweeps = {each.site: self._sweeps["neurons" if each in neurons else "heads"] for each in heads + neurons}
        if len(sweeps) < 2:
            return None
        inputs = self._inputs
        edits = tuple(sweep.edit(site) for site, sweep in sweeps.items())
        run = yield from BaseRun.of(inputs.model.backend, inputs.ids, inputs.edits + edits, sites=())
        [outcome] = yield from self._sweeps["tokens"].outcomes([run.hidden], target)
        return Together(list(sweeps), math.exp(outcome.logprob), self._top(outcome))

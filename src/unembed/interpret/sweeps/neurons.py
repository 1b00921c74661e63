"""The sweep over neurons. There are too many to try, so an estimate picks the candidates that get a real run.

The estimate is attribution patching: the change in a neuron's activation, times the target's gradient there.
"""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from unembed.backends.base import Backend
from unembed.engine.requests import Work
from unembed.interpret.sweeps.runs import BaseRun, Edits
from unembed.interpret.sweeps.sweep import ProgressMaker, Sweep, SweepInputs, SweepResult, SweptSite
from unembed.interventions.sites import layer_of
from unembed.results.interpretability import TargetLogit

if TYPE_CHECKING:
    from torch import Tensor

CANDIDATES = 256
REPORTED = 50


def neuron_sites(backend: Backend) -> list[str]:
    return [site for site in backend.sites if site.endswith(".neurons")]


class NeuronSweep(Sweep):
    """Looks for the largest changes in the target logit or, `by_logprob`, in a lone token's log-probability."""

    noun = "neurons"

    def __init__(self, inputs: SweepInputs, candidates: int = CANDIDATES, by_logprob: bool = False) -> None:
        super().__init__(inputs)
        self._candidates = candidates
        self._by_logprob = by_logprob
        self._gradients = inputs.model.gradients

    def sites(self) -> list[SweptSite]:
        return [SweptSite(site, layer_of(site)) for site in neuron_sites(self.backend)]

    def choose(self, bases: list[BaseRun], target: TargetLogit) -> list[SweptSite]:
        def measure(logits: Tensor) -> Tensor:
            if target.versus_id is not None:
                return logits[target.id] - logits[target.versus_id]
            return (logits.log_softmax(0) if self._by_logprob else logits)[target.id]

        [base] = bases
        sites = neuron_sites(self.backend)
        gradients = self._gradients.at(sites, self.inputs.ids, base.edits, measure)
        estimates = [((self.replacement(site) - base.values[site]) * gradients[site]).sum(axis=0) for site in sites]
        neurons = [(layer_of(site), neuron) for site in sites for neuron in range(self.backend.sites[site])]
        best = np.argsort(-np.abs(np.concatenate(estimates)), kind="stable")[: self._candidates]
        return [SweptSite(f"{layer}.n{neuron}", layer, neuron=neuron) for layer, neuron in (neurons[i] for i in best)]

    def run(
        self, target: TargetLogit, progress: ProgressMaker | None, corruptions: Sequence[Edits] = ((),)
    ) -> Work[SweepResult]:
        result = yield from super().run(target, progress, corruptions)
        size = target.effect if self._by_logprob else lambda effect: effect.change
        return result._replace(effects=sorted(result.effects, key=lambda effect: -abs(size(effect)))[:REPORTED])

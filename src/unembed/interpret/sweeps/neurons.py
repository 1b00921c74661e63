"""The sweep over neurons. There are too many to try, so an estimate picks the candidates that get a real run.

The estimate is attribution patching: the change in a neuron's activation, times the target's gradient there. That
holds only for small changes, so the neurons that would change the residual stream most are candidates as well.
"""

from collections.abc import Sequence
from heapq import nlargest

import numpy as np

from unembed.arrays import Floats
from unembed.backends.base import Backend
from unembed.engine.requests import Work
from unembed.interpret.sweeps.runs import BaseRun, Edits
from unembed.interpret.sweeps.screening import Scores, best_by_turns, measures
from unembed.interpret.sweeps.sweep import ProgressMaker, Sweep, SweepInputs, SweepResult, SweptSite
from unembed.results.interpretability import TargetLogit

CANDIDATES = 384
REPORTED = 50


def neuron_sites(backend: Backend) -> dict[int, str]:
    """Name the neurons of each block that has them."""
    sites = {layer: f"{layer}.neurons" for layer in range(len(backend.spec.layers))}
    return {layer: site for layer, site in sites.items() if site in backend.sites}


class NeuronSweep(Sweep):
    noun = "neurons"

    def __init__(self, inputs: SweepInputs, candidates: int = CANDIDATES) -> None:
        self._layers = neuron_sites(inputs.model.backend)
        super().__init__(inputs)
        self._candidates = candidates
        self._gradients = inputs.model.gradients

    def sites(self) -> list[SweptSite]:
        return [SweptSite(site, layer) for layer, site in self._layers.items()]

    def _relative_sizes(self, layer: int, change: Floats, base: BaseRun) -> Floats:
        """Return the length of each neuron's change to the residual stream, as a share of the stream's, at its most."""
        stream = np.linalg.norm(base.values[str(layer)], axis=1, keepdims=True)
        largest: Floats = (np.abs(change) / np.where(stream, stream, 1)).max(axis=0)
        return largest * self._gradients.output_norms(layer)

    def estimates(self, changes: dict[str, Floats], target: TargetLogit) -> list[Scores]:
        """Score each neuron by the size of the effect that its change should have on each measure of the target."""
        rankings = []
        for measure in measures(target):
            gradients = self._gradients.at(changes, self.inputs.ids, self.inputs.edits, measure)
            rankings.append([np.abs((change * gradients[site]).sum(axis=0)) for site, change in changes.items()])
        return rankings

    def choose(self, bases: list[BaseRun], target: TargetLogit) -> list[SweptSite]:
        [base] = bases
        sites = self._layers.values()
        changes: dict[str, Floats] = {site: self.replacement(site) - base.values[site] for site in sites}
        sizes = [self._relative_sizes(layer, changes[site], base) for layer, site in self._layers.items()]
        best = best_by_turns([sizes, *self.estimates(changes, target)], self._candidates)
        neurons = [(layer, i) for layer, site in self._layers.items() for i in range(self.backend.sites[site])]
        return [SweptSite(f"{layer}.n{neuron}", layer, neuron=neuron) for layer, neuron in (neurons[i] for i in best)]

    def run(
        self, target: TargetLogit, progress: ProgressMaker | None, corruptions: Sequence[Edits] = ((),)
    ) -> Work[SweepResult]:
        """Keep the largest changes in the target logit, in order, and a lone token's largest in log-probability."""
        result = yield from super().run(target, progress, corruptions)
        ordered = sorted(result.effects, key=lambda effect: -abs(effect.change))
        others = nlargest(REPORTED, ordered, key=lambda effect: abs(target.effect(effect)))
        return result._replace(effects=ordered[:REPORTED] + [each for each in ordered[REPORTED:] if each in others])

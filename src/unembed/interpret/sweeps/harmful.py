"""The sweeps that `why` uses, which look only for the heads and neurons whose ablation lowers the target most."""

import numpy as np

from unembed.arrays import Floats
from unembed.interpret.sweeps.heads import HeadSweep
from unembed.interpret.sweeps.neurons import NeuronSweep
from unembed.interpret.sweeps.runs import BaseRun
from unembed.interpret.sweeps.screening import Scores, best_by_turns, measures
from unembed.interpret.sweeps.sweep import SweepInputs, SweptSite
from unembed.results.interpretability import TargetLogit


class SharedGradient:
    """One target's gradient at every block's heads and neurons, which is computed when it is first asked for."""

    def __init__(self, inputs: SweepInputs) -> None:
        self._inputs = inputs
        self._found: dict[str, Floats] = {}

    def of(self, target: TargetLogit) -> dict[str, Floats]:
        if not self._found:
            model, ids, edits = self._inputs.model, self._inputs.ids, self._inputs.edits
            sites = [site for site in model.backend.sites if site.endswith((".heads", ".neurons"))]
            self._found = model.gradients.at(sites, ids, edits, measures(target)[0])
        return self._found


class HarmfulHeads(HeadSweep):
    """Runs the heads that the gradient expects to cost most, and those that could if their change turned to face it."""

    def __init__(self, inputs: SweepInputs, candidates: int, gradient: SharedGradient) -> None:
        super().__init__(inputs)
        self._candidates = candidates
        self._gradient = gradient

    def choose(self, bases: list[BaseRun], target: TargetLogit) -> list[SweptSite]:
        [base], sites = bases, self.sites()
        expected, possible = [], []
        for layer in dict.fromkeys(site.layer or 0 for site in sites):
            site = f"{layer}.heads"
            by_head = len(self.inputs.ids), self.backend.spec.layers[layer].heads, -1
            change = (self.replacement(site) - base.values[site]).reshape(by_head)
            gradient = self._gradient.of(target)[site].reshape(by_head)
            expected.append(-(change * gradient).sum(axis=(0, 2)))
            possible.append((np.square(change).sum(axis=2) * np.square(gradient).sum(axis=2)).sum(axis=0))
        return [sites[index] for index in best_by_turns([expected, possible], self._candidates)]


class HarmfulNeurons(NeuronSweep):
    def __init__(self, inputs: SweepInputs, candidates: int, gradient: SharedGradient) -> None:
        super().__init__(inputs, candidates)
        self._gradient = gradient

    def estimates(self, changes: dict[str, Floats], target: TargetLogit) -> list[Scores]:
        gradients = self._gradient.of(target)
        return [[-(change * gradients[site]).sum(axis=0) for site, change in changes.items()]]

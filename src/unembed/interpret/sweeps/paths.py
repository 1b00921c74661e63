"""Path patching, as in "Interpretability in the Wild" (Wang et al., 2022), appendix B.

A first run changes one head, holds every later attention layer's output at its base value, and reads the receivers.
The change therefore reaches them only through the residual stream and the MLPs. A second run puts in the receivers'
new values and nothing else, and is the one that is measured.
"""

from unembed.arrays import Floats
from unembed.engine.requests import Work
from unembed.errors import SettingError
from unembed.interpret.sweeps.heads import HeadSweep
from unembed.interpret.sweeps.runs import BaseRun, Edits
from unembed.interpret.sweeps.sweep import SweepInputs
from unembed.interventions.sites import layer_of, resolve_site


class PathSweep(HeadSweep):
    def __init__(self, inputs: SweepInputs) -> None:
        super().__init__(inputs)
        places = [resolve_site(name, self.backend).in_prompt(len(inputs.ids)) for name in inputs.to]
        if any(place.site == "embed" for place in places):
            raise SettingError("`to` can't be embed, which comes before every head.")
        # A held output can't also be read, so such a receiver is taken just before, where it has the same effect.
        self._receivers = [place._replace(site=place.site.replace(".attn", ".out")) for place in places]
        self._receiver_sites = {place.site for place in self._receivers}
        self._last_layer = max(layer_of(site) or 0 for site in self._receiver_sites)
        self.read_sites |= self._receiver_sites | {f"{layer}.attn" for layer in range(self._last_layer + 1)}

    def final_states(self, base: BaseRun, variants: list[Edits]) -> Work[list[Floats]]:
        sending_layer = min(layer_of(sender.site) or 0 for [sender] in variants)
        held = [f"{layer}.attn" for layer in range(sending_layer + 1, self._last_layer + 1)]
        second = [
            tuple(place.edit(run.values[place.site][:, place.columns]) for place in self._receivers)
            for run in (yield from base.rerun(variants, self._receiver_sites, held))
        ]
        return (yield from super().final_states(base, second))

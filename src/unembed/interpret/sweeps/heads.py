"""The sweep over each attention head's output `z`."""

from unembed.interpret.sweeps.sweep import Sweep, SweptSite
from unembed.interventions.sites import heads_of


class HeadSweep(Sweep):
    noun = "heads"

    def sites(self) -> list[SweptSite]:
        return [SweptSite(f"{layer}.{head}", layer, head) for layer, head in heads_of(self.backend)]

"""The sweep over every block at every position, which with a patch or with noise is called causal tracing."""

from unembed.interpret.sweeps.sweep import Sweep, SweptSite


class PositionSweep(Sweep):
    """Changes the residual stream after a block, or else what the block's attention or MLP adds to it."""

    noun = "positions"

    def sites(self) -> list[SweptSite]:
        suffix = f".{self.inputs.part}" if self.inputs.part else ""
        return [
            SweptSite(f"{layer}{suffix}@{position}", layer, position=position)
            for layer in range(len(self.backend.spec.layers))
            for position in range(len(self.inputs.ids))
        ]

"""The sweep over what each block's attention and MLP add to the residual stream."""

from unembed.interpret.sweeps.sweep import Sweep, SweptSite


class BlockSweep(Sweep):
    noun = "blocks"

    def sites(self) -> list[SweptSite]:
        layers = range(len(self.backend.spec.layers))
        return [SweptSite(f"{layer}.{part}", layer) for layer in layers for part in ("attn", "mlp")]

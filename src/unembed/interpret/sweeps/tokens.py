"""The sweep over each prompt token's embedding."""

from unembed.interpret.sweeps.sweep import Sweep, SweptSite


class TokenSweep(Sweep):
    noun = "tokens"

    def sites(self) -> list[SweptSite]:
        return [SweptSite(f"embed@{position}", None, position=position) for position in range(len(self.inputs.ids))]

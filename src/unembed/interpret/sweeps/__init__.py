"""Sweeps: change each of many sites in turn, and measure the effect on the target logit.

A kind of sweep is a file with a subclass of `Sweep`, and an entry in `SWEEPS`.
"""

from unembed.interpret.sweeps.blocks import BlockSweep
from unembed.interpret.sweeps.heads import HeadSweep
from unembed.interpret.sweeps.neurons import NeuronSweep
from unembed.interpret.sweeps.paths import PathSweep
from unembed.interpret.sweeps.positions import PositionSweep
from unembed.interpret.sweeps.sweep import Sweep, SweepInputs
from unembed.interpret.sweeps.tokens import TokenSweep

SWEEPS: dict[str, type[Sweep]] = {
    "heads": HeadSweep,
    "blocks": BlockSweep,
    "tokens": TokenSweep,
    "positions": PositionSweep,
    "neurons": NeuronSweep,
}


def sweep_for(kind: str, inputs: SweepInputs) -> Sweep:
    return PathSweep(inputs) if inputs.to else SWEEPS[kind](inputs)

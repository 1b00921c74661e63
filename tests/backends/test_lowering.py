"""What the kernels can't do exactly is rejected by name, and never run as something else."""

import pytest
import torch
from torch import nn

from unembed.backends.cpu.calibrate import WeightReader
from unembed.backends.cpu.lower import Lowering
from unembed.backends.cpu.storing import WeightWriter
from unembed.errors import KernelsUnavailable
from unembed.model.layers import Linear, Site


def lowered(forward):
    class Module(nn.Module):
        def __init__(self):
            super().__init__()
            self.linear, self.site = Linear(8, 8), Site("here", 8)
            self.linear.weight = nn.Parameter(torch.ones(8, 8), requires_grad=False)

        def forward(self, x, state):
            return forward(self, x, state)

    writer = WeightWriter(lambda data, is_aligned=True: 64, WeightReader({}, print), lanes=16)
    return Lowering(writer).program(Module(), width=8)


@pytest.mark.parametrize(
    ("forward", "name"),
    [
        (lambda m, x, state: m.linear(x).tanh(), "tanh"),
        (lambda m, x, state: m.linear(torch.relu(x)), "relu"),
        (lambda m, x, state: m.linear(x[:, ::2]), "getitem"),
        (lambda m, x, state: m.linear(x[1:, :]), "getitem"),
        (lambda m, x, state: m.linear(x + 1), "add"),
        (lambda m, x, state: x + x[:, :1], "add"),
        (lambda m, x, state: m.linear(x * 2), "mul"),
        (lambda m, x, state: m.linear(x=x), "linear"),
        (lambda m, x, state: x + m.linear.weight, "linear.weight"),
        (lambda m, x, state: m.linear(x)[:, :4], "output"),
        (lambda m, x, state: m.site(x, state) + x, "site"),
    ],
)
def test_a_node_that_is_not_known_exactly_is_rejected(forward, name):
    with pytest.raises(KernelsUnavailable, match=f"`{name}`"):
        lowered(forward)


def test_known_nodes_are_lowered():
    assert len(lowered(lambda m, x, state: x + m.site(m.linear(x[:, :8]), state)))

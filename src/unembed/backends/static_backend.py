"""The torch back end with its decode step compiled, as one graph for each of a few static shapes."""

import torch
from torch import Tensor

from unembed.backends.base import Run
from unembed.backends.torch_backend import TorchBackend
from unembed.checkpoint.locate import Checkpoint

_PADDING = Run([0], 0, [0])
_LEAST_PAGES = 8
_MOST_GRAPHS = 256


def bucket(size: int) -> int:
    return 1 << (size - 1).bit_length()


class StaticBackend(TorchBackend):
    first_pages = 127  # the cache's size is part of every graph, so it should seldom grow

    def __init__(self, checkpoint: Checkpoint, device: str, threads: int) -> None:
        super().__init__(checkpoint, device, threads)
        mode = "reduce-overhead" if device.startswith("cuda") else None  # that mode replays CUDA graphs
        self._compiled = torch.compile(self.decoder, fullgraph=True, dynamic=False, mode=mode)

    def _decode(self, runs: list[Run], parts: bool) -> Tensor:
        if parts:
            return self._step(runs, parts)
        for layer in self._kv_cache.layers:
            torch._dynamo.mark_static_address(layer)
        padded = runs + [_PADDING] * (bucket(len(runs)) - len(runs))
        pages = bucket(max(_LEAST_PAGES, *(len(run.slots) for run in runs)))
        with torch._dynamo.config.patch(recompile_limit=_MOST_GRAPHS):
            return self._step(padded, parts, pages, self._compiled)[: len(runs)]

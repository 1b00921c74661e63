"""The torch back end with its decode step compiled, as one graph for each of a few static shapes."""

import torch
from torch import Tensor

from unembed.backends.base import Placed
from unembed.backends.torch_backend import UNWANTED, TorchBackend
from unembed.checkpoint.locate import Checkpoint
from unembed.model.pass_state import Visitor

_PADDING = Placed(tokens=[0], start=0, handles=[UNWANTED])
_LEAST_PAGES = 8
_MOST_GRAPHS = 256


def bucket(size: int) -> int:
    return 1 << (size - 1).bit_length()


class StaticBackend(TorchBackend):
    # The memory's size is part of every graph, so it should seldom grow.
    first_pages = 126
    first_states = 14

    def __init__(self, checkpoint: Checkpoint, device: str, threads: int) -> None:
        super().__init__(checkpoint, device, threads)
        mode = "reduce-overhead" if device.startswith("cuda") else None  # that mode replays CUDA graphs
        self._compiled = torch.compile(self.decoder, fullgraph=True, dynamic=False, mode=mode)

    def _decode(self, feeds: list[Placed], visit: Visitor | None) -> Tensor:
        if visit or len(feeds[0].tokens) > 1:
            return super()._decode(feeds, visit)
        for tensor in (*self._pages.tensors.values(), *self._states.tensors.values()):
            torch._dynamo.mark_static_address(tensor)
        padded = feeds + [_PADDING] * (bucket(len(feeds)) - len(feeds))
        pages = bucket(max(_LEAST_PAGES, *(len(feed.handles) for feed in feeds)))
        with torch._dynamo.config.patch(recompile_limit=_MOST_GRAPHS):
            hidden: Tensor = self._compiled(*self._inputs(padded, pages, None))
        return hidden[: len(feeds)]

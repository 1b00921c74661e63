"""The CUDA backend, which extends the torch backend to run forward passes and the head on Triton kernels."""

from collections.abc import Callable, Collection

import numpy as np
import torch
from torch import Tensor

from unembed.arrays import Floats
from unembed.backends.base import AllocatedFeed
from unembed.backends.cuda.batch import BatchBuffer
from unembed.backends.cuda.fusion import FusedDecoder
from unembed.backends.cuda.graphs import Graphs, bucket
from unembed.backends.cuda.head import HostCopy, PendingLogits
from unembed.backends.edits import BatchedEdit
from unembed.backends.logits import Logits
from unembed.backends.torch_backend import TorchBackend, computing
from unembed.model.decoder import Decoder


class CudaBackend(TorchBackend):
    """Falls back to torch for passes that read or edit a site, and until `are_kernels_ready` returns true."""

    name = "kernels"
    first_pages = 30  # the graphs are captured again whenever the KV cache grows
    first_states = 6

    def __init__(self, decoder: Decoder, device: str, threads: int, are_kernels_ready: Callable[[], bool]) -> None:
        super().__init__(decoder, device, threads)
        self._are_kernels_ready = are_kernels_ready
        with computing(device, threads), torch.cuda.device(device):
            self._fused = FusedDecoder(decoder)
            self._buffer = BatchBuffer(decoder.spec.max_positions, device)
            self._graphs = Graphs(self._launch)
        self._memory_units = 0, 0  # when the graphs were captured
        self._started: tuple[Floats, PendingLogits] | None = None  # the head on the last pass's hidden states

    def _launch(self, rows: int) -> Tensor:
        with computing(self.device, self._threads):
            return self._fused(self._buffer.batch(rows, self._pages.tensors | self._states.tensors))

    def _forward(
        self, feeds: list[AllocatedFeed], sites: Collection[str], edits: dict[str, BatchedEdit], draft: bool
    ) -> tuple[Floats, dict[str, Floats]]:
        if sites or edits or not self._are_kernels_ready():
            return super()._forward(feeds, sites, edits, draft)
        rows = sum(len(feed.tokens) for feed in feeds)
        with torch.cuda.device(self.device):
            if self._memory_units != (units := (self._pages.units, self._states.units)):
                self._memory_units = units
                self._graphs.clear()
            self._buffer.fill(feeds, bucket(rows))
            on_device = self._graphs.run(bucket(rows))[:rows]
            copy = HostCopy(on_device)
            # A decode step's logits are asked for next. Launching the head now keeps the GPU from waiting for that.
            projection = self._start_head(on_device) if rows == len(feeds) else None
        hidden = copy.wait()
        self._started = (hidden, projection) if projection else None
        return hidden, {}

    def _start_head(self, hidden: Tensor) -> PendingLogits:
        with computing(self.device, self._threads), torch.cuda.device(self.device):
            return PendingLogits(self.decoder, hidden.to(self.device))

    def _project(self, hidden: Floats, draft: bool) -> list[Logits]:
        if not self._are_kernels_ready():
            return super()._project(hidden, draft)
        started, self._started = self._started, None
        if started and np.array_equal(started[0], hidden):
            return started[1].wait()
        return self._start_head(torch.tensor(hidden, dtype=torch.float32, device="cpu")).wait()

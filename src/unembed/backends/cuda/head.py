"""Computes logits on the GPU. Only each row's softmax sums and top k reach the host, unless more is asked for."""

from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from unembed.arrays import Floats, Ints
from unembed.backends.cuda.kernels.linear import linear
from unembed.backends.cuda.kernels.summary import SUMS, summarize
from unembed.backends.logits import TOP_IDS, Logits
from unembed.model.decoder import Decoder


class HostCopy:
    """Starts to copy a tensor to the host, behind the work that the GPU already has."""

    def __init__(self, tensor: Tensor) -> None:
        self._copy = tensor.to("cpu", non_blocking=True)
        self._done = torch.cuda.current_stream(tensor.device).record_event()

    def wait(self) -> Floats:
        self._done.synchronize()
        return self._copy.numpy()


class _DeviceLogits:
    """A batch's logits. They are copied to the host together, since what needs one whole row tends to need all."""

    def __init__(self, on_device: Tensor) -> None:
        self.on_device = on_device

    @cached_property
    def on_host(self) -> Floats:
        return HostCopy(self.on_device).wait()


class _DeviceRow:
    """The first `size` logits of one row of a matrix. `known` has those that are on the host already, by id."""

    def __init__(self, matrix: _DeviceLogits, index: int, size: int, known: dict[int, float]) -> None:
        self._matrix = matrix
        self._index = index
        self._size = size
        self._known = known

    def __len__(self) -> int:
        return self._size

    def __getitem__(self, ids: slice) -> _DeviceRow | Floats:
        start, stop, step = ids.indices(self._size)
        return _DeviceRow(self._matrix, self._index, stop, self._known) if (start, step) == (0, 1) else self.whole[ids]

    @property
    def whole(self) -> Floats:
        return self._matrix.on_host[self._index, : self._size]

    def __array__(self, dtype: None = None, copy: bool | None = None) -> Floats:
        return np.array(self.whole, dtype, copy=copy)

    def item(self, id: int) -> float:
        return self._known[id] if id in self._known else self.whole.item(id)

    def take(self, ids: Ints) -> Floats:
        if len(ids) <= len(self._known):
            found = list(map(self._known.get, ids.tolist()))
            if None not in found:
                return np.array(found, np.float32)
        return self.whole.take(ids)

    def copy(self) -> _DeviceRow:
        """Return this row without a reference to the others. The logits never change, so they needn't be copied."""
        if len(self._matrix.on_device) == 1:
            return self
        alone = self._matrix.on_device[self._index, None].clone()
        return _DeviceRow(_DeviceLogits(alone), 0, self._size, self._known)


class PendingLogits:
    """Launches the output projection on some hidden states. `wait` returns their logits."""

    def __init__(self, decoder: Decoder, hidden: Tensor) -> None:
        self._matrix = _DeviceLogits(decoder.logit_scale(linear(hidden, decoder.head.weight, decoder.head.bias)))
        self._summaries = HostCopy(summarize(self._matrix.on_device))

    def wait(self) -> list[Logits]:
        vocab = self._matrix.on_device.shape[1]
        summaries = self._summaries.wait()
        best = summaries[:, SUMS.value + TOP_IDS :][:, :vocab].astype(np.int64)
        rows = []
        for index, (peak, total, weighted, *values) in enumerate(summaries[:, : SUMS.value + TOP_IDS].tolist()):
            known = dict(zip(best[index].tolist(), values, strict=False))
            rows.append(Logits(_DeviceRow(self._matrix, index, vocab, known), peak, total, weighted, best[index]))
        return rows

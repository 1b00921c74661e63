"""Runs a pass as one CUDA graph, since launching its kernels one by one takes ten times as long as they do."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

_BUCKET_STEP = 32  # rows


def bucket(rows: int) -> int:
    """A pass is padded to a power of two, or to a multiple of 32 rows, so that a few graphs serve every size."""
    return min(1 << (rows - 1).bit_length(), math.ceil(rows / _BUCKET_STEP) * _BUCKET_STEP)


class Graphs:
    """`run` launches the kernels of a pass of so many rows, and returns its result."""

    def __init__(self, run: Callable[[int], Tensor]) -> None:
        self._run = run
        self._sizes_run: set[int] = set()
        self._stream = torch.cuda.Stream()
        self.clear()

    def clear(self) -> None:
        """A graph holds addresses, so it has to go when any tensor that it uses is replaced."""
        self._graphs: dict[int, tuple[torch.cuda.CUDAGraph, Tensor]] = {}
        self._pool = torch.cuda.graph_pool_handle()

    def run(self, rows: int) -> Tensor:
        """The result lasts until the next call. A size is captured the second time that it is asked for."""
        if rows not in self._graphs:
            if rows not in self._sizes_run:
                result = self._run(rows)  # which also loads the kernels, as can't be done during a capture
                self._sizes_run.add(rows)
                return result
            graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(graph, self._pool, self._stream, capture_error_mode="thread_local"):
                result = self._run(rows)
            self._graphs[rows] = graph, result
        graph, result = self._graphs[rows]
        graph.replay()
        return result

"""Runs a pass as one CUDA graph, since launching its kernels one by one takes ten times as long as they do."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

_BUCKET_ROWS = 32


def bucket(rows: int) -> int:
    """Round a pass's rows up to a power of two or a multiple of 32, so that a few graphs serve every size."""
    return min(1 << (rows - 1).bit_length(), math.ceil(rows / _BUCKET_ROWS) * _BUCKET_ROWS)


class Graphs:
    """Keeps a CUDA graph for each batch size. `run` launches the kernels for that many rows, and returns the result."""

    def __init__(self, run: Callable[[int], Tensor]) -> None:
        self._run = run
        self._sizes_run: set[int] = set()
        self._stream = torch.cuda.Stream()
        self.clear()

    def clear(self) -> None:
        """Drop all graphs. A graph holds addresses, so call this when any tensor that it uses is replaced."""
        self._graphs: dict[int, tuple[torch.cuda.CUDAGraph, Tensor]] = {}
        self._pool = torch.cuda.graph_pool_handle()

    def run(self, rows: int) -> Tensor:
        """Run a pass, whose result is valid until the next call. A size is captured the second time that it is run."""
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

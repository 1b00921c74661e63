"""Runs a pass as one CUDA graph, since launching its kernels one by one takes ten times as long as they do."""

from collections.abc import Callable

import torch
from torch import Tensor

from unembed.backends.cuda.batch import PassShape


class Graphs:
    """Keeps a CUDA graph for each shape of pass. `run` launches a pass's kernels, and returns the result."""

    def __init__(self, run: Callable[[PassShape], Tensor]) -> None:
        self._run = run
        self._shapes_run: set[PassShape] = set()
        self._stream = torch.cuda.Stream()
        self.clear()

    def clear(self) -> None:
        """Drop all graphs. A graph holds addresses, so call this when any tensor that it uses is replaced."""
        self._graphs: dict[PassShape, tuple[torch.cuda.CUDAGraph, Tensor]] = {}
        self._pool = torch.cuda.graph_pool_handle()

    def run(self, shape: PassShape) -> Tensor:
        """Run a pass, whose result is valid until the next call. A shape is captured the second time that it is run."""
        if shape not in self._graphs:
            if shape not in self._shapes_run:
                result = self._run(shape)  # which also loads the kernels, as can't be done during a capture
                self._shapes_run.add(shape)
                return result
            graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(graph, self._pool, self._stream, capture_error_mode="thread_local"):
                result = self._run(shape)
            self._graphs[shape] = graph, result
        graph, result = self._graphs[shape]
        graph.replay()
        return result

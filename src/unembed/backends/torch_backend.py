"""The back end that runs the decoder module as it is, on any torch device."""

import re
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from functools import partial
from itertools import accumulate

import numpy as np
import torch
from torch import Tensor

from unembed.arrays import Floats
from unembed.backends.base import Backend, MatrixName, Placed
from unembed.backends.edits import Rewrite
from unembed.backends.machine import require_memory
from unembed.backends.pages import PAGE, PagePool
from unembed.checkpoint.locate import Checkpoint
from unembed.checkpoint.spec import Spec
from unembed.checkpoint.tensors import stored_tensors
from unembed.errors import InputError, UnembedError
from unembed.model.leaves import PassState, Site, Visitor
from unembed.model.load import load_decoder


def check_device(name: str) -> None:
    match = re.fullmatch(r"cpu|mps|cuda(?::(\d+))?", name)
    if not match:
        raise InputError(f"No device {name!r}. Use cpu, cuda, cuda:N or mps.")
    if name == "mps" and not torch.backends.mps.is_available():
        raise InputError("This torch finds no Apple GPU. Use the CPU.")
    if name.startswith("cuda") and int(match[1] or 0) >= (count := torch.cuda.device_count()):
        devices = f"only cuda:0 to cuda:{count - 1}" if count else "no CUDA GPU"
        raise InputError(f"No device {name}: torch {torch.__version__} finds {devices}. Use the CPU.")


@contextmanager
def _computing(device: str, threads: int) -> Iterator[None]:
    """In float32 on our own number of threads, whatever mode the caller has put torch in and without changing it."""
    their_threads = torch.get_num_threads()
    torch.set_num_threads(threads)
    try:
        with torch.inference_mode(False), torch.no_grad(), torch.autocast(torch.device(device).type, enabled=False):
            yield
    except torch.OutOfMemoryError as error:
        raise UnembedError(f"{device} ran out of memory. Use a smaller model or input, or the CPU.") from error
    finally:
        torch.set_num_threads(their_threads)


class _KVCache:
    """A tensor a layer, which doubles when it is full. Page 0 is never handed out: padding rows write there."""

    def __init__(self, spec: Spec, device: str, threads: int, first_pages: int) -> None:
        self._spec = spec
        self._device = device
        self._threads = threads
        self._first_pages = first_pages
        self._pages = 1
        shape = (2, PAGE, spec.kv_heads, spec.head_dim)
        self.layers = [torch.zeros(shape, dtype=torch.float32, device=device) for _ in spec.layers]

    def grow(self) -> range:
        have = self._pages
        more = max(have, self._first_pages)
        if self._device == "cpu":
            require_memory(more * PAGE * self._spec.kv_bytes_per_token, "Growing the KV cache further")
        with _computing(self._device, self._threads):
            for i, layer in enumerate(self.layers):
                self.layers[i] = torch.nn.functional.pad(layer, (0, 0, 0, 0, 0, (have + more) * PAGE - layer.shape[1]))
        self._pages += more  # only now, since growing can fail part of the way
        return range(have, have + more)

    def wipe(self, handle: int) -> None:
        """Attention weighs unwritten positions by 0, which doesn't get rid of a NaN."""
        with _computing(self._device, self._threads):
            for layer in self.layers:
                layer[:, handle * PAGE : (handle + 1) * PAGE] = 0

    def copy(self, source: int, target: int) -> None:
        with _computing(self._device, self._threads):
            for layer in self.layers:
                layer[:, target * PAGE : (target + 1) * PAGE] = layer[:, source * PAGE : (source + 1) * PAGE]


class TorchBackend(Backend):
    name = "torch"
    first_pages = 3

    def __init__(self, checkpoint: Checkpoint, device: str, threads: int) -> None:
        check_device(device)
        if device == "cpu":
            require_memory(checkpoint.size, f"Loading {checkpoint.name}")
        tensors = stored_tensors(checkpoint.spec, checkpoint.weights)
        # On a CPU, widening a matrix at each use would cost more than the product itself.
        widen = device == "cpu"
        if widen:
            require_memory(4 * sum(tensor.parameters for tensor in tensors.values()), f"Loading {checkpoint.name}")
        elif device.startswith("cuda"):
            size = sum(tensor.size for tensor in tensors.values())
            require_memory(size, f"Loading {checkpoint.name} on {device}", torch.cuda.mem_get_info(device)[0])
        self.device = device
        self._threads = threads
        with _computing(device, threads):
            self.decoder = load_decoder(checkpoint.spec, tensors, device, widen)
            self._kv_cache = _KVCache(self.decoder.spec, device, threads, self.first_pages)
        sites = {site.name: site.width for site in self.decoder.modules() if isinstance(site, Site)}
        pool = PagePool(self._kv_cache, checkpoint.spec.width)
        super().__init__(self.decoder.spec, sites, pool)

    def _forward(
        self, feeds: list[Placed], sites: Collection[str], rewrites: dict[str, Rewrite], draft: bool
    ) -> tuple[Floats, dict[str, Floats]]:
        ends = list(accumulate(len(feed.tokens) for feed in feeds))
        hidden = np.empty((ends[-1], self.spec.width), np.float32)
        values: dict[str, Floats] = {site: np.empty((ends[-1], self.sites[site]), np.float32) for site in sites}

        def visit(rows: list[int], site: str, x: Tensor) -> Tensor:
            if site in rewrites:
                scale, shift = (torch.from_numpy(matrix[rows]).to(self.device) for matrix in rewrites[site])
                x = x * scale + shift
            if site in values:
                values[site][rows] = x.cpu().numpy()
            return x

        # Attention takes sequences of equal length: all single tokens go together, and longer feeds go alone.
        singles = [i for i, feed in enumerate(feeds) if len(feed.tokens) == 1]
        longer = [[i] for i, feed in enumerate(feeds) if len(feed.tokens) > 1]
        with _computing(self.device, self._threads):
            for group in filter(None, [singles, *longer]):
                rows = [row for i in group for row in range(ends[i] - len(feeds[i].tokens), ends[i])]
                visitor = partial(visit, rows) if values or rewrites else None
                hidden[rows] = self._decode([feeds[i] for i in group], visitor).cpu().numpy()
        return hidden, values

    def _decode(self, feeds: list[Placed], visit: Visitor | None) -> Tensor:
        """The hidden states of feeds with equally many tokens."""
        hidden: Tensor = self.decoder(*self._inputs(feeds, max(len(feed.handles) for feed in feeds), visit))
        return hidden

    def _inputs(self, feeds: list[Placed], pages: int, visit: Visitor | None) -> tuple[Tensor, Tensor, PassState]:
        """The decoder's arguments, with each sequence's pages padded to this many."""
        table = torch.tensor([feed.handles + [0] * (pages - len(feed.handles)) for feed in feeds])
        cells = (table[:, :, None] * PAGE + torch.arange(PAGE)).flatten(1).to(self.device)
        tokens = torch.tensor([feed.tokens for feed in feeds], device=self.device)
        starts = torch.tensor([feed.start for feed in feeds], device=self.device)
        positions = starts[:, None] + torch.arange(tokens.shape[1], device=self.device)
        state = PassState(cells.gather(1, positions).flatten(), cells, self._kv_cache.layers, visit)
        return tokens.flatten(), positions.flatten(), state

    def _apply(self, module: str, x: Floats) -> Floats:
        with _computing(self.device, self._threads):
            inputs = torch.tensor(x, dtype=torch.float32, device=self.device)
            result: Tensor = self.decoder.get_submodule(module)(inputs)
        return result.cpu().numpy()

    def rows(self, matrix: MatrixName, ids: list[int]) -> Floats:
        with _computing(self.device, self._threads):
            return self.decoder.get_parameter(f"{matrix}.weight")[ids].float().cpu().numpy()

    def mean_head_row(self) -> Floats:
        with _computing(self.device, self._threads):
            return self.decoder.head.mean_row().cpu().numpy()

    def final_norm(self) -> tuple[Floats, Floats]:
        weight, bias = self.decoder.norm.weight, self.decoder.norm.bias
        return weight.cpu().numpy().copy(), (torch.zeros_like(weight) if bias is None else bias).cpu().numpy().copy()

    def after_fork(self) -> None:
        raise UnembedError("A model on the torch back end can't be used after a fork. Start processes with `spawn`.")

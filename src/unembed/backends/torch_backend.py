"""The backend that runs the decoder module as it is, on any torch device."""

import math
import re
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from functools import cached_property, partial
from itertools import accumulate

import numpy as np
import torch
from torch import Tensor

from unembed.arrays import Floats
from unembed.backends.base import AllocatedFeed, Backend, MatrixName, Shortcut, VectorName
from unembed.backends.edits import BatchedEdit
from unembed.backends.logits import Logits
from unembed.backends.lora import lora_matrices
from unembed.backends.pages import PAGE_TOKENS
from unembed.checkpoint.locate import Checkpoint
from unembed.checkpoint.tensors import stored_tensors
from unembed.errors import InputError, UnembedError
from unembed.model.cached_layers import Attend, Convolve, DeltaRule, memory_shapes
from unembed.model.decoder import Decoder
from unembed.model.layers import Hook, Linear, PassState, Site
from unembed.model.load import CHUNK_ROWS, load_decoder, projections, readout_vectors
from unembed.systems.resources import require_memory

BLANK = 0  # the handle of a page or a recurrent state that stays all zeros
_DISCARDED = 1  # the handle that takes states which must be written somewhere, but are never read
type _Layers = Callable[[Tensor, Tensor, PassState], Tensor]  # gives the hidden states of tokens at some positions


def _check_device(name: str) -> None:
    match = re.fullmatch(r"cpu|mps|cuda(?::(\d+))?", name)
    if not match:
        raise InputError(f"No device {name!r}. Use cpu, cuda, cuda:N or mps.")
    if name == "mps" and not torch.backends.mps.is_available():
        raise InputError("This torch finds no Apple GPU. Use the CPU.")
    if name.startswith("cuda") and int(match[1] or 0) >= (count := torch.cuda.device_count()):
        devices = f"only cuda:0 to cuda:{count - 1}" if count else "no CUDA GPU"
        raise InputError(f"No device {name}: torch {torch.__version__} finds {devices}. Use the CPU.")


@contextmanager
def computing(device: str, threads: int) -> Iterator[None]:
    """Compute in float32 on this many threads, whatever mode the caller has put torch in, and then restore it."""
    callers_threads = torch.get_num_threads()
    torch.set_num_threads(threads)
    try:
        with torch.inference_mode(False), torch.no_grad(), torch.autocast(torch.device(device).type, enabled=False):
            yield
    except torch.OutOfMemoryError as error:
        raise UnembedError(f"{device} ran out of memory. Use a smaller model or input, or the CPU.") from error
    finally:
        torch.set_num_threads(callers_threads)


def load_onto(device: str, checkpoint: Checkpoint, threads: int) -> Decoder:
    """Load a checkpoint and its adapter onto a device, after checking that there is memory for them."""
    _check_device(device)
    if device == "cpu":
        require_memory(checkpoint.size, f"Loading {checkpoint.name}")
    tensors = stored_tensors(checkpoint.spec, checkpoint.weights, checkpoint.changes)
    dtype = None
    if device == "cpu":
        dtype = torch.float32  # converting a matrix at each use would cost more than the product itself
        require_memory(4 * sum(tensor.parameters for tensor in tensors.values()), f"Loading {checkpoint.name}")
    elif device.startswith("cuda"):
        size = sum(4 * tensor.parameters if tensor.is_quantized else tensor.size for tensor in tensors.values())
        require_memory(size, f"Loading {checkpoint.name} on {device}", torch.cuda.mem_get_info(device)[0])
    with computing(device, threads):
        decoder, _ = load_decoder(checkpoint.spec, tensors, lambda each, _: each.read().to(device, dtype).contiguous())
        decoder.to(device)
        if checkpoint.adapter:
            for name, matrices in lora_matrices(checkpoint.adapter, projections(decoder)).items():
                layer = decoder.get_submodule(name)
                assert isinstance(layer, Linear)
                down, up = (torch.tensor(matrix, device=device).contiguous() for matrix in matrices)
                layer.lora = down, up
    return decoder


class _Memory:
    """A tensor for each layer's cache, divided into units of `rows` slots. The tensors double when they are full.

    A unit is a page or a recurrent state. The units BLANK and _DISCARDED are never handed out.
    """

    def __init__(
        self, shapes: dict[str, tuple[int, ...]], rows: int, first_units: int, device: str, threads: int
    ) -> None:
        self.bytes_each = 4 * rows * sum(map(math.prod, shapes.values()))
        self._rows = rows
        self._first_units = first_units
        self._device = device
        self._threads = threads
        self.units = 2
        self.tensors = {
            key: torch.zeros((self.units * rows, *shape), dtype=torch.float32, device=device)
            for key, shape in shapes.items()
        }

    def grow(self) -> range:
        have = self.units
        more = max(have, self._first_units)
        if self._device == "cpu":
            require_memory(more * self.bytes_each, "Growing the KV cache further")
        with computing(self._device, self._threads):
            for key, tensor in self.tensors.items():
                padding = *[0, 0] * (tensor.dim() - 1), 0, (have + more) * self._rows - len(tensor)
                self.tensors[key] = torch.nn.functional.pad(tensor, padding)
        self.units += more  # this comes last, since growing can fail part of the way
        return range(have, have + more)

    def _unit(self, handle: int) -> list[Tensor]:
        return [tensor[handle * self._rows : (handle + 1) * self._rows] for tensor in self.tensors.values()]

    def wipe(self, handle: int) -> None:
        """Zero a unit, since attention multiplies unwritten positions by 0, which doesn't get rid of a NaN."""
        if self.tensors:
            with computing(self._device, self._threads):
                torch._foreach_zero_(self._unit(handle))

    def copy(self, source: int, target: int) -> None:
        if self.tensors:
            with computing(self._device, self._threads):
                torch._foreach_copy_(self._unit(target), self._unit(source))


class TorchBackend(Backend):
    name = "torch"
    first_pages = 2  # how many pages are allocated at first
    first_states = 2

    def __init__(self, decoder: Decoder, device: str, threads: int) -> None:
        self.decoder = decoder
        self.device = device
        self._threads = threads
        with computing(device, threads):
            self._pages = _Memory(memory_shapes(decoder, Attend), PAGE_TOKENS, self.first_pages, device, threads)
            self._states = _Memory(memory_shapes(decoder, Convolve, DeltaRule), 1, self.first_states, device, threads)
        self._unembed = decoder.unembed()
        sites = {site.name: site.width for site in decoder.modules() if isinstance(site, Site)}
        super().__init__(decoder.spec, sites, self._pages, self._states)

    def _forward(
        self, feeds: list[AllocatedFeed], sites: Collection[str], edits: dict[str, BatchedEdit], draft: bool
    ) -> tuple[Floats, dict[str, Floats]]:
        return self._run(self.decoder, feeds, sites, edits)

    def _forward_short(
        self, feeds: list[AllocatedFeed], sites: Collection[str], edits: dict[str, BatchedEdit], shortcut: Shortcut
    ) -> tuple[Floats, dict[str, Floats]]:
        decoder = self.decoder
        stops = [0 if site == "embed" else int(site.partition(".")[0]) + 1 for site in sites]
        blocks = range(shortcut.first_block, max(stops, default=len(decoder.blocks)))

        def run_blocks(tokens: Tensor, positions: Tensor, state: PassState) -> Tensor:
            entry = decoder.get_submodule(f"blocks.{blocks.start - 1}.residual_site" if blocks.start else "embed_site")
            x = entry(torch.zeros(len(tokens), self.spec.width, dtype=torch.float32, device=self.device), state)
            for index in blocks:
                x = decoder.blocks[index](x, None, positions, state)
            return decoder.norm(x)

        return self._run(run_blocks, feeds, sites, edits)

    def _run(
        self, layers: _Layers, feeds: list[AllocatedFeed], sites: Collection[str], edits: dict[str, BatchedEdit]
    ) -> tuple[Floats, dict[str, Floats]]:
        ends = list(accumulate(len(feed.tokens) for feed in feeds))
        hidden = np.empty((ends[-1], self.spec.width), np.float32)
        values: dict[str, Floats] = {site: np.empty((ends[-1], self.sites[site]), np.float32) for site in sites}

        def hook(rows: list[int], site: str, x: Tensor) -> Tensor:
            if site in edits:
                scale, shift = (torch.from_numpy(matrix[rows]).to(self.device) for matrix in edits[site])
                x = x * scale + shift
            if site in values:
                values[site][rows] = x.cpu().numpy()
            return x

        by_length: dict[int, list[int]] = {}  # Attention takes feeds of equal length, such as all decode steps.
        for i, feed in enumerate(feeds):
            by_length.setdefault(len(feed.tokens), []).append(i)
        with computing(self.device, self._threads):
            for group in by_length.values():
                rows = [row for i in group for row in range(ends[i] - len(feeds[i].tokens), ends[i])]
                group_hook = partial(hook, rows) if values or edits else None
                hidden[rows] = self._run_group(layers, [feeds[i] for i in group], group_hook).cpu().numpy()
        return hidden, values

    def _run_group(self, layers: _Layers, feeds: list[AllocatedFeed], hook: Hook | None) -> Tensor:
        """Return the final hidden states of feeds that have equally many tokens."""
        pages = max(len(feed.handles) for feed in feeds)
        page_table = torch.tensor([feed.handles + [BLANK] * (pages - len(feed.handles)) for feed in feeds])
        slots = (page_table[:, :, None] * PAGE_TOKENS + torch.arange(PAGE_TOKENS)).flatten(1).to(self.device)
        tokens = torch.tensor([feed.tokens for feed in feeds], device=self.device)
        starts = torch.tensor([feed.start for feed in feeds], device=self.device)
        positions = starts[:, None] + torch.arange(tokens.shape[1], device=self.device)
        initial_states = torch.tensor([feed.initial_state or BLANK for feed in feeds], device=self.device)
        new_states = {
            token: torch.tensor([feed.new_states.get(token, _DISCARDED) for feed in feeds], device=self.device)
            for token in sorted({token for feed in feeds for token in feed.new_states})
        }
        memory = self._pages.tensors | self._states.tensors
        state = PassState(memory, slots.gather(1, positions).flatten(), slots, initial_states, new_states, hook)
        return layers(tokens.flatten(), positions.flatten(), state)

    def _apply(self, module: torch.nn.Module, x: Floats) -> Floats:
        with computing(self.device, self._threads):
            inputs = torch.tensor(x, dtype=torch.float32, device=self.device)
            result: Tensor = module(inputs)
        return result.cpu().numpy()

    def _project(self, hidden: Floats, draft: bool) -> list[Logits]:
        return [Logits.of(row) for row in self._apply(self._unembed, hidden)]

    def _normalize(self, residual: Floats) -> Floats:
        return self._apply(self.decoder.norm, residual)

    def free_memory(self) -> int:
        return torch.cuda.mem_get_info(self.device)[0] if self.device.startswith("cuda") else super().free_memory()

    def rows(self, matrix: MatrixName, ids: list[int]) -> Floats:
        with computing(self.device, self._threads):
            return self.decoder.get_parameter(f"{matrix}.weight")[ids].float().cpu().numpy()

    @cached_property
    def _vectors(self) -> dict[str, Tensor]:
        with computing(self.device, self._threads):
            return readout_vectors(self.decoder, self.decoder.head.weight.split(CHUNK_ROWS))

    def vector(self, name: VectorName) -> Floats:
        return self._vectors[name].numpy()

    def after_fork(self) -> None:
        raise UnembedError("A model on the torch backend can't be used after a fork. Start processes with `spawn`.")

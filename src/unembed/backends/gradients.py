"""Gradients with respect to the activations at sites, which only the torch decoder can give."""

from collections.abc import Callable, Collection
from contextlib import nullcontext

import torch
from torch import Tensor

from unembed.arrays import Floats
from unembed.backends.base import Backend
from unembed.backends.edits import BatchedEdit, Edit
from unembed.backends.torch_backend import TorchBackend, computing, load_onto
from unembed.checkpoint.locate import Checkpoint
from unembed.model.cached_layers import Attend, Convolve, DeltaRule, memory_shapes
from unembed.model.layers import PassState


class Gradients:
    """Uses the backend's torch decoder. The CPU kernels have none, so beside them the checkpoint is loaded again."""

    def __init__(self, backend: Backend, checkpoint: Checkpoint, threads: int) -> None:
        self._threads = threads
        if isinstance(backend, TorchBackend):
            self._decoder, self._device = backend.decoder, backend.device
        else:
            self._decoder, self._device = load_onto("cpu", checkpoint, threads), "cpu"

    def _zeros(self, slots: int, *kinds: type[Attend | Convolve | DeltaRule]) -> dict[str, Tensor]:
        shapes = memory_shapes(self._decoder, *kinds).items()
        return {key: torch.zeros((slots, *shape), dtype=torch.float32, device=self._device) for key, shape in shapes}

    def output_norms(self, block: int) -> Floats:
        """Return the length of the vector that each of a block's neurons writes for an activation of 1."""
        with computing(self._device, self._threads):
            norms: Floats = self._decoder.get_parameter(f"blocks.{block}.down.weight").float().norm(dim=0).cpu().numpy()
        return norms

    def at(
        self, sites: Collection[str], ids: list[int], edits: tuple[Edit, ...], measure: Callable[[Tensor], Tensor]
    ) -> dict[str, Floats]:
        """Return the gradient of `measure` of the last position's logits at each site, with a row for each position."""
        activations: dict[str, Tensor] = {}

        def hook(site: str, x: Tensor) -> Tensor:
            if own := [edit for edit in edits if edit.site == site]:
                batched = BatchedEdit.identity(*x.shape)
                for edit in own:
                    batched.include(edit, 0, range(len(ids)))
                scale, shift = (torch.from_numpy(matrix).to(self._device) for matrix in batched)
                x = x * scale + shift
            if site in sites:
                activations[site] = x.requires_grad_()
            return x

        # The delta rule updates its state in place, so autograd has to keep copies. Importing that takes seconds.
        has_delta_rule = memory_shapes(self._decoder, DeltaRule)
        copying = torch.autograd.graph.allow_mutation_on_saved_tensors() if has_delta_rule else nullcontext()
        with computing(self._device, self._threads), torch.enable_grad(), copying:
            positions = torch.arange(len(ids), device=self._device)
            memory = self._zeros(len(ids), Attend) | self._zeros(1, Convolve, DeltaRule)
            state = PassState(memory, positions, positions[None], positions[:1], {}, hook)
            hidden = self._decoder(torch.tensor(ids, device=self._device), positions, state)
            value = measure(self._decoder.unembed()(hidden[-1:])[0])
            gradients = torch.autograd.grad(value, list(activations.values()))
        return {site: gradient.cpu().numpy() for site, gradient in zip(activations, gradients, strict=True)}

"""A random model of the same shape as the user's, which needs the same kernels but little memory."""

from dataclasses import dataclass
from functools import cache

import numpy as np
import torch
from torch import Tensor

from unembed.arrays import Floats
from unembed.backends.base import Backend, Feed
from unembed.backends.cuda.backend import CudaBackend
from unembed.backends.pages import KVSequence
from unembed.backends.torch_backend import TorchBackend
from unembed.checkpoint.spec import Spec
from unembed.model.decoder import Decoder
from unembed.model.layers import Embedding, Linear

# The tokens of each feed in each pass. Every kind of tile has its turn, and the last pass replays a graph.
_PASSES = ((40, 37), (20, 9), (1, 1), (1,), (1,))
_TOLERANCE = 1e-2  # as a share of the logits' spread. Rounding comes to far less, and any mistake to far more.


@dataclass(frozen=True)
class CudaSelfTestModel:
    spec: Spec
    dtypes: dict[str, torch.dtype]  # of each parameter
    ranks: dict[str, int]  # of each layer's adapter

    @classmethod
    def of(cls, decoder: Decoder) -> CudaSelfTestModel:
        dtypes = {name: weight.dtype for name, weight in decoder.named_parameters(remove_duplicate=False)}
        linears = {name: module for name, module in decoder.named_modules() if isinstance(module, Linear)}
        ranks = {name: len(module.lora[0]) for name, module in linears.items() if module.lora}
        return cls(decoder.spec, dtypes, ranks)

    def decoder(self, device: str) -> Decoder:
        """Build the decoder. To save memory, weights of one shape share a tensor, and embedding rows overlap."""

        @cache
        def random(*shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
            return torch.empty(shape, dtype=dtype, device=device).normal_(std=shape[-1] ** -0.5)

        torch.manual_seed(0)
        decoder = Decoder(self.spec)
        state = {}
        for name, empty in decoder.named_parameters():
            dtype = self.dtypes[name]
            if isinstance(decoder.get_submodule(name.rpartition(".")[0]), Embedding):
                state[name] = random(sum(empty.shape), dtype=dtype).as_strided(empty.shape, (1, 1))
            elif name.endswith("weight") and empty.dim() == 1:  # a norm's or a gain's
                state[name] = 1 + random(*empty.shape) / 10
            else:
                state[name] = random(*empty.shape, dtype=dtype)
        decoder.load_state_dict(state, assign=True)
        for name, rank in self.ranks.items():
            module = decoder.get_submodule(name)
            assert isinstance(module, Linear)
            module.lora = random(rank, module.weight.shape[1]), random(module.weight.shape[0], rank)
        return decoder.to(device)

    def _logits(self, backend: Backend) -> Floats:
        """Run the test passes, and return each row's top logit, its log-sum-exp and all its logits."""
        generator = np.random.default_rng(0)
        sequences = KVSequence(), KVSequence()
        rows = []
        for lengths in _PASSES:
            feeds = [
                Feed(sequences[i], generator.integers(self.spec.vocab, size=length).tolist())
                for i, length in enumerate(lengths)
            ]
            backend.forward(feeds)
            hidden = [feed.sequence.hidden(len(feed.sequence) - len(feed.tokens)) for feed in feeds]
            for row in backend.project(np.concatenate(hidden)):
                best = row.values[row.best[0]] if len(row.best) else row.peak
                rows.append(np.concatenate([[best, row.peak + np.log(row.total)], row.values]))
        return np.stack(rows)

    def mismatch(self, device: str) -> str | None:
        """Compile every kernel that the model can need, and say if they disagree with torch."""
        decoder = self.decoder(device)
        expected = self._logits(TorchBackend(decoder, device, threads=1))
        found = self._logits(CudaBackend(decoder, device, 1, are_kernels_ready=lambda: True))
        return None if np.abs(found - expected).max() <= _TOLERANCE * expected.std() else "they disagree with torch"

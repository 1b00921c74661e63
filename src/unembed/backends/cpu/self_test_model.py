"""A tiny random model that uses every operation of the kernels, for testing them against torch."""

import io
from itertools import cycle
from pathlib import Path

import numpy as np
import torch

from unembed.arrays import Floats
from unembed.backends import cache
from unembed.backends.base import Feed
from unembed.backends.cpu.backend import KernelBackend
from unembed.backends.cpu.calibrate import WeightReader, run_uncached
from unembed.backends.cpu.convert import write_programs
from unembed.backends.logits import Logits
from unembed.backends.pages import KVSequence
from unembed.checkpoint.spec import ActivationName, AttentionSpec, DeltaNet, ExpertsSpec, Rope, ShortConv, Spec
from unembed.model.decoder import Decoder
from unembed.model.layers import Activation
from unembed.systems import system

_SPEC = Spec(
    family="self_test",
    vocab=200,
    max_positions=512,
    width=72,
    layers=(
        AttentionSpec(heads=4, kv_heads=2, head_dim=24, scale=0.2, rope=Rope(16, 500.0)),
        AttentionSpec(heads=2, kv_heads=2, head_dim=40, scale=0.2, window=20, cap=5.0, gated=True),
        ShortConv(taps=3, bias=True),
        DeltaNet(heads=4, head_dim=16, key_heads=2, key_dim=16, taps=4),
    ),
    mlp_widths=(100,) * 4,
    activation="silu",
    eps=1e-5,
    tied=False,
    layer_norm=True,
    learned_positions=True,
    qk_norm="head",
    mlp_bias=True,
    embed_scale=8.0,
    residual_scale=0.5,
    logit_cap=20.0,
    experts=ExpertsSpec(blocks=(3,), count=6, chosen=4, width=40, gains=True, shared_gate=True),
)
_ACTIVATIONS: tuple[ActivationName, ...] = ("silu", "gelu", "gelu_tanh", "relu")
_BATCH_ROWS = (*range(1, 14), 200)  # every height of tile, and then more than a segment of attention
# These bound a pass's RMS error, relative to the logits' standard deviation. Correct kernels give 1e-6 and 0.1.
_EXACT_TOLERANCE = 1e-4
_DRAFT_TOLERANCE = 0.3


def _random_decoder() -> Decoder:
    """Make a decoder whose matrices cycle through the three dtypes, so that its draft model has both 5 and 8 bits."""
    decoder = Decoder(_SPEC)
    precisions = cycle((torch.bfloat16, torch.float16, torch.float32))
    state = {}
    for name, empty in decoder.named_parameters():
        values = torch.randn(empty.shape)
        if empty.dim() == 2 or ".experts." in name:
            state[name] = (values / empty.shape[-1] ** 0.5).to(next(precisions))
        else:
            state[name] = 1 + values / 4 if name.endswith(("weight", "gains")) else values / 10
    decoder.load_state_dict(state, assign=True)
    for block, activation in zip(decoder.blocks, _ACTIVATIONS, strict=True):
        block.activation = Activation(activation, gated=True)
    return decoder


def _prepared(decoder: Decoder, ids: list[int], lanes: int) -> cache.Entry:
    """Prepare the decoder in memory, so that a crash leaves nothing on disk."""
    writer = cache.EntryWriter(file := io.BytesIO())
    write_programs(writer, decoder, WeightReader({}, lambda cost: None), ids, lanes, int8=False, self_draft=True)
    memory = system.private_memory(file.tell())
    memory.write(file.getvalue())
    return cache.Entry(Path(), 0, writer.manifest, memory)


class SelfTestModel:
    def __init__(self, lanes: int) -> None:
        torch.manual_seed(0)
        decoder = _random_decoder()
        tokens = torch.randint(_SPEC.vocab, (sum(_BATCH_ROWS),))
        hidden = run_uncached(decoder, tokens)
        self._tokens: list[int] = tokens.tolist()
        self._expected: Floats = decoder.unembed()(hidden).numpy()
        self._prepared = _prepared(decoder, self._tokens, lanes)

    def _logits(self, backend: KernelBackend, draft: bool) -> list[Logits]:
        sequence = KVSequence()
        rows = []
        for count in _BATCH_ROWS:
            start = len(sequence)
            backend.forward([Feed(sequence, self._tokens[start : start + count])], ["embed"], draft)
            rows += backend.project(sequence.hidden(start), draft)
        return rows

    def _is_close(self, rows: list[Logits], allowed: float) -> bool:
        errors = (np.stack([row.values for row in rows]) - self._expected) / self._expected.std()
        by_pass = np.split(errors, np.cumsum(_BATCH_ROWS)[:-1])
        return all(np.sqrt(np.square(each).mean()) <= allowed for each in by_pass)

    def mismatch(self, code: bytes) -> str | None:
        """Describe what this machine code gets wrong, or return None if it is right."""
        backend = KernelBackend(_SPEC, code, self._prepared, threads=2)
        exact = self._logits(backend, draft=False)
        if not self._is_close(exact, _EXACT_TOLERANCE):
            return "their logits differ from torch's"
        for row in exact:
            sums_match = np.allclose(row[1:4], Logits.of(row.values)[1:4], rtol=_EXACT_TOLERANCE, atol=0)
            if row.best[0] != row.values.argmax() or not sums_match:
                return "their softmax differs from NumPy's"
        if not self._is_close(self._logits(backend, draft=True), _DRAFT_TOLERANCE):
            return "their quantised logits are far from torch's"
        return None

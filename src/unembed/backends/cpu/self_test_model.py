"""A tiny random model that uses every operation of the kernels, for testing them against torch."""

import io
import tempfile
from itertools import cycle
from pathlib import Path

import gguf
import numpy as np
import torch
from torch import Tensor

from unembed.arrays import Floats
from unembed.backends import cache
from unembed.backends.base import Feed
from unembed.backends.cpu.backend import KernelBackend
from unembed.backends.cpu.calibrate import WeightReader, run_uncached
from unembed.backends.cpu.convert import write_programs
from unembed.backends.logits import Logits
from unembed.backends.pages import KVSequence
from unembed.checkpoint.gguf.blocks import GgufTensor
from unembed.checkpoint.spec import ActivationName, AttentionSpec, DeltaNet, ExpertsSpec, Rope, ShortConv, Spec
from unembed.checkpoint.tensors import StoredTensor
from unembed.model.decoder import Decoder
from unembed.model.layers import Activation
from unembed.model.load import WeightSource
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
    mlp_widths=(512, 256, 256, 100),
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
# Some matrices are stacked from tensors of ggml's types, which between them need every kernel for such weights.
_QUANTIZED_PARTS = {
    "blocks.0.down.weight": {"Q4_K": 32, "Q6_K": 32, "Q8_0": 8},
    "blocks.1.down.weight": {"Q2_K": 32, "Q3_K": 32, "Q5_1": 8},
    "blocks.2.down.weight": {"IQ4_XS": 72},
}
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


def _quantized_part(kind: str, shape: tuple[int, int], file: Path) -> StoredTensor:
    """Write random blocks to a file, keeping those whose weights are neither huge nor too small to matter."""
    ggml_type = gguf.GGMLQuantizationType[kind]
    block_size, block_bytes = gguf.GGML_QUANT_SIZES[ggml_type]
    candidates = np.random.default_rng(0).integers(256, size=(2048, block_bytes), dtype=np.uint8)
    with np.errstate(all="ignore"):
        sizes = np.abs(gguf.dequantize(candidates, ggml_type)).max(axis=1)
    rows = np.resize(candidates[(sizes > 0.01) & (sizes < 0.3)], (shape[0], shape[1] // block_size * block_bytes))
    rows.tofile(file)
    return StoredTensor(kind, file, shape, kind, gguf=GgufTensor(kind, file, shape, kind, 0, rows.shape[1]))


def _quantize_some(decoder: Decoder, folder: Path) -> dict[Tensor, WeightSource]:
    """Give some of the decoder's matrices the values of quantised tensors, and return their sources."""
    sources: dict[Tensor, WeightSource] = {}
    for name, heights in _QUANTIZED_PARTS.items():
        weight = decoder.get_parameter(name)
        parts = {kind: _quantized_part(kind, (rows, weight.shape[1]), folder / kind) for kind, rows in heights.items()}
        sources[weight] = WeightSource(parts, None, None)
        weight.data = sources[weight].read()
    return sources


def _prepared(decoder: Decoder, reader: WeightReader, ids: list[int], lanes: int) -> cache.Entry:
    """Prepare the decoder in memory, so that a crash leaves nothing on disk."""
    with cache.EntryWriter(file := io.BytesIO()) as writer:
        write_programs(writer, decoder, reader, ids, lanes, int8=False, self_draft=True)
    memory = system.private_memory(file.tell())
    memory.write(file.getvalue())
    return cache.Entry(Path(), 0, writer.manifest, memory)


class SelfTestModel:
    def __init__(self, lanes: int, has_blocks: bool = True) -> None:
        torch.manual_seed(0)
        decoder = _random_decoder()
        tokens = torch.randint(_SPEC.vocab, (sum(_BATCH_ROWS),))
        self._tokens: list[int] = tokens.tolist()
        with tempfile.TemporaryDirectory() as folder:
            reader = WeightReader(_quantize_some(decoder, Path(folder)) if has_blocks else {}, lambda cost: None)
            self._prepared = _prepared(decoder, reader, self._tokens, lanes)
        self._expected: Floats = decoder.unembed()(run_uncached(decoder, tokens)).numpy()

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

"""The Triton kernels. Without a GPU they run in Triton's interpreter, which conftest.py turns on."""

import numpy as np
import pytest
import torch
from support.checkpoints import FAMILIES, random_ids, reference, reference_logprobs, save_random

pytest.importorskip("triton")

from unembed.backends.base import Feed
from unembed.backends.cuda.batch import BatchBuffer
from unembed.backends.cuda.fusion import FusedDecoder
from unembed.backends.cuda.graphs import bucket
from unembed.backends.cuda.kernels import linear
from unembed.backends.cuda.kernels.summary import summarize
from unembed.backends.logits import TOP_IDS, Logits
from unembed.backends.pages import KVSequence
from unembed.backends.torch_backend import TorchBackend, load_onto
from unembed.checkpoint.locate import locate

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
IDS = random_ids(40)
# The interpreter is slow, so it takes only the families that between them use every kernel and every fusion.
SLOW = [pytest.param(name, marks=pytest.mark.slow) for name in ("gpt_neox", "gemma4_text", "lfm3", "qwen3_5_text")]
SOME_FAMILIES = FAMILIES if DEVICE == "cuda" else ["gemma2", "ministral3", *SLOW]


def fewer_heads(family):
    if DEVICE == "cuda":
        return {}
    return {"num_attention_heads": 2} | ({} if family == "gpt_neox" else {"num_key_value_heads": 1})


class WithoutGraphs(TorchBackend):
    def _forward(self, feeds, sites, edits, draft):
        rows = sum(len(feed.tokens) for feed in feeds)
        buffer = BatchBuffer(self.spec.max_positions, DEVICE)
        buffer.fill(feeds, bucket(rows))
        batch = buffer.batch(bucket(rows), self._pages.tensors | self._states.tensors)
        return FusedDecoder(self.decoder)(batch)[:rows].cpu().numpy(), {}


@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # rows that only pad a pass hold anything
@pytest.mark.parametrize("family", SOME_FAMILIES)
def test_passes_that_mix_prefill_and_decoding_match_transformers(tmp_path, family):
    expected = reference_logprobs(reference(save_random(tmp_path, family, **fewer_heads(family))), IDS)
    backend = WithoutGraphs(load_onto(DEVICE, locate(tmp_path), 1), DEVICE, 1)
    sequences = KVSequence(), KVSequence()
    for counts in ((31,), (2, 1), (1,)):
        feeds = [Feed(each, IDS[len(each) :][:count]) for each, count in zip(sequences, counts, strict=False)]
        backend.forward(feeds)
    for sequence in sequences:
        logits = torch.tensor(np.stack([row.values for row in backend.project(sequence.hidden(0))]))
        np.testing.assert_allclose(logits.log_softmax(-1), expected[: len(sequence)], atol=1e-3, rtol=0)


def test_a_llama_block_has_four_fused_linear_layers_and_attention(tiny):
    decoder = load_onto(DEVICE, locate(tiny), 1)
    steps = [node.name.rstrip("_0123456789") for node in FusedDecoder(decoder)._graph.nodes]
    assert steps[3:] == ["embed", *["_linear", *["getitem"] * 3, "attend", *["_linear"] * 3] * 2, "norm", "output"]


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
@pytest.mark.parametrize("rows", [1, 3, 64, 288] if DEVICE == "cuda" else [1])  # the interpreter has no bf16 dot
def test_a_product_is_as_exact_as_in_float32(dtype, rows):
    generator = torch.Generator().manual_seed(0)
    # With no negative terms, rounding that always goes one way adds up.
    x, weight = torch.rand(rows, 8192, generator=generator), torch.rand(40, 8192, generator=generator).to(dtype)
    found = linear.linear(x.to(DEVICE), weight.to(DEVICE)).cpu()
    np.testing.assert_allclose(found, x.double() @ weight.double().T, rtol=2e-6)


@pytest.mark.parametrize("vocab", [27, 100, 49152, 262144] if DEVICE == "cuda" else [27, 100])
def test_the_summary_of_a_row_is_numpys(vocab):
    row = np.random.default_rng(0).normal(size=vocab).astype(np.float32) * 5
    row[5::3] = np.resize([0.0, -0.0, row.max()], len(row[5::3]))  # ties
    [summary] = summarize(torch.tensor(row[None], device=DEVICE)).cpu().numpy()
    best = (-row).argsort(kind="stable")[:TOP_IDS]
    assert summary[:3].tolist() == pytest.approx(Logits.of(row)[1:4], rel=1e-5)
    assert summary[3:][: len(best)].tolist() == row[best].tolist()
    assert summary[3 + TOP_IDS :][: len(best)].tolist() == best.tolist()

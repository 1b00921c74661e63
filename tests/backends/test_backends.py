import itertools
import os
import sys

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support.checkpoints import edit_weights, random_ids, save_random
from support.running import error_message, logits_of, projected

import unembed
from unembed.backends.base import Feed
from unembed.backends.logits import TOP_IDS, Logits
from unembed.backends.pages import PAGE_TOKENS, KVSequence
from unembed.systems import resources, system

IDS = random_ids(390)


@pytest.fixture(scope="module", params=["none", "int8"])
def by_threads(request, tmp_path_factory):
    folder = save_random(tmp_path_factory.mktemp("windowed"), "qwen3", torch.bfloat16)
    models = {n: unembed.load(folder, backend="kernels", threads=n, quantize=request.param) for n in (1, 2, 5)}
    return models, logits_of(models[1], IDS)


@given(threads=st.sampled_from([1, 2, 5]), cuts=st.sets(st.integers(1, 389), max_size=9), batched=st.integers(0, 40))
def test_bits_do_not_depend_on_threads_chunks_or_batch(by_threads, threads, cuts, batched):
    models, expected = by_threads
    backend, sequence = models[threads].backend, KVSequence()
    for start, end in itertools.pairwise(sorted({0, 200, *cuts, len(IDS)})):
        others = [Feed(KVSequence(), random_ids(batched, start))] if batched else []
        backend.forward([*others, Feed(sequence, IDS[start:end])])
        assert np.array_equal(projected(backend, sequence.hidden(start)), expected[start:end])


def test_the_kv_cache_holds_only_the_tokens_in_use(tiny):
    backend = unembed.load(tiny).backend
    backend.forward([Feed(KVSequence(), [5])])
    free, sequence = len(backend._allocator._free_pages), KVSequence()
    backend.forward([Feed(sequence, IDS[: 2 * PAGE_TOKENS + 1])])
    assert len(backend._allocator._free_pages) == free - 3
    del sequence
    assert len(backend._allocator._free_pages) == free


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--device", "cuda:99"], "No device cuda:99"),
        (["--device", "tpu"], "No device 'tpu'"),
        (["--device", "mps", "--backend", "kernels"], "needs the --device cpu or cuda"),
        (["--device", "cuda", "--quantize", "int8"], "CPU kernels"),
        (["--backend", "torch", "--quantize", "int8"], "CPU kernels"),
    ],
)
def test_devices_that_cannot_be_used(tiny, options, message):
    assert message in error_message("generate", "hi", "-m", tiny, *options)


@pytest.mark.skipif(sys.platform != "linux", reason="these are Linux's files")
@pytest.mark.parametrize(
    ("membership", "files", "cores"),
    [
        ("0::/a/b", {"a/cpu.max": "300000 100000", "a/b/cpu.max": "max 100000"}, 3),
        ("2:cpu,cpuacct:/", {"cpu,cpuacct/cpu.cfs_quota_us": "50000", "cpu,cpuacct/cpu.cfs_period_us": "100000"}, 1),
        ("2:cpu:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, 6),
    ],
)
def test_threads_follow_physical_cores_affinity_and_quotas(tmp_path, monkeypatch, membership, files, cores):
    for name, text in (files | {"membership": membership}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    monkeypatch.setattr(resources, "_CGROUPS", tmp_path)
    monkeypatch.setattr(resources, "_MEMBERSHIP", tmp_path / "membership")
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: set(range(12)))
    monkeypatch.setattr(system, "_core_of", lambda cpu: str(cpu // 2))
    assert resources.usable_cores() == cores


@pytest.mark.parametrize("vocab", [27, 331, 5000])
def test_the_kernels_summary_of_a_row_matches_numpy(tmp_path, vocab):
    folder = save_random(tmp_path, vocab_size=vocab)
    edit_weights(folder, lambda tensors: tensors["model.embed_tokens.weight"][5::3].fill_(0.1) is None)  # ties
    hidden = np.random.default_rng(0).normal(size=(9, 72)).astype(np.float32) * np.arange(9)[:, None] ** 2
    for row in unembed.load(folder, backend="kernels").backend.project(hidden):
        assert row[1:4] == pytest.approx(Logits.of(row.values)[1:4], rel=1e-5, abs=1e-12)
        assert row.best.tolist() == (-row.values).argsort(kind="stable")[:TOP_IDS].tolist()

"""The CUDA backend as a whole. These need a GPU, and conftest.py leaves them out where there is none."""

import json
import time

import numpy as np
import pytest
import torch
from support.checkpoints import random_ids, reference, reference_logprobs, save_random
from support.running import TIMEOUT_SECONDS, feed, run

import unembed
from unembed.backends import cache
from unembed.backends.base import Feed
from unembed.backends.pages import KVSequence
from unembed.errors import UnembedError

IDS = random_ids(390)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return save_random(tmp_path_factory.mktemp("cuda"), dtype=torch.bfloat16)


@pytest.fixture(scope="module")
def expected(folder):
    return reference_logprobs(reference(folder), IDS)


@pytest.fixture
def empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("UNEMBED_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path / "triton"))


def assert_close(logits, expected):
    np.testing.assert_allclose(torch.tensor(logits).log_softmax(-1), expected, atol=1e-3, rtol=0)


def verdicts():
    deadline = time.monotonic() + TIMEOUT_SECONDS
    while not (found := list(cache.readable_entries())) and time.monotonic() < deadline:
        time.sleep(0.1)
    return [entry.manifest["fault"] for entry in found]


def test_graphs_follow_the_kv_cache_as_it_grows(folder, expected):
    backend = unembed.load(folder, device="cuda", compile=True).backend
    sequences, first_units = [], backend._pages.units
    for step in range(40):
        sequences.append(KVSequence())
        feed(backend, sequences[-1], IDS[: 7 * step + 1])
        backend.forward([Feed(each, [IDS[len(each)]]) for each in sequences])
        rows = backend.project(np.stack([each.last_hidden for each in sequences]))
        assert_close(np.stack([row.values for row in rows]), expected[[len(each) - 1 for each in sequences]])
    assert backend._graphs._graphs
    assert backend._pages.units > 4 * (first_units + backend.first_pages)


def test_sampling_fetches_no_whole_row_unless_it_needs_one(folder, monkeypatch):
    from unembed.backends.cuda import head

    model, on_torch = (unembed.load(folder, device="cuda", backend=name) for name in ("kernels", "torch"))
    for settings in ({"top_k": 0}, {"repeat_penalty": 1.3}, {"regex": "[a-z ]+"}, {"top": 100}):
        texts = {each.generate("The cat", seed=1, max_tokens=20, **settings).text for each in (model, on_torch)}
        assert len(texts) == 1
    monkeypatch.delattr(head._DeviceLogits, "on_host")
    assert model.generate("The cat", seed=1).text == on_torch.generate("The cat", seed=1).text


def test_a_first_run_starts_on_torch_and_changes_over_within_a_text(folder, expected, empty_cache):
    backend, sequence = unembed.load(folder, device="cuda").backend, KVSequence()
    assert_close(feed(backend, sequence, IDS[:50]), expected[:50])
    assert not backend._graphs._sizes_run
    assert verdicts() == [None]
    time.sleep(2)  # for the child to end
    for position in range(50, 55):
        assert_close(feed(backend, sequence, [IDS[position]])[0], expected[position])
    assert backend._graphs._graphs


def test_a_short_command_leaves_the_kernels_compiled_without_waiting_for_them(folder, empty_cache):
    arguments = "-c", "from unembed.cli.main import generate; generate()", "The cat", "-m", folder, "--device", "cuda"
    first = json.loads(run("python", *arguments, "--seed", 1, "--format", "json").out)
    assert not list(cache.readable_entries())
    assert verdicts() == [None]
    assert json.loads(run("python", *arguments, "--seed", 1, "--format", "json").out)["text"] == first["text"]


def test_kernels_that_fail_their_check_are_not_used(folder, expected, empty_cache, monkeypatch, caplog):
    monkeypatch.setenv("CC", "no-such-compiler")  # which Triton needs
    backend = unembed.load(folder, device="cuda", compile=True).backend
    assert backend.name == "torch"
    assert "failed their self-check" in caplog.text
    assert_close(feed(backend, KVSequence(), IDS[:9]), expected[:9])
    with pytest.raises(UnembedError, match="no-such-compiler"):
        unembed.load(folder, device="cuda", backend="kernels")

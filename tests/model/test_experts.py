"""Mixtures of experts: their stored layouts, their routing rules, and what a pass may read."""

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from support.checkpoints import (
    FAMILIES,
    GRANITE_EXPERTS,
    edit_weights,
    random_ids,
    reference,
    reference_logprobs,
    save_random,
)
from support.running import RUNTIMES, always_speculate, assert_matches, feed, logits_of, logprobs_of

import unembed
from unembed.api.inventory import describe
from unembed.backends.pages import KVSequence
from unembed.model.load import ExpertsSource

IDS = random_ids(330)
QUICK = ("one-expert-a-token", "plain-sigmoid")
RULES = {
    "one-expert-a-token": ("olmoe", {"num_experts_per_tok": 1}),
    "every-expert": ("granitemoe", {"num_experts_per_tok": 7, "dtype": torch.bfloat16}),
    "every-second-block": ("qwen3_moe", {"mlp_only_layers": [], "decoder_sparse_step": 2, "norm_topk_prob": False}),
    "plain-sigmoid": ("lfm2_moe", {"use_expert_bias": False, "norm_topk_prob": False}),
    "granite-4": ("granitemoehybrid", GRANITE_EXPERTS),
}


@pytest.mark.parametrize(
    "rule", [pytest.param(rule, marks=() if rule in QUICK else pytest.mark.large) for rule in RULES]
)
def test_other_routing_rules_match_transformers(tmp_path, rule):
    family, changes = RULES[rule]
    expected = reference_logprobs(reference(save_random(tmp_path, family, **changes)), IDS)
    for runtime in RUNTIMES:
        assert_matches(unembed.load(tmp_path, **runtime.values[0]), IDS, expected)


@pytest.mark.parametrize("family", ["granitemoe", "qwen3_5_moe_text", "lfm2_moe", "olmoe"])
def test_the_published_layout_and_the_one_that_transformers_has_in_memory_both_load(tmp_path, family):
    published = save_random(tmp_path / "published", family)
    reference(published).save_pretrained(in_memory := tmp_path / "in_memory", save_original_format=False)
    names = [set(load_file(folder / "model.safetensors")) for folder in (published, in_memory)]
    assert [any(name.endswith("experts.gate_up_proj") for name in each) for each in names] == [False, True]
    models = [unembed.load(folder, tokenizer=published, backend="torch") for folder in (published, in_memory)]
    np.testing.assert_array_equal(*(logits_of(model, IDS[:20]) for model in models))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda tensors, name: tensors.pop(name), r"no tensor `layers.1.mlp.experts.6.down_proj.weight`"),
        (lambda tensors, name: tensors.update({name: torch.ones(5, 72)}), r"has shape \(5, 72\)"),
        (lambda tensors, name: tensors.update({name.replace("6", "7"): torch.ones(72, 83)}), "no use for"),
        (lambda tensors, name: tensors.update({name: tensors[name].half()}), "precision"),
    ],
    ids=["missing", "misshapen", "one too many", "of another precision"],
)
def test_an_odd_expert_is_rejected(tmp_path, change, message):
    save_random(tmp_path, "olmoe")
    edit_weights(tmp_path, lambda tensors: (change(tensors, "model.layers.1.mlp.experts.6.down_proj.weight"), None)[1])
    with pytest.raises(unembed.UnembedError, match=message):
        unembed.load(tmp_path, backend="torch")


@pytest.mark.parametrize("runtime", RUNTIMES)
def test_an_expert_that_is_not_chosen_is_never_run(tmp_path, runtime):
    """Expert 2 would overflow, and multiplying its output by a weight of 0 would give NaN."""

    def shun(tensors):
        tensors["model.layers.1.feed_forward.expert_bias"][2] = -100

    def spoil(tensors):
        for matrix in ("w1", "w3"):
            tensors[f"model.layers.1.feed_forward.experts.2.{matrix}.weight"] *= 1e30

    edit_weights(save_random(tmp_path, "lfm2_moe"), shun)
    expected = reference_logprobs(reference(tmp_path), IDS[:40])
    edit_weights(tmp_path, spoil)
    np.testing.assert_allclose(logprobs_of(unembed.load(tmp_path, **runtime), IDS[:40]), expected, atol=1e-3, rtol=0)


@pytest.fixture(scope="module")
def mixture(tmp_path_factory):
    return save_random(tmp_path_factory.mktemp("mixture"), "qwen3_moe", torch.bfloat16, mlp_only_layers=[])


@pytest.mark.parametrize("quantize", ["none", "int8"])
def test_logits_have_the_same_bytes_whatever_the_threads_and_the_batch(mixture, quantize, monkeypatch):
    monkeypatch.setattr(ExpertsSource, "read", None)  # Preparing must read one expert at a time.
    whole = logits_of(unembed.load(mixture, backend="kernels", quantize=quantize, threads=1), IDS)
    backend, sequence = unembed.load(mixture, backend="kernels", quantize=quantize, threads=3).backend, KVSequence()
    cuts = np.sort(np.random.default_rng(0).choice(np.arange(4, len(IDS)), 30, replace=False))
    parts = [feed(backend, sequence, part.tolist()) for part in np.split(np.array(IDS), [1, 2, 3, *cuts])]
    assert np.concatenate(parts).tobytes() == whole.tobytes()


def test_speculating_with_the_self_draft_changes_nothing(mixture, monkeypatch):
    always_speculate(monkeypatch)
    model = unembed.load(mixture, backend="kernels")
    steady = {"max_tokens": 40, "seed": 1, "ignore_eos": True}
    plain = model.generate(IDS[:9], speculate=False, **steady)
    drafts, forward = [], model.backend._forward
    monkeypatch.setattr(model.backend, "_forward", lambda *args: (drafts.append(args[-1]), forward(*args))[1])
    assert model.generate(IDS[:9], **steady).tokens == plain.tokens
    assert 0 < drafts.count(False) < 40 and any(drafts)


def test_a_description_counts_all_parameters_and_those_that_a_token_uses(tmp_path):
    theirs = reference(save_random(tmp_path, "qwen3_moe"))
    in_experts = sum(each.numel() for name, each in theirs.named_parameters() if ".experts." in name)
    count, chosen = (FAMILIES["qwen3_moe"][key] for key in ("num_experts", "num_experts_per_tok"))
    found = describe(str(tmp_path))
    assert found.parameters == theirs.num_parameters()
    assert found.experts.active_parameters == found.parameters - in_experts * (count - chosen) // count

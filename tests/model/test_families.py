import json
import shutil
from functools import cache

import numpy as np
import pytest
import torch
from support.checkpoints import (
    FAMILIES,
    GEMMA_EXPERTS,
    YARN,
    byte_level_tokenizer,
    random_ids,
    reference,
    reference_logprobs,
    save_random,
)
from support.running import RUNTIMES, assert_matches, logprobs_of
from transformers.pytorch_utils import Conv1D

import unembed
from unembed.checkpoint import families

LLAMA3 = YARN | {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0}
LONG_ROPE = {"rope_type": "longrope", "factor": 32.0, "short_factor": [1.0, 1.7, 2.9], "long_factor": [4.0, 8.0, 9.0]}
VARIANTS = {name: (name, {}) for name in FAMILIES} | {
    "bf16": ("llama", {"dtype": torch.bfloat16}),
    "float16": ("gpt_neox", {"dtype": torch.float16}),
    "gemma-bf16": ("gemma3_text", {"dtype": torch.bfloat16}),
    "sharded": ("llama", {"shard": "60KB"}),
    "biases-untied": ("llama", {"attention_bias": True, "mlp_bias": True, "tie_word_embeddings": False}),
    "linear": ("llama", {"rope_parameters": {"rope_type": "linear", "factor": 3.0, "rope_theta": 500.0}}),
    "llama3": ("llama", {"rope_parameters": LLAMA3}),
    "yarn": ("llama", {"rope_parameters": YARN}),
    "yarn-tuned": (
        "qwen2",
        {"rope_parameters": YARN | {"truncate": False, "beta_fast": 8, "mscale": 0.7, "mscale_all_dim": 1.3}},
    ),
    "sequential": ("gpt_neox", {"use_parallel_residual": False, "attention_bias": False, "hidden_act": "relu"}),
    "scaled-by-depth": ("gpt2", {"scale_attn_by_inverse_layer_idx": True, "tie_word_embeddings": False}),
    "longrope": ("phi3", {"original_max_position_embeddings": 340, "rope_parameters": LONG_ROPE}),
    "phi-qk-norm": ("phi", {"qk_layernorm": True}),
    "granite-no-rope": ("granitemoehybrid", {"position_embedding_type": None}),
    "keys-as-values": (
        "gemma4_text",
        {"attention_k_eq_v": True, "num_global_key_value_heads": 1, "hidden_size_per_layer_input": 0},
    ),
    "gemma4-experts": ("gemma4_text", GEMMA_EXPERTS),
    "convolutions-only": ("lfm2", {"full_attn_idxs": [], "conv_bias": True, "conv_L_cache": 5}),
    "lfm3-plain": (
        "lfm3",
        {
            "num_hidden_layers": 5,
            "layer_types": None,
            "use_attention_gate": False,
            "use_sandwich_norm": False,
            "attention_bias": True,
        },
    ),
    "one-wide-group": ("llama", {"num_attention_heads": 72, "num_key_value_heads": 1, "head_dim": 16}),
}
IDS = random_ids(330)  # longer than a window, a pass and a segment of attention
PROSE = (
    byte_level_tokenizer()
    .encode(
        "Quantising is tuned on ordinary writing, so it is checked on ordinary writing that it has not seen. "
        "A gardener who plants in spring must wait until autumn, and even then the weather has the last word. "
        "Nobody in the village could remember a drier year, or a better one for apples."
    )
    .ids
)


@pytest.fixture(scope="module", params=VARIANTS)
def case(request, tmp_path_factory):
    family, changes = VARIANTS[request.param]
    folder = save_random(tmp_path_factory.mktemp(request.param), family, **changes)
    yield folder, reference_logprobs(reference(folder), IDS)
    shutil.rmtree(folder, ignore_errors=True)  # so that the cache drops its copies


def test_every_family_has_a_case():
    assert {*FAMILIES, "qwen3_vl_text"} == set(families.FAMILIES)  # that one exists only inside a multimodal model


@pytest.mark.parametrize("runtime", RUNTIMES)
def test_prefill_and_decoding_match_transformers(case, runtime):
    assert_matches(unembed.load(case[0], **runtime), IDS, case[1])


def test_olmo3s_published_config_scales_rope_only_where_there_is_no_window(tmp_path):
    save_random(tmp_path, "olmo3", num_hidden_layers=4, layer_types=None)
    config = json.loads((tmp_path / "config.json").read_text())
    del config["rope_parameters"], config["layer_types"]
    scaling = {name: value for name, value in YARN.items() if name != "rope_theta"}
    (tmp_path / "config.json").write_text(json.dumps(config | {"rope_theta": 500_000, "rope_scaling": scaling}))
    assert_matches(unembed.load(tmp_path), IDS, reference_logprobs(reference(tmp_path), IDS))


@pytest.mark.slow
def test_kernels_built_for_avx2_match_transformers(case, monkeypatch):
    monkeypatch.setenv("UNEMBED_ISA", "avx2")
    assert_matches(unembed.load(case[0], backend="kernels"), IDS, case[1])


def rounded(tensor, bits):
    """Round to nearest in groups of 32 along the last axis, as in llama.cpp's Q8_0."""
    groups = tensor.split(32, -1)
    steps = [group.abs().amax(-1, keepdim=True) / (2 ** (bits - 1) - 1) + 1e-30 for group in groups]
    return torch.cat([(group / step).round() * step for group, step in zip(groups, steps, strict=True)], -1)


@cache
def plainly_quantised(folder, bits):
    model = reference(folder)
    for layer in model.modules():
        if isinstance(layer, torch.nn.Linear | Conv1D):
            weight = layer.weight.T if isinstance(layer, Conv1D) else layer.weight
            weight.copy_(rounded(weight, bits))
            layer.register_forward_pre_hook(lambda _, args: rounded(args[0], 8))
    return reference_logprobs(model, PROSE)


@pytest.mark.parametrize("isa", ["", pytest.param("avx2", marks=pytest.mark.slow)])
def test_quantised_copies_are_as_close_as_plain_rounding(case, isa, monkeypatch):
    """Random weights have no structure to exploit, so the two errors are draws of about the same size."""
    monkeypatch.setenv("UNEMBED_ISA", isa)
    folder = case[0]
    expected = reference_logprobs(reference(folder), PROSE)

    def divergence(found):
        return (np.exp(expected) * (expected - found)).sum(-1).mean()

    int8 = logprobs_of(unembed.load(folder, quantize="int8"), PROSE)
    draft = logprobs_of(unembed.load(folder, backend="kernels"), PROSE, draft=True)
    assert 0 < divergence(int8) < 1.5 * divergence(plainly_quantised(folder, 8))
    assert 0 < divergence(draft) < 1.5 * divergence(plainly_quantised(folder, 5))

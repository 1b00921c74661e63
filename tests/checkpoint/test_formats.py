"""Checkpoints in all their common forms give the same logits as a clean one."""

import json
import shutil

import numpy as np
import pytest
import torch
from support.checkpoints import (
    byte_level_tokenizer,
    edit_json,
    edit_weights,
    random_ids,
    reference,
    reference_logprobs,
    save_random,
)
from support.running import logits_of, logprobs_of

import unembed

IDS = random_ids(60)
EMBED = "model.embed_tokens.weight"


def logits(folder):
    return logits_of(unembed.load(folder, backend="torch"), IDS)


def without_prefix(tensors):
    return {name.removeprefix("model."): tensor for name, tensor in tensors.items()}


@pytest.mark.parametrize(
    "change",
    [
        without_prefix,
        lambda tensors: tensors | {"lm_head.weight": tensors[EMBED].clone()},
        lambda tensors: tensors.update({"lm_head.weight": tensors.pop(EMBED)}),
        lambda tensors: tensors | {"model.layers.0.self_attn.rotary_emb.inv_freq": torch.ones(6)},
        lambda tensors: {f"_orig_mod.{name}": tensor for name, tensor in tensors.items()},
        lambda tensors: {f"module.net.{name}": tensor for name, tensor in tensors.items()},
        lambda tensors: {name.replace(".mlp", "._checkpoint_wrapped_module.mlp"): t for name, t in tensors.items()},
    ],
    ids=[
        "no prefix",
        "tied head stored too",
        "only the head stored",
        "old buffers",
        "compiled",
        "held",
        "wrapped inside",
    ],
)
def test_ways_of_storing_tied_weights_load_alike(tiny, folder, change):
    edit_weights(folder, change)
    assert np.array_equal(logits(folder), logits(tiny))
    decoder = unembed.load(folder, backend="torch").backend.decoder
    assert decoder.head.weight is decoder.embed.weight


@pytest.mark.parametrize("backend", ["kernels", "torch"])
def test_a_tied_head_that_differs_is_used_as_transformers_uses_it(folder, backend):
    edit_weights(folder, lambda tensors: tensors | {"lm_head.weight": tensors[EMBED].flip(0)})
    model = unembed.load(folder, backend=backend)
    np.testing.assert_allclose(logprobs_of(model, IDS), reference_logprobs(reference(folder), IDS), atol=1e-3)
    assert not model.backend.spec.tied


@pytest.mark.parametrize(
    ("family", "new", "old"),
    [
        (
            "llama",
            {"rope_parameters": {"rope_type": "linear", "factor": 2.0, "rope_theta": 300.0}},
            {"rope_theta": 300, "rope_scaling": {"type": "linear", "factor": 2}},
        ),
        (
            "gpt_neox",
            {"rope_parameters": {"rope_type": "default", "partial_rotary_factor": 0.5, "rope_theta": 300.0}},
            {"rotary_emb_base": 300, "rotary_pct": 0.5},
        ),
        (
            "gemma3_text",
            {
                "rope_parameters": {
                    "sliding_attention": {"rope_type": "default", "rope_theta": 50.0},
                    "full_attention": {"rope_type": "linear", "factor": 8.0, "rope_theta": 300.0},
                }
            },
            {"rope_theta": 300, "rope_local_base_freq": 50, "sliding_window_pattern": 2}
            | {"rope_scaling": {"rope_type": "linear", "factor": 8.0}},
        ),
        ("qwen2", {}, {}),
        ("smollm3", {}, {}),
    ],
)
def test_old_and_new_config_spellings_give_equal_logits(tmp_path, family, new, old):
    folder = save_random(tmp_path, family, **new)
    expected = logits(folder)
    np.testing.assert_allclose(
        torch.tensor(expected).log_softmax(-1), reference_logprobs(reference(folder), IDS), atol=1e-3
    )
    edit_json(folder / "config.json", drop=("rope_parameters", "layer_types", "no_rope_layers"), **old)
    assert np.array_equal(logits(folder), expected)


def test_json_files_saved_on_windows_load(tiny, folder):
    for path in folder.glob("*.json"):
        path.write_bytes(b"\xef\xbb\xbf" + path.read_bytes().replace(b"\n", b"\r\n"))
    assert np.array_equal(logits(folder), logits(tiny))


def test_gpt2_folders_need_only_vocab_and_merges(tmp_path):
    whole = unembed.Model("gpt2")
    for name in ("config.json", "model.safetensors"):
        shutil.copy(whole.checkpoint.folder / name, tmp_path)
    whole.tokenizer.inner.model.save(str(tmp_path))
    text = "Héllo  wörld's 123 🙂<|endoftext|>\n\nnext"
    assert unembed.Model(tmp_path).tokenizer.encode(text) == whole.tokenizer.encode(text)


def test_a_tokenizer_left_padding_and_truncating_does_neither(folder):
    tokenizer = type(byte_level_tokenizer()).from_str(byte_level_tokenizer().to_str())
    tokenizer.enable_truncation(3)
    tokenizer.enable_padding(length=50)
    tokenizer.save(str(folder / "tokenizer.json"))
    text = "The cat sat on the mat"
    assert unembed.Model(folder).tokenizer.encode(text) == byte_level_tokenizer().encode(text).ids


def test_a_model_is_found_by_file_and_under_checkpoints(tiny, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    mine = shutil.copytree(tiny, tmp_path / "checkpoints" / "mine")
    (mine / "model.safetensors").rename(mine / "tuned.safetensors")
    (tmp_path / "gpt2").write_text(json.dumps("notes that share an alias's name"))
    assert unembed.Model("mine").checkpoint.weights == (mine / "tuned.safetensors",)
    assert unembed.Model("checkpoints/mine/tuned.safetensors").checkpoint.folder == mine
    assert unembed.Model("gpt2").name == "openai-community/gpt2"


def test_a_named_file_decides_between_an_old_save_and_newer_shards(tiny, tmp_path):
    newer = logits(save_random(tmp_path, shard="60KB", seed=1))
    shutil.copy(tiny / "model.safetensors", tmp_path)
    shard = min(tmp_path.glob("*-of-*"))
    with pytest.raises(unembed.CheckpointError, match=f"both model.safetensors and shards such as {shard.name}"):
        unembed.load(tmp_path)
    assert np.array_equal(logits(tmp_path / "model.safetensors"), logits(tiny))
    for path in (shard, tmp_path / "model.safetensors.index.json"):
        assert np.array_equal(logits(path), newer)
    with pytest.raises(unembed.CheckpointError, match="from another save"):
        unembed.load(shutil.copy(shard, tmp_path / "model-00001-of-00099.safetensors"))

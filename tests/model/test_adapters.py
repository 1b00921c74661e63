"""LoRA adapters, as PEFT saves them and against what PEFT computes."""

import math
import shutil

import numpy as np
import peft
import pytest
import torch
from safetensors.torch import load_file, save_file
from support.checkpoints import (
    FAMILIES,
    MIXTURES,
    VOCAB,
    edit_json,
    random_ids,
    reference,
    reference_logprobs,
    save_random,
)
from support.running import error_message, logprobs_of, run, run_json

import unembed
from unembed.backends import cache

IDS = random_ids(60)
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")  # PEFT's advice on these unusual settings


@torch.no_grad()
def save_adapter(base, folder, seed=0, vocab=None, dtype=torch.float32, **settings):
    """Save a random adapter, and return the log-probabilities that PEFT gives after loading it again."""

    def fresh():
        model = reference(base)
        if vocab:
            model.resize_token_embeddings(vocab, mean_resizing=False)
        return model

    model = peft.get_peft_model(fresh(), peft.LoraConfig(**{"r": 4, "target_modules": "all-linear"} | settings))
    generator = torch.Generator().manual_seed(seed)
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.add_(torch.randn(parameter.shape, generator=generator) * 0.1)
    model.save_pretrained(folder)
    path = folder / "adapter_model.safetensors"
    save_file({name: tensor.to(dtype, copy=True) for name, tensor in load_file(path).items()}, path)
    return reference_logprobs(peft.PeftModel.from_pretrained(fresh(), folder).eval(), IDS)


def assert_matches(base, folder, expected):
    assert np.abs(expected[:, :VOCAB] - reference_logprobs(reference(base), IDS)).max() > 0.05
    for backend in ("kernels", "torch"):
        found = logprobs_of(unembed.load(base, adapter=folder, backend=backend), IDS)
        np.testing.assert_allclose(found, expected, atol=1e-3, rtol=0)


@pytest.mark.parametrize("family", [family for family in FAMILIES if family not in MIXTURES])
def test_every_linear_layer_of_every_family(tmp_path, family):
    base = save_random(tmp_path / "base", family)
    assert_matches(base, tmp_path / "lora", save_adapter(base, tmp_path / "lora", fan_in_fan_out=family == "gpt2"))


def test_a_mixture_of_experts_takes_an_adapter_on_its_attention_and_shared_expert(tmp_path):
    base = save_random(tmp_path / "base", "granitemoeshared")
    targets = r".*(self_attn\..*|shared_mlp\..*_linear)"
    assert_matches(base, tmp_path / "lora", save_adapter(base, tmp_path / "lora", target_modules=targets))


def test_an_adapter_on_the_experts_is_rejected_in_both_of_its_forms(tmp_path):
    base = save_random(tmp_path / "base", "olmoe")
    save_adapter(base, stacked := tmp_path / "stacked", target_modules=[], target_parameters=["experts.down_proj"])
    with pytest.raises(unembed.CheckpointError, match=r"target_parameters.*merge_and_unload"):
        unembed.load(base, adapter=stacked)
    save_adapter(base, separate := tmp_path / "separate", target_modules=["q_proj"])
    path = separate / "adapter_model.safetensors"
    save_file(renamed("self_attn.q_proj", "mlp.experts.3.up_proj")(load_file(path)), path)
    with pytest.raises(unembed.CheckpointError, match=r"tunes the experts.*merge_and_unload"):
        unembed.load(base, adapter=separate)


CASES = {
    "alpha": {"lora_alpha": 13, "target_modules": ["q_proj", "v_proj"]},
    "rslora": {"use_rslora": True, "r": 9},
    "patterns": {
        "rank_pattern": {"k_proj": 2, r"layers\.1\.mlp.*": 37},
        "alpha_pattern": {"^model.layers.0.mlp.up_proj": 3},
    },
    "one-layer": {"layers_to_transform": [1], "target_modules": ["up_proj"]},
    "bf16": {"dtype": torch.bfloat16},
    "tied-head": {"target_modules": ["lm_head", "o_proj"]},
    "tied-embedding": {"target_modules": ["embed_tokens"]},
    "both-tied": {"target_modules": ["embed_tokens"], "ensure_weight_tying": True},
    "saved-head": {"modules_to_save": ["lm_head"]},
    "saved-embedding": {"modules_to_save": ["embed_tokens"]},
    "saved-both-tied": {"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True},
    "saved-norms": {"modules_to_save": ["norm", "down_proj"], "target_modules": ["q_proj"]},
    "mica": {"init_lora_weights": "mica"},
    "nora": {"init_lora_weights": "nora"},
    "new-tokens": {"vocab": VOCAB + 5, "modules_to_save": ["embed_tokens", "lm_head"]},
    "new-tokens-untrained": {"vocab": VOCAB + 5},
}


@pytest.mark.parametrize("settings", CASES.values(), ids=CASES)
def test_ways_of_tuning(tiny, tmp_path, settings):
    assert_matches(tiny, tmp_path, save_adapter(tiny, tmp_path, **settings))


def test_tuned_biases(tmp_path):
    base = save_random(tmp_path / "base", "gpt_neox")
    assert_matches(base, tmp_path / "lora", save_adapter(base, tmp_path / "lora", bias="all"))


@pytest.fixture(scope="module")
def lora(tiny, tmp_path_factory):
    save_adapter(tiny, folder := tmp_path_factory.mktemp("lora"))
    return folder


def test_adapters_share_the_prepared_copy_and_nothing_that_was_computed(tiny, model, lora, tmp_path):
    save_adapter(tiny, tmp_path, seed=1)
    before = cache.entries()
    models = [model, unembed.load(lora), unembed.load(tiny, adapter=tmp_path)]
    assert cache.entries() == before
    scores = [each.score(IDS).logprob for each in models * 2]
    assert scores[:3] == scores[3:]
    assert len(set(scores)) == 3
    np.testing.assert_array_equal(models[1].embeddings(), model.embeddings())


def test_the_draft_and_int8_are_adapted_too(tiny, lora):
    adapted = unembed.load(lora)
    exact = logprobs_of(adapted, IDS)
    gap = np.abs(logprobs_of(unembed.load(tiny), IDS) - exact).mean()
    assert np.abs(logprobs_of(adapted, IDS, draft=True) - exact).mean() < gap / 4
    assert np.abs(logprobs_of(unembed.load(lora, quantize="int8"), IDS) - exact).mean() < gap / 4
    seeded = {"seed": 1, "max_tokens": 40, "ignore_eos": True}
    assert adapted.generate(IDS, **seeded).tokens == adapted.generate(IDS, speculate=False, **seeded).tokens


def test_the_commands_take_an_adapter_either_way(tiny, lora):
    expected = unembed.load(lora).score("The cat").logprob
    for options in (["-m", lora], ["--adapter", lora], ["-m", tiny, "--adapter", lora / "adapter_model.safetensors"]):
        assert run_json("unembed", "score", "The cat", *options)["logprob"] == expected
    compared = run_json("unembed", "compare", "The cat", "-m", tiny, "--adapter", lora)
    assert compared["logprobs"][1] == expected != compared["logprobs"][0]
    assert compared["models"] == [str(tiny), f"{tiny} + {lora}"]


Q = "base_model.model.model.layers.0.self_attn.q_proj.lora_A.weight"


def renamed(old, new):
    return lambda tensors: {name.replace(old, new): tensor for name, tensor in tensors.items()}


@pytest.mark.parametrize("backend", ["kernels", "torch"])
@pytest.mark.parametrize(
    ("config", "change", "message"),
    [
        ({"use_dora": True}, dict, "use_dora"),
        ({"peft_type": "IA3"}, dict, "Only LoRA"),
        ({"init_lora_weights": "pissa"}, dict, "changes the base"),
        ({"task_type": "SEQ_CLS"}, dict, "predict tokens"),
        ({"r": 5}, dict, "rank 5"),
        ({}, renamed("layers.1", "layers.7"), "layers.7.*fits nothing"),
        ({}, renamed("q_proj", "query"), "query.*fits nothing"),
        ({}, renamed("model.model.", "model.encoder."), "fits nothing"),
        ({}, lambda tensors: tensors | {Q: torch.ones(4, 9)}, "fits nothing"),
        ({}, lambda tensors: tensors | {"base_model.model.score.weight": torch.ones(2, 72)}, "score.*fits nothing"),
        ({}, lambda tensors: tensors | {Q: tensors[Q] * math.nan}, "NaN"),
        ({}, lambda tensors: {name: t for name, t in tensors.items() if name != Q}, "not a pair"),
        ({}, lambda tensors: {}, "would change nothing"),
    ],
)
def test_what_would_not_be_the_adapters_output_is_rejected(tiny, lora, tmp_path, backend, config, change, message):
    folder = shutil.copytree(lora, tmp_path / "lora")
    edit_json(folder / "adapter_config.json", **config)
    save_file(change(load_file(lora / "adapter_model.safetensors")), folder / "adapter_model.safetensors")
    with pytest.raises(unembed.CheckpointError, match=message):
        unembed.load(tiny, adapter=folder, backend=backend)


def test_an_adapter_whose_base_has_moved_says_how_to_name_it(tiny, lora, tmp_path):
    folder = shutil.copytree(lora, tmp_path / "lora")
    edit_json(folder / "adapter_config.json", base_model_name_or_path="/content/drive/base")
    assert f"with --adapter {folder}" in error_message("generate", "hi", "-m", folder)
    run("generate", "hi", "-n", 1, "-m", tiny, "--adapter", folder)


def test_weights_saved_with_the_adapter_still_in_them_are_named(tiny, folder):
    model = peft.get_peft_model(reference(tiny), peft.LoraConfig(target_modules=["q_proj"]))
    save_file({name: tensor.clone() for name, tensor in model.state_dict().items()}, folder / "model.safetensors")
    with pytest.raises(unembed.CheckpointError, match=r"LoRA adapter in them that was never merged.*base_layer"):
        unembed.load(folder)


def test_models_lists_nested_checkpoints_and_adapters(tiny, lora, tmp_path):
    shutil.copytree(lora, tmp_path / "checkpoints/run/checkpoint-20")
    shutil.copytree(tiny, tmp_path / "checkpoints/mine/small", ignore=shutil.ignore_patterns("tokenizer*"))
    listed = {each["name"]: each["base"] for each in run_json("unembed", "models", cwd=tmp_path)}
    assert (listed["checkpoints/run/checkpoint-20"], listed["checkpoints/mine/small"]) == (str(tiny), "")

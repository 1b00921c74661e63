"""GGUF files, against Transformers with the files' dequantised weights."""

from dataclasses import replace

import numpy as np
import peft
import pytest
import torch
from support.checkpoints import FAMILIES, GEMMA_EXPERTS, YARN, random_ids, reference, reference_logprobs, save_random
from support.gguf_files import converted, dequantized_reference
from support.running import RUNTIMES, assert_matches, logprobs_of

import unembed
from unembed.checkpoint.gguf.architectures import ARCHITECTURES
from unembed.checkpoint.locate import locate

IDS = random_ids(270)
LLAMA3 = YARN | {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0}
LONG_ROPE = {"rope_type": "longrope", "factor": 32.0, "short_factor": [1.0, 1.7, 2.9], "long_factor": [4.0, 8.0, 9.0]}
# GGUF has no GPT-Neo or OPT, and no way to give Gemma's queries another scale.
VARIANTS = {name: (name, {}) for name in FAMILIES if name not in ("gpt_neo", "opt")} | {
    "gemma2": ("gemma2", {"query_pre_attn_scalar": 20}),
    "gemma3_text": ("gemma3_text", {"query_pre_attn_scalar": 20}),
    "mistral": ("mistral", {"sliding_window": None}),
    **{name: (name, {"use_sliding_window": False}) for name in ("qwen2", "qwen3", "smollm3")},
    "qwen3_moe": ("qwen3_moe", {"use_sliding_window": False, "mlp_only_layers": []}),
    "biases-untied": ("llama", {"attention_bias": True, "mlp_bias": True, "tie_word_embeddings": False}),
    "llama3": ("llama", {"rope_parameters": LLAMA3}),
    "linear": ("llama", {"rope_parameters": {"rope_type": "linear", "factor": 3.0, "rope_theta": 500.0}}),
    "longrope": ("phi3", {"original_max_position_embeddings": 340, "rope_parameters": LONG_ROPE}),
    "sequential": ("gpt_neox", {"use_parallel_residual": False}),
    "gemma4-experts": ("gemma4_text", GEMMA_EXPERTS),
}
# In these, the length of every row is a whole number of ggml's blocks.
BLOCK_SIZES = {"hidden_size": 96, "intermediate_size": 64}
IN_BLOCKS = {
    "llama": BLOCK_SIZES,
    "gpt2": {"n_embd": 96, "n_inner": 64},
    "phi3": BLOCK_SIZES,
    "lfm3": BLOCK_SIZES,
    "qwen3_5_text": BLOCK_SIZES | {"head_dim": 16, "linear_value_head_dim": 32},
    "granitemoe": BLOCK_SIZES,
}


def save_variant(folder, name):
    family, changes = VARIANTS[name]
    return save_random(folder / "model", family, **changes)


def assert_close(path, expected, **options):
    found = logprobs_of(unembed.load(path, backend="torch", **options), IDS)
    np.testing.assert_allclose(found, expected, atol=1e-3, rtol=0)


@pytest.mark.parametrize("name", VARIANTS)
def test_every_family_matches_transformers_with_its_tensors_apart_or_fused(tmp_path, name):
    folder = save_variant(tmp_path, name)
    expected, contents = reference_logprobs(reference(folder), IDS), converted(folder)
    assert_close(contents.write(tmp_path / "apart.gguf"), expected)
    contents.fuse("attn_qkv_gate", "attn_qkv", "attn_gate")
    contents.fuse("ssm_beta_alpha", "ssm_beta", "ssm_alpha")
    contents.fuse("attn_qkv", "attn_q", "attn_k", "attn_v")
    contents.fuse("ffn_gate_up_exps", "ffn_gate_exps", "ffn_up_exps", axis=1)
    assert_close(contents.write(tmp_path / "fused.gguf"), expected)


def test_every_family_that_llama_cpp_has_is_read():
    others = {"ministral3", "olmo3", "gemma4_unified_text", "granitemoeshared"}  # These share an architecture.
    assert {family for family, _ in ARCHITECTURES.values()} | others >= FAMILIES.keys() - {"gpt_neo", "opt"}


@pytest.mark.parametrize(
    ("family", "kind"),
    [("llama", "Q4_0"), ("qwen3_5_text", "Q8_0"), ("granitemoe", "Q5_1")]
    + [pytest.param(family, "Q4_1", marks=pytest.mark.large) for family in ("gpt2", "phi3", "lfm3")]
    + [pytest.param("llama", kind, marks=pytest.mark.large) for kind in ("F16", "BF16", "MXFP4")],
)
@pytest.mark.parametrize("runtime", RUNTIMES)
def test_a_quantised_file_matches_its_dequantised_weights(tmp_path, family, kind, runtime):
    folder = save_random(tmp_path / "model", family, **IN_BLOCKS[family])
    expected = reference_logprobs(dequantized_reference(folder, kind), IDS)
    assert np.abs(expected - reference_logprobs(reference(folder), IDS)).max() > 2e-3
    assert_matches(unembed.load(converted(folder).write(tmp_path / "a.gguf", lambda _: kind), **runtime), IDS, expected)


@pytest.mark.parametrize("name", ["llama", "gemma3_text", "qwen3_5_moe_text"])
def test_the_spec_is_that_of_the_original(tmp_path, name):
    folder = save_variant(tmp_path, name)
    original = locate(folder).spec
    assert replace(locate(converted(folder).write(tmp_path / "a.gguf")).spec, layout=original.layout) == original


@pytest.mark.parametrize("small_first_shard", [False, True])
def test_a_split_file_is_read_from_all_its_parts(tiny, tmp_path, small_first_shard):
    converted(tiny).write(tmp_path / "a.gguf", split_max_tensors=8, small_first_shard=small_first_shard)
    first, *others = sorted(tmp_path.glob("a-*.gguf"))
    assert len(others) == 2 + small_first_shard
    assert_close(first, reference_logprobs(reference(tiny), IDS))


def test_a_block_for_multi_token_prediction_is_left_out(tmp_path):
    folder = save_variant(tmp_path, "qwen3_5_text")
    contents = converted(folder)
    contents.settings |= {"block_count": 4, "nextn_predict_layers": 1}
    contents.tensors |= dict.fromkeys(("blk.3.nextn.enorm.weight", "blk.3.attn_norm.weight"), np.ones(72))
    assert_close(contents.write(tmp_path / "a.gguf"), reference_logprobs(reference(folder), IDS))


def respelled(values, changes):
    """Replace parts of each key."""
    for old, new in changes.items():
        assert any(old in key for key in values)
        values = {key.replace(old, new): value for key, value in values.items()}
    return values


SCALED = {"full_attention": {"rope_type": "linear", "factor": 8.0, "rope_theta": 500.0}}
GEMMA3_4B = {"rope_parameters": SCALED | {"sliding_attention": {"rope_theta": 90.0, "rope_type": "default"}}}
TUNED_YARN = FAMILIES["ministral3"]["rope_parameters"] | {"beta_fast": 2.0, "mscale": 1.0, "mscale_all_dim": 0.5}


def as_ollamas_gemma3(contents):
    del contents.settings["rope.scaling.type"], contents.settings["rope.scaling.factor"]
    del contents.settings["attention.layer_norm_rms_epsilon"]
    contents.settings = respelled(
        contents.settings, {"freq_base_swa": "local.freq_base", "rope.freq": "rope.global.freq"}
    )


def as_ollamas_mistral3(contents):
    contents.settings = respelled(contents.settings, {"attention.temperature_scale": "rope.scaling_beta"})
    contents.settings |= {
        "rope.scaling.beta_fast": 2.0,
        "rope.scaling.beta_slow": 0.0,
        "rope.scaling.mscale_all_dim": 0.5,
    }


def as_ollamas_qwen35(contents):
    contents.settings |= {
        "attention.head_count_kv": [0, 2, 0],
        "rope.scaling.type": "mrope",
        "rope.scaling.factor": 0.0,
    }
    contents.tensors = respelled(contents.tensors, {"ssm_dt.bias": "ssm_dt"}) | {"mtp.fc.weight": np.ones(4)}


def as_ollamas_olmo3(contents):
    contents.architecture = "olmo3"


def as_ollamas_phi3(contents):
    contents.tensors = {f"rope_factors_{kind}.weight": np.ones(0) for kind in ("long", "short")} | contents.tensors


def as_ollamas_phi4_mini(contents):
    contents.settings["rope.dimension_count"] *= 2


def as_ollamas_lfm2(contents):
    contents.settings["feed_forward_length"] = 12_288
    contents.tensors = respelled(contents.tensors, {"token_embd_norm": "output_norm"})


def as_ollamas_gemma4(contents):
    contents.tensors = respelled(contents.tensors, {"ffn_down_exps.scale": "ffn_gate_inp.per_expert_scale"})


@pytest.mark.parametrize(
    ("family", "changes", "rewrite"),
    [
        (
            "gemma3_text",
            GEMMA3_4B | {"query_pre_attn_scalar": 20, "max_position_embeddings": 131_072},
            as_ollamas_gemma3,
        ),
        ("ministral3", {"rope_parameters": TUNED_YARN}, as_ollamas_mistral3),
        ("qwen3_5_text", {}, as_ollamas_qwen35),
        ("olmo3", {}, as_ollamas_olmo3),
        ("lfm2", {}, as_ollamas_lfm2),
        ("phi3", {}, as_ollamas_phi3),
        (*VARIANTS["longrope"], as_ollamas_phi4_mini),
        ("gemma4_text", GEMMA_EXPERTS, as_ollamas_gemma4),
    ],
)
def test_ollamas_dialect_is_read(tmp_path, family, changes, rewrite):
    folder = save_random(tmp_path / "model", family, **changes)
    contents = converted(folder)
    rewrite(contents)
    contents.tensors |= dict.fromkeys(("v.blk.0.attn_q.weight", "a.conv1d.0.weight", "mm.norm.weight"), np.ones(4))
    assert_close(contents.write(tmp_path / "a.gguf"), reference_logprobs(reference(folder), IDS))


@torch.no_grad()
def tuned(model, folder, **settings):
    """Save a random adapter for a model, and return the log-probabilities that PEFT gives."""
    before = reference_logprobs(model, IDS)
    model = peft.get_peft_model(model, peft.LoraConfig(**{"r": 4, "target_modules": "all-linear"} | settings))
    generator = torch.Generator().manual_seed(0)
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.add_(torch.randn(parameter.shape, generator=generator) * 0.1)
    model.save_pretrained(folder)
    after = reference_logprobs(model.eval(), IDS)
    assert np.abs(after - before).max() > 0.05
    return after


@pytest.mark.filterwarnings("ignore::UserWarning")  # PEFT's advice on these unusual settings
class TestAdapters:
    @pytest.mark.parametrize("name", ["gpt2", "gpt_neox", "phi3", "granitemoehybrid", "lfm3", "qwen3_5_text"])
    def test_lora_runs_over_tensors_that_the_converter_rearranged(self, tmp_path, name):
        folder = save_variant(tmp_path, name)
        expected = tuned(reference(folder), tmp_path / "lora", fan_in_fan_out=name == "gpt2")
        assert_close(converted(folder).write(tmp_path / "a.gguf"), expected, adapter=tmp_path / "lora")

    @pytest.mark.parametrize(
        "settings",
        [
            {"target_modules": ["q_proj", "k_proj", "embed_tokens"]},
            pytest.param({"modules_to_save": ["lm_head"]}, marks=pytest.mark.large),
        ],
    )
    @pytest.mark.parametrize("runtime", RUNTIMES)
    def test_lora_runs_over_quantised_weights(self, tmp_path, settings, runtime):
        folder = save_random(tmp_path / "model", **BLOCK_SIZES)
        expected = tuned(dequantized_reference(folder, "Q4_0"), tmp_path / "lora", **settings)
        path = converted(folder).write(tmp_path / "a.gguf", lambda _: "Q4_0")
        assert_matches(unembed.load(path, adapter=tmp_path / "lora", **runtime), IDS, expected)

    def test_an_adapter_that_replaces_a_norm_is_refused(self, tiny, tmp_path):
        tuned(reference(tiny), tmp_path / "lora", modules_to_save=["input_layernorm"])
        with pytest.raises(unembed.CheckpointError, match=r"replaces `layers\.0\.input_layernorm.*safetensors"):
            unembed.load(converted(tiny).write(tmp_path / "a.gguf"), adapter=tmp_path / "lora")

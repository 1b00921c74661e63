"""A checkpoint that can't give the right probabilities is rejected, with an error that names the cause."""

import json
import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support.checkpoints import FAMILIES, edit_json, edit_weights, save_random
from support.running import ON_WINDOWS, error_message

import unembed
from unembed.checkpoint.config import Config
from unembed.checkpoint.families import read_spec
from unembed.systems import resources

UP = "model.layers.1.mlp.up_proj.weight"
POINTER = "version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 5\n"
both_backends = pytest.mark.parametrize("backend", ["kernels", "torch"])


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"rope_parameters": {"rope_type": "dynamic", "factor": 2}}, "rope_type.*dynamic"),
        ({"rope_scaling": {"type": "longrope"}}, "longrope"),
        ({"model_type": "phi3", "rope_scaling": {"type": "linear", "factor": 2}}, "LongRoPE"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ({"rope_interleaved": True}, "rope_interleaved"),
        ({"hidden_act": "mish"}, "hidden_act.*mish"),
        ({"model_type": "gemma3_text", "attn_logit_softcapping": 30.0}, "attn_logit_softcapping"),
        ({"model_type": "olmoe", "num_experts": 4, "num_experts_per_tok": 5}, "num_experts_per_tok"),
        ({"model_type": "granitemoehybrid", "layer_types": ["mamba", "attention"]}, "Mamba"),
        ({"model_type": "opt", "do_layer_norm_before": False}, "350M"),
        ({"model_type": "mistral", "layer_types": ["chunked_attention"] * 2}, "layer_types"),
        ({"model_type": "mamba"}, "mamba"),
        ({"model_type": "bert"}, "an encoder model"),
        ({"model_type": "t5", "is_encoder_decoder": True}, "encoder-decoder"),
        ({"architectures": ["LlamaForSequenceClassification"]}, "doesn't predict tokens"),
        ({"auto_map": {"AutoModelForCausalLM": "mine.Model"}}, "never run"),
        ({"quantization_config": {"quant_method": "gptq"}}, "pre-quantised.*gptq"),
        ({"hidden_size": "wide"}, "hidden_size"),
        ({"num_hidden_layers": 10**9}, "num_hidden_layers"),
        ({"num_attention_heads": 0}, "num_attention_heads"),
        ({"num_key_value_heads": 4}, "num_key_value_heads"),
        ({"rms_norm_eps": math.nan}, "rms_norm_eps"),
        ({"vocab_size": 16_000_000}, "embed_tokens.weight.*shape"),
        ({"num_hidden_layers": 1}, "layers.1.*disagree"),
        ({"tie_word_embeddings": False}, "no tensor `lm_head.weight`"),
    ],
)
def test_a_config_that_cannot_be_honoured(folder, changes, message):
    edit_json(folder / "config.json", **changes)
    with pytest.raises(unembed.CheckpointError, match=message):
        unembed.load(folder)


JUNK = st.sampled_from([None, -1, 0, 3, 10**30, 0.5, math.inf, True, "", "x", [], [1], [[1, 2]], {}, {"a": {}}])
KEYS = ["rope_scaling", "rope_parameters", "layer_types", "no_rope_layers", "head_dim", "auto_map", "architectures"]
KEYS += ["per_layer_config", "full_attn_idxs", "num_kv_shared_layers"]


@pytest.mark.parametrize("family", FAMILIES)
@given(data=st.data())
def test_junk_in_a_config_is_a_clear_error_or_harmless(family, data):
    values = FAMILIES[family] | {"model_type": family, "vocab_size": 50}
    junk = data.draw(st.dictionaries(st.sampled_from([*values, *KEYS]), JUNK, min_size=1, max_size=2))
    try:
        spec = read_spec(Config(values | junk))
    except unembed.CheckpointError:
        return
    for layer in spec.attentions.values():
        assert layer.heads % layer.kv_heads == 0
        assert layer.rope is None or 0 < layer.rope.dims <= layer.head_dim


@both_backends
@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda tensors: tensors.__delitem__(UP), "no tensor `layers.1.mlp.up_proj.weight`"),
        (lambda tensors: tensors | {UP: tensors[UP][:5]}, r"up_proj.weight` has shape \(5, 72\)"),
        (lambda tensors: tensors[UP][3].fill_(math.nan) is None, "up_proj.weight` holds NaN"),
        (lambda tensors: tensors | {UP: tensors[UP].to(torch.int8)}, "I8: pre-quantised"),
        (lambda tensors: tensors | {UP.replace("weight", "bias"): torch.ones(83)}, "up_proj.bias"),
    ],
)
def test_bad_tensors(folder, backend, change, message):
    edit_weights(folder, change)
    with pytest.raises(unembed.CheckpointError, match=message):
        unembed.load(folder, backend=backend)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_every_value_that_is_not_finite_is_refused_and_the_largest_are_not(folder, dtype):
    def load_with(*values):
        weight = torch.tensor(values, dtype=dtype).repeat(83, 72 // len(values))
        edit_weights(folder, lambda tensors: tensors | {UP: weight})
        return unembed.load(folder, backend="torch")

    assert load_with(torch.finfo(dtype).max, torch.finfo(dtype).min)
    for value in (math.inf, -math.inf, math.nan, -math.nan):
        with pytest.raises(unembed.CheckpointError, match="holds NaN or infinite"):
            load_with(1, -1, value)


@pytest.mark.parametrize("runtime", [{"backend": "kernels"}, {"backend": "torch"}, {"quantize": "int8"}])
def test_weights_that_overflow_are_an_error_not_text(folder, runtime):
    edit_weights(folder, lambda tensors: {name: t * 1e30 if "mlp" in name else t for name, t in tensors.items()})
    with pytest.raises(unembed.UnembedError, match="not finite"):
        unembed.load(folder, **runtime).generate("The cat")


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("config.json", "{", "not valid JSON"),
        ("config.json", "[]", "JSON object"),
        ("config.json", None, "no config.json"),
        ("tokenizer.json", "{}", "can't be read as a tokenizer"),
        ("tokenizer.json", None, "neither tokenizer.json"),
        ("tokenizer.json", POINTER, "Git LFS pointer"),
        ("model.safetensors", POINTER, "Git LFS pointer"),
        ("model.safetensors", "", "truncated"),
        ("generation_config.json", '{"top_p": 7}', "generation_config.json.*top_p"),
    ],
)
def test_bad_files(folder, name, content, message):
    (folder / name).unlink() if content is None else (folder / name).write_text(content)
    with pytest.raises(unembed.InputError, match=message):
        unembed.load(folder)


@pytest.mark.parametrize(
    ("name", "message"),
    [("pytorch_model.bin", "pickle"), ("model-q4.gguf", "GGUF"), ("adapter_model.safetensors", "adapter")],
)
def test_other_kinds_of_weights(folder, name, message):
    (folder / "model.safetensors").rename(folder / name)
    for path in (folder, folder / name):
        with pytest.raises(unembed.CheckpointError, match=message):
            unembed.load(path)


def test_truncated_weights_through_the_command(folder):
    path = folder / "model.safetensors"
    path.write_bytes(path.read_bytes()[:-100])
    assert "truncated" in error_message("generate", "hi", "-m", folder)


def test_a_missing_shard_and_one_outside_the_folder(tmp_path):
    shard = sorted(save_random(tmp_path, shard="60KB").glob("*-of-*"))[1]
    shard.unlink()
    with pytest.raises(unembed.CheckpointError, match=f"lacks the shard {shard.name}"):
        unembed.load(tmp_path)
    edit_json(tmp_path / "model.safetensors.index.json", weight_map={"a": "../other.safetensors"})
    with pytest.raises(unembed.CheckpointError, match="same folder"):
        unembed.load(tmp_path)


@both_backends
def test_token_ids_past_the_embedding_are_rejected_when_used(tmp_path, backend):
    model = unembed.load(save_random(tmp_path, vocab_size=270), backend=backend)
    assert all(token.id < 270 for token in model.generate("zq", seed=1, max_tokens=30, top_k=0).tokens)
    assert len(model.generate("zq", regex="[a-z]{3}").text) == 3
    with pytest.raises(unembed.CheckpointError, match="only 270 rows"):
        model.generate("the brown fox plays football")


@pytest.mark.skipif(ON_WINDOWS, reason="there, the file would not be sparse")
def test_a_model_too_large_for_memory_is_rejected_before_it_is_read(folder):
    """A sparse file with a valid header holds terabytes of weights, and takes no disk space."""
    vocab, width = 1 << 24, 1 << 16
    header = json.dumps({"x": {"dtype": "F16", "shape": [vocab, width], "data_offsets": [0, 2 * vocab * width]}})
    with (folder / "model.safetensors").open("wb") as file:
        file.write(len(header).to_bytes(8, "little") + header.encode())
        file.truncate(file.tell() + 2 * vocab * width)
    for backend in ("auto", "torch"):
        assert "GB of memory" in error_message("generate", "hi", "-m", folder, "--backend", backend, status=1)


def test_a_kv_cache_that_outgrows_memory_is_an_error(tiny, monkeypatch):
    model = unembed.load(tiny, backend="torch")
    monkeypatch.setattr(resources, "free_memory", lambda: 0)
    with pytest.raises(unembed.UnembedError, match="KV cache"):
        model.generate("The cat")

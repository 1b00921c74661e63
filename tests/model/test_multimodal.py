"""The text model inside a checkpoint that also has a vision tower."""

import numpy as np
import pytest
import torch
import transformers
from support.checkpoints import FAMILIES, ROTARY, VOCAB, byte_level_tokenizer, edit_json, random_ids, randomise
from support.running import logprobs_of

import unembed
from unembed.checkpoint.families import MULTIMODAL

IDS = random_ids(50)
TOWER = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
QWEN_TOWER = {"hidden_size": 16, "intermediate_size": 16, "depth": 1, "num_heads": 2, "out_hidden_size": 72}
THREE_AXES = {"rope_type": "default", "rope_theta": 500.0, "mrope_section": [2, 2, 2]}


def save(folder, kind, tied, family=None):
    family = family or MULTIMODAL[kind]
    text = FAMILIES.get(family, ROTARY | {"head_dim": 12, "rope_parameters": THREE_AXES})
    text = text | {"model_type": family, "vocab_size": VOCAB, "pad_token_id": 0, "tie_word_embeddings": tied}
    tower = QWEN_TOWER if kind.startswith("qwen") else TOWER
    config = transformers.AutoConfig.for_model(
        kind, text_config=text, vision_config=dict(tower), tie_word_embeddings=tied
    )
    plainly = {"attn_implementation": "eager", "experts_implementation": "eager"}
    model = randomise(transformers.AutoModelForImageTextToText.from_config(config, **plainly))
    model.save_pretrained(folder)
    byte_level_tokenizer().save(str(folder / "tokenizer.json"))
    return model.eval().requires_grad_(False)


@pytest.mark.parametrize("tied", [True, False])
@pytest.mark.parametrize("kind", MULTIMODAL)
def test_text_matches_transformers(tmp_path, kind, tied):
    expected = save(tmp_path, kind, tied)(input_ids=torch.tensor([IDS])).logits[0].log_softmax(-1)
    for backend in ("kernels", "torch"):
        np.testing.assert_allclose(
            logprobs_of(unembed.load(tmp_path, backend=backend), IDS), expected, atol=1e-3, rtol=0
        )


def test_ministral_3_runs_inside_its_published_wrapper(tmp_path):
    expected = save(tmp_path, "mistral3", True, "ministral3")(input_ids=torch.tensor([IDS])).logits[0].log_softmax(-1)
    np.testing.assert_allclose(logprobs_of(unembed.load(tmp_path), IDS), expected, atol=1e-3, rtol=0)


def test_gemma_3s_short_config_gets_its_usual_values(tmp_path):
    text = {"hidden_size": 2560, "intermediate_size": 10240, "num_hidden_layers": 34, "sliding_window": 1024}
    edit_json(tmp_path / "config.json", model_type="gemma3", text_config=text)
    byte_level_tokenizer().save(str(tmp_path / "tokenizer.json"))
    (tmp_path / "model.safetensors").touch()
    spec, theirs = (
        unembed.Model(tmp_path).checkpoint.spec,
        transformers.AutoConfig.from_pretrained(tmp_path).text_config,
    )
    first = spec.layers[0]
    assert (first.heads, first.kv_heads, first.head_dim, spec.vocab, spec.max_positions) == (
        *(theirs.num_attention_heads, theirs.num_key_value_heads, theirs.head_dim),
        *(theirs.vocab_size, theirs.max_position_embeddings),
    )

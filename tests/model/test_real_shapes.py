"""Each family at a published model's widths and head sizes, with random weights and few layers."""

import numpy as np
import pytest
import torch
from support.checkpoints import VOCAB, random_ids, reference, reference_logprobs, save_random
from support.running import RUNTIMES, assert_matches

import unembed

pytestmark = pytest.mark.large
IDS = random_ids(330)


def sizes(width, mlp, heads, kv_heads, **more):
    names = "hidden_size", "intermediate_size", "num_attention_heads", "num_key_value_heads"
    return dict(zip(names, (width, mlp, heads, kv_heads), strict=True)) | more


def long_rope(share):
    divisors = {"short_factor": np.linspace(1, 3, 48).tolist(), "long_factor": np.linspace(1, 64, 48).tolist()}
    rope = {"rope_type": "longrope", "partial_rotary_factor": share} | divisors
    return {"rope_parameters": rope, "partial_rotary_factor": share, "max_position_embeddings": 131_072}


SHAPES = {
    "Phi-3.5-mini": ("phi3", sizes(3072, 8192, 32, 32, sliding_window=262_144, **long_rope(1.0))),
    "Phi-4-mini": ("phi3", sizes(3072, 8192, 24, 8, sliding_window=262_144, **long_rope(0.75))),
    "Phi-2": ("phi", sizes(2560, 10240, 32, 32, partial_rotary_factor=0.4)),
    "OPT-1.3B": ("opt", {"hidden_size": 2048, "ffn_dim": 8192, "num_attention_heads": 32}),
    "Granite-3.3-2B": ("granite", sizes(2048, 8192, 32, 8, attention_multiplier=1 / 64, embedding_multiplier=12)),
    "Gemma-2B": ("gemma", sizes(2048, 16384, 8, 1, head_dim=256)),
    "Gemma-2-2B": (
        "gemma2",
        sizes(2304, 9216, 8, 4, head_dim=256, query_pre_attn_scalar=256, attn_logit_softcapping=50.0),
    ),
    "Gemma-3-4B": ("gemma3_text", sizes(2560, 10240, 8, 4, head_dim=256, query_pre_attn_scalar=256)),
    "Gemma-4-E2B": (
        "gemma4_text",
        sizes(1536, 6144, 8, 1, head_dim=256, global_head_dim=512, hidden_size_per_layer_input=256)
        | {"vocab_size_per_layer_input": VOCAB, "final_logit_softcapping": 30.0},
    ),
    "Ministral-3-8B": ("ministral3", sizes(4096, 14336, 32, 8, head_dim=128)),
    "OLMo-3-7B": ("olmo3", sizes(4096, 11008, 32, 32)),
    "LFM3-1.7B": ("lfm3", sizes(2048, 7680, 16, 4, head_dim=128)),
    "Qwen3-0.6B": ("qwen3", sizes(1024, 3072, 16, 8, head_dim=128)),
    "LFM2-350M": ("lfm2", sizes(1024, 6656, 16, 8, block_multiple_of=256)),
    "Qwen3-30B-A3B": (
        "qwen3_moe",
        sizes(2048, 6144, 32, 4, head_dim=128, num_experts=128, num_experts_per_tok=8, moe_intermediate_size=768),
    ),
    "Qwen3.5-0.8B": (
        "qwen3_5_text",
        sizes(1024, 3584, 8, 2, head_dim=256, linear_num_key_heads=16, linear_num_value_heads=16)
        | {"linear_key_head_dim": 128, "linear_value_head_dim": 128},
    ),
}


@pytest.mark.parametrize("name", SHAPES)
@pytest.mark.parametrize("runtime", RUNTIMES)
def test_it_matches_transformers(tmp_path, name, runtime):
    family, changes = SHAPES[name]
    folder = save_random(tmp_path, family, torch.bfloat16, spread=0.02, **changes)
    expected = reference_logprobs(reference(folder), IDS)
    model = unembed.load(folder, **runtime)
    assert_matches(model, IDS, expected)
    assert "Phi-4" not in name or model.max_positions == 4096
    (folder / "model.safetensors").unlink()  # so that its prepared copy goes too

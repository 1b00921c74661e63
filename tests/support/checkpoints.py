"""Save tiny checkpoints with Transformers, and compute its reference results for them."""

import json
from functools import cache

import numpy as np
import torch
import transformers
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers, processors, trainers

CORPUS = ["The cat sat on the mat. the brown fox plays football, yes or no? 12 true false"] * 4
VOCAB = 331  # This is more than either tokenizer has, and no multiple of a tile.
SIZES = {"hidden_size": 72, "intermediate_size": 83, "num_hidden_layers": 2, "num_attention_heads": 6}
ROTARY = SIZES | {"max_position_embeddings": 400, "num_key_value_heads": 2}
WINDOWED = {"use_sliding_window": True, "sliding_window": 21}
MULTIPLIERS = {"embedding_multiplier": 3, "residual_multiplier": 0.3, "attention_multiplier": 0.2, "logits_scaling": 2}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 100, "rope_theta": 500.0}
FAMILIES = {
    "gpt2": {"n_embd": 72, "n_inner": 83, "n_layer": 2, "n_head": 6, "n_positions": 400},
    "llama": ROTARY | {"tie_word_embeddings": True},
    "mistral": ROTARY | {"sliding_window": 21, "head_dim": 38},
    "qwen2": ROTARY | WINDOWED | {"max_window_layers": 1},
    "qwen3": ROTARY | WINDOWED | {"max_window_layers": 1, "head_dim": 18, "attention_bias": True},
    "gemma3_text": ROTARY
    | {"head_dim": 20, "sliding_window": 21, "query_pre_attn_scalar": 31, "num_key_value_heads": 1}
    | {"layer_types": ["sliding_attention", "full_attention"]},
    "gpt_neox": SIZES | {"max_position_embeddings": 400, "rotary_pct": 0.5},
    "gpt_neo": {"hidden_size": 72, "intermediate_size": 83, "num_layers": 2, "num_heads": 6, "window_size": 21}
    | {"attention_types": [[["global", "local"], 1]], "max_position_embeddings": 400},
    "phi3": ROTARY | {"sliding_window": 21, "partial_rotary_factor": 0.5},
    "olmo2": ROTARY,
    "olmo3": ROTARY
    | {"sliding_window": 21, "layer_types": ["sliding_attention", "full_attention"]}
    | {"rope_parameters": {"sliding_attention": {"rope_type": "default", "rope_theta": 90.0}, "full_attention": YARN}},
    "ministral3": ROTARY
    | {
        "head_dim": 14,
        "rope_parameters": YARN | {"original_max_position_embeddings": 25, "factor": 16.0, "llama_4_scaling_beta": 0.3},
    },
    "smollm3": ROTARY | WINDOWED | {"no_rope_layer_interval": 2},
    "granite": ROTARY | MULTIPLIERS,
    "granitemoehybrid": ROTARY
    | MULTIPLIERS
    | {"layer_types": ["attention"] * 2, "num_local_experts": 0, "shared_intermediate_size": 61}
    | {"position_embedding_type": "rope", "mamba_n_heads": 2},
    "gemma": ROTARY | {"head_dim": 20},
    "gemma2": ROTARY
    | {"head_dim": 20, "sliding_window": 21, "query_pre_attn_scalar": 31}
    | {"attn_logit_softcapping": 2.0, "final_logit_softcapping": 3.0},
    "gemma4_text": ROTARY
    | {"num_hidden_layers": 4, "layer_types": ["sliding_attention", "full_attention"] * 2, "num_kv_shared_layers": 2}
    | {"head_dim": 12, "global_head_dim": 40, "sliding_window": 21, "use_double_wide_mlp": True}
    | {"hidden_size_per_layer_input": 10, "vocab_size_per_layer_input": VOCAB, "final_logit_softcapping": 5.0},
    "gemma4_unified_text": ROTARY
    | {"layer_types": ["sliding_attention", "full_attention"], "head_dim": 12, "global_head_dim": 40}
    | {"sliding_window": 21, "attention_k_eq_v": True, "num_global_key_value_heads": 1},
    "phi": ROTARY,
    "opt": {"hidden_size": 72, "ffn_dim": 83, "num_hidden_layers": 2, "num_attention_heads": 6}
    | {"max_position_embeddings": 400},
    "lfm2": ROTARY | {"num_hidden_layers": 3, "full_attn_idxs": [1], "block_multiple_of": 7},
    "lfm3": ROTARY
    | {"num_hidden_layers": 3, "layer_types": ["sliding_attention", "full_attention", "conv"]}
    | {"head_dim": 16, "sliding_window": 21},
    "qwen3_5_text": ROTARY
    | {"num_hidden_layers": 3, "layer_types": ["linear_attention", "full_attention", "linear_attention"]}
    | {"head_dim": 24, "linear_num_key_heads": 2, "linear_num_value_heads": 4}
    | {"linear_key_head_dim": 11, "linear_value_head_dim": 37},
}
EXPERTS = {"num_experts": 7, "num_experts_per_tok": 3, "moe_intermediate_size": 45}
GRANITE_EXPERTS = {"num_local_experts": 7, "num_experts_per_tok": 3}
GEMMA_EXPERTS = {"enable_moe_block": True, "num_experts": 7, "top_k_experts": 3, "moe_intermediate_size": 45}
MIXTURES = {
    "granitemoe": FAMILIES["granite"] | GRANITE_EXPERTS,
    "granitemoeshared": FAMILIES["granite"] | GRANITE_EXPERTS | {"shared_intermediate_size": 61},
    "qwen3_moe": ROTARY | EXPERTS | WINDOWED | {"num_experts": 37, "mlp_only_layers": [0], "norm_topk_prob": True},
    "qwen3_5_moe_text": FAMILIES["qwen3_5_text"] | EXPERTS | {"shared_expert_intermediate_size": 61},
    "lfm2_moe": ROTARY
    | EXPERTS
    | {"num_hidden_layers": 3, "layer_types": ["conv", "full_attention", "conv"], "num_dense_layers": 1}
    | {"routed_scaling_factor": 1.5},
    "olmoe": ROTARY | {"num_experts": 7, "num_experts_per_tok": 3},
}
FAMILIES |= MIXTURES


@cache
def byte_level_tokenizer():
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    alphabet, special = pre_tokenizers.ByteLevel.alphabet(), ["<|endoftext|>", "<|end|>", "<|eot|>"]
    trainer = trainers.BpeTrainer(
        vocab_size=320, special_tokens=special, initial_alphabet=alphabet, show_progress=False
    )
    tokenizer.train_from_iterator(CORPUS, trainer)
    return tokenizer


@cache
def sentencepiece_tokenizer():
    """Build a tokenizer in Llama 2's style, with ▁ for a space, byte fallback and a BOS token."""
    merges = [("▁", "T"), ("▁T", "h"), ("▁Th", "e"), ("a", "t"), ("▁", "c"), ("▁c", "at"), ("▁", "s"), ("▁s", "at")]
    names = ["</s>", "<s>", "<unk>", *(f"<0x{i:02X}>" for i in range(256)), *"▁Theatcs", *map("".join, merges)]
    model = models.BPE({name: i for i, name in enumerate(names)}, merges, unk_token="<unk>", byte_fallback=True)
    tokenizer = Tokenizer(model)
    tokenizer.add_special_tokens(names[:3])
    tokenizer.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    tokenizer.decoder = decoders.Sequence(steps)
    tokenizer.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    return tokenizer


def _model(family, **changes):
    settings = {"vocab_size": VOCAB, "bos_token_id": 0, "eos_token_id": 0, "pad_token_id": None}
    config = transformers.AutoConfig.for_model(family, **settings | FAMILIES[family] | changes)
    return transformers.AutoModelForCausalLM.from_config(config)


@torch.no_grad()
def randomise(model, seed=0, spread=0.15):
    """Randomise every parameter, norms and biases too, so that attention is sharp enough for positions to matter."""
    generator = torch.Generator().manual_seed(seed)
    for name, parameter in model.named_parameters():
        # A norm's weight that starts at zero is stored less one, and so stays near zero.
        is_gain = parameter.dim() == 1 and name.endswith(("weight", "scale")) and bool(parameter.all())
        parameter.copy_(torch.randn(parameter.shape, generator=generator) * spread + is_gain)
    for name, buffer in model.named_buffers():
        if name.endswith("layer_scalar"):
            buffer.uniform_(0.5, 1.5, generator=generator)
        elif name.endswith("expert_bias"):
            buffer.uniform_(-0.2, 0.2, generator=generator)
    return model


def save_random(
    folder, family="llama", dtype=torch.float32, tokenizer=None, shard="1GB", seed=0, spread=0.15, **changes
):
    model = randomise(_model(family, **changes), seed, spread)
    model.to(dtype).save_pretrained(folder, max_shard_size=shard)
    (tokenizer or byte_level_tokenizer()).save(str(folder / "tokenizer.json"))
    return folder


@torch.no_grad()
def save_scripted(folder, ids, tokenizer=None):
    """Save a GPT-2 that all but surely predicts ids[p + 1] at position p, and then EOS."""
    model = _model("gpt2", n_positions=len(ids) + 8)
    for parameter in model.transformer.h.parameters():
        parameter.zero_()
    embedding = model.transformer.wte.weight
    embedding.copy_(torch.randn(embedding.shape, generator=torch.Generator().manual_seed(0)))
    model.transformer.wpe.weight.copy_(100 * embedding[[*ids[1:], *[0] * 9]])
    model.save_pretrained(folder)
    (tokenizer or byte_level_tokenizer()).save(str(folder / "tokenizer.json"))
    return folder


def edit_json(path, drop=(), **changes):
    values = json.loads(path.read_text()) if path.exists() else {}
    path.write_text(json.dumps({key: value for key, value in values.items() if key not in drop} | changes))


def edit_weights(folder, change):
    path = folder / "model.safetensors"
    tensors = {name: tensor.clone() for name, tensor in load_file(path).items()}
    save_file(change(tensors) or tensors, path, {"format": "pt"})


def reference(folder):
    plainly = {"attn_implementation": "eager", "experts_implementation": "eager"}
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, **plainly)
    return model.eval().requires_grad_(False)


def reference_logprobs(model, ids):
    return model(torch.tensor([ids]), use_cache=False).logits[0].log_softmax(-1).numpy()


def random_ids(count, seed=0, below=300):
    return np.random.default_rng(seed).integers(3, below, count).tolist()

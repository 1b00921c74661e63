"""Random weights in the shapes of models with large vocabularies, each with a tokenizer of its size."""

import json
import random

from common import GPT2, WORK

from unembed.checkpoint.locate import locate

_TIED = {"tie_word_embeddings": True, "bos_token_id": 50256, "eos_token_id": 50256, "pad_token_id": None}
# The family, its config, and the tokenizer's merges and added tokens.
SHAPES = {
    "Qwen3-0.6B": (
        "qwen3",
        {"vocab_size": 151_936, "hidden_size": 1024, "intermediate_size": 3072, "num_hidden_layers": 28}
        | {"num_attention_heads": 16, "num_key_value_heads": 8, "head_dim": 128},
        151_387,
        26,
    ),
    "Gemma-3-270M": (
        "gemma3_text",
        {"vocab_size": 262_144, "hidden_size": 640, "intermediate_size": 2048, "num_hidden_layers": 18}
        | {"num_attention_heads": 4, "num_key_value_heads": 1, "head_dim": 256, "sliding_window": 512},
        514_906,
        6415,
    ),
    "Qwen3.5-0.8B": (
        "qwen3_5_text",
        {"vocab_size": 248_320, "hidden_size": 1024, "intermediate_size": 3584, "num_hidden_layers": 24}
        | {"num_attention_heads": 8, "num_key_value_heads": 2, "head_dim": 256, "linear_num_value_heads": 16},
        247_587,
        26,
    ),
}


def _grown_tokenizer(size, merge_count, added):
    """GPT-2's, with random merges of its own tokens. Where there are more merges than tokens, those are repeated."""
    tokenizer = json.loads((locate(GPT2).folder / "tokenizer.json").read_text())
    vocab = tokenizer["model"]["vocab"]
    known, rng, merges = [token for token in vocab if len(token) <= 5], random.Random(0), []
    endings = [token for token in known if token.isascii() and token.isalpha()]
    while len(vocab) < size - added:
        pair = [rng.choice(known), rng.choice(endings)]
        if "".join(pair) not in vocab:
            vocab["".join(pair)] = len(vocab)
            merges.append(pair)
    own = [merge.split(" ") if isinstance(merge, str) else merge for merge in tokenizer["model"]["merges"]]
    tokenizer["model"]["merges"] = (own + merges * 3)[: max(merge_count, len(own) + len(merges))]
    [end] = tokenizer["added_tokens"]
    tokenizer["added_tokens"] += [end | {"id": len(vocab) + i, "content": f"<unused{i}>"} for i in range(added)]
    return json.dumps(tokenizer, indent=2, ensure_ascii=False)


def shaped(name):
    """Its folder, which is made once."""
    family, config, merges, added = SHAPES[name]
    folder = WORK / f"random-{name}"
    if not (folder / "tokenizer.json").exists():
        import torch
        import transformers

        torch.manual_seed(0)
        config = transformers.AutoConfig.for_model(family, **config | _TIED)
        transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)
        (folder / "tokenizer.json").write_text(_grown_tokenizer(config.vocab_size, merges, added))
    return folder

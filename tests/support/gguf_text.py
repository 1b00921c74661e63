"""Write tiny GGUF files whose tokenizer and other metadata a test chooses, and lay them out as Ollama does."""

import hashlib
import json

import gguf
import numpy as np

from support.checkpoints import byte_level_tokenizer

SHAPES = {"attn_norm": [32], "ffn_norm": [32]} | dict.fromkeys(
    ("attn_q", "attn_k", "attn_v", "attn_output", "ffn_gate", "ffn_up", "ffn_down"), (32, 32)
)
ROWS = 340


def vocabulary(tokenizer=None, model="gpt2", **changes):
    """Return the `tokenizer.ggml` metadata for a BPE tokenizer, as llama.cpp's converter would write it."""
    tokenizer = tokenizer or byte_level_tokenizer()
    names = list(map(tokenizer.id_to_token, range(tokenizer.get_vocab_size())))
    added = {i: 3 if token.special else 4 for i, token in tokenizer.get_added_tokens_decoder().items()}
    types = [added.get(i, 6 if name.startswith("<0x") else 1) for i, name in enumerate(names)]
    merges = json.loads(tokenizer.to_str())["model"]["merges"]
    values = {
        "model": model,
        "tokens": names + [f"[PAD{i}]" for i in range(len(names), ROWS)],
        "token_type": types + [5] * (ROWS - len(names)),
        "eos_token_id": 0,
    }
    if model == "llama":
        ranks = {"".join(merge): rank for rank, merge in enumerate(merges)}
        values["scores"] = [-float(ranks.get(name, ROWS)) for name in values["tokens"]]
    else:
        values |= {"merges": list(map(" ".join, merges)), "pre": "gpt-2"}
    return {f"tokenizer.ggml.{key}": value for key, value in (values | changes).items() if value is not None}


def save_gguf(path, metadata=None, seed=0, tensors_in_a_part=0):
    """Save a random Llama of one block. `metadata` must include a vocabulary, if it is given."""
    path.parent.mkdir(parents=True, exist_ok=True)
    writer = gguf.GGUFWriter(path, "llama", split_max_tensors=tensors_in_a_part)
    sizes = {"block_count": 1, "context_length": 400, "embedding_length": 32, "feed_forward_length": 32}
    for key, value in (sizes | {"attention.head_count": 2}).items():
        writer.add_uint32(f"llama.{key}", value)
    writer.add_layer_norm_rms_eps(1e-5)
    for key, value in (metadata or vocabulary()).items():
        writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    shapes = {"token_embd": [ROWS, 32], "output_norm": [32]} | {f"blk.0.{k}": shape for k, shape in SHAPES.items()}
    random = np.random.default_rng(seed)
    for name, shape in shapes.items():
        writer.add_tensor(f"{name}.weight", random.normal(0, 0.3, shape).astype(np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def add_blob(store, content):
    """Store bytes, a text or a JSON value, and return its digest."""
    data = content if isinstance(content, bytes) else (content if isinstance(content, str) else json.dumps(content))
    data = data.encode() if isinstance(data, str) else data
    digest = hashlib.sha256(data).hexdigest()
    (store / "blobs").mkdir(parents=True, exist_ok=True)
    (store / "blobs" / f"sha256-{digest}").write_bytes(data)
    return f"sha256:{digest}"


def ollama_manifest(store, *files, config=None, **layers):
    contents = [*(("model", file.read_bytes()) for file in files), *layers.items()]
    return {
        "schemaVersion": 2,
        "config": {"digest": add_blob(store, config or {"model_format": "gguf"})},
        "layers": [
            {"mediaType": f"application/vnd.ollama.image.{kind}", "digest": add_blob(store, content)}
            for kind, content in contents
        ],
    }


def write_manifest(store, manifest, place="manifests/registry.ollama.ai/library/tiny/latest"):
    (store / place).parent.mkdir(parents=True, exist_ok=True)
    (store / place).write_text(json.dumps(manifest))

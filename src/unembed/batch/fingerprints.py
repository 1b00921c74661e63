"""Hashes every file that decides a model's output, so that a resumed run can check that it has the same model."""

import hashlib
import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from unembed.checkpoint.config import read_json
from unembed.checkpoint.files import ADAPTER_CONFIG, TEMPLATES
from unembed.loaded_model import LoadedModel

_TOKENIZER_FILES = "tokenizer.json", "vocab.json", "merges.txt", "added_tokens.json"
# These keys only say where and by what a model was saved.
_IRRELEVANT_KEYS = "_name_or_path", "name_or_path", "base_model_name_or_path", "transformers_version", "peft_version"


def _hash_files(paths: Iterable[Path]) -> str:
    digest = hashlib.sha256()
    for path in filter(Path.is_file, paths):
        with path.open("rb") as file:
            digest.update(hashlib.file_digest(file, "sha256").digest())
    return digest.hexdigest()


def _hash_config(config: dict[str, Any]) -> str:
    relevant = {key: value for key, value in config.items() if key not in _IRRELEVANT_KEYS}
    relevant.pop("target_modules", None)  # PEFT writes these in any order, and the weights imply them.
    return hashlib.sha256(json.dumps(relevant, sort_keys=True).encode()).hexdigest()


def fingerprints(model: LoadedModel) -> dict[int, dict[str, Any]]:
    """Return a model's fingerprint for each version of the journal. Errors name a part that changed by its key."""
    checkpoint, runtime = model.checkpoint, model.runtime
    folder, adapter = checkpoint.tokenizer.folder, checkpoint.adapter
    gguf, tokenizer_files = checkpoint.tokenizer.gguf, [folder / name for name in _TOKENIZER_FILES]
    hashes = {
        "model": _hash_files(checkpoint.weights),
        "model config": _hash_config(checkpoint.config),
        "generation config": _hash_config(checkpoint.generation_config),
        "tokenizer": _hash_files(set(gguf[:1]) - set(checkpoint.weights) if gguf else tokenizer_files),
        "tokenizer config": _hash_config(model.tokenizer.config),
        "chat template": _hash_files(folder / name for name in TEMPLATES if not gguf),
    }
    if adapter:
        hashes["adapter"] = _hash_files([adapter.file])
        hashes["adapter config"] = _hash_config(read_json(adapter.file.with_name(ADAPTER_CONFIG)))
    files = [*checkpoint.weights, adapter.file] if adapter else checkpoint.weights
    file_stats = [(path.name, path.stat().st_size, path.stat().st_mtime_ns) for path in files]
    return {
        1: {"model": file_stats, "quantize": runtime.quantize, "tokenizer": runtime.tokenizer},
        2: hashes | {"quantize": runtime.quantize},
    }

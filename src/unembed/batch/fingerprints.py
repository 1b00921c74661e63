"""What tells a resumed run that it has the same model: the content of every file that decides its output."""

import hashlib
import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from unembed.api.model import Model
from unembed.checkpoint.config import read_json
from unembed.checkpoint.files import ADAPTER_CONFIG, TEMPLATES

_TOKENIZER_FILES = "tokenizer.json", "vocab.json", "merges.txt", "added_tokens.json"
# These say where and by what a model was saved.
_IRRELEVANT_KEYS = "_name_or_path", "name_or_path", "base_model_name_or_path", "transformers_version", "peft_version"


def _of_files(paths: Iterable[Path]) -> str:
    digest = hashlib.sha256()
    for path in filter(Path.is_file, paths):
        with path.open("rb") as file:
            digest.update(hashlib.file_digest(file, "sha256").digest())
    return digest.hexdigest()


def _of_config(config: dict[str, Any]) -> str:
    relevant = {key: value for key, value in config.items() if key not in _IRRELEVANT_KEYS}
    relevant.pop("target_modules", None)  # PEFT writes them in any order, and the adapter's weights say the same
    return hashlib.sha256(json.dumps(relevant, sort_keys=True).encode()).hexdigest()


def fingerprint(model: Model) -> dict[str, Any]:
    """Each part is under the name by which a refusal calls it."""
    checkpoint = model.checkpoint
    folder = checkpoint.tokenizer.folder
    parts = {
        "model": _of_files(checkpoint.weights),
        "model config": _of_config(checkpoint.config),
        "generation config": _of_config(checkpoint.generation_config),
        "tokenizer": _of_files(folder / name for name in _TOKENIZER_FILES),
        "tokenizer config": _of_config(model.tokenizer.config),
        "chat template": _of_files(folder / name for name in TEMPLATES),
        "quantize": model.runtime.quantize,
    }
    if adapter := checkpoint.adapter:
        parts["adapter"] = _of_files([adapter.file])
        parts["adapter config"] = _of_config(read_json(adapter.file.with_name(ADAPTER_CONFIG)))
    return parts


def fingerprint_of_version_1(model: Model) -> dict[str, Any]:
    """All that journals of that version hold of a model."""
    checkpoint = model.checkpoint
    files = [*checkpoint.weights, checkpoint.adapter.file] if checkpoint.adapter else checkpoint.weights
    weights = [(path.name, path.stat().st_size, path.stat().st_mtime_ns) for path in files]
    return {"model": weights, "quantize": model.runtime.quantize, "tokenizer": model.runtime.tokenizer}

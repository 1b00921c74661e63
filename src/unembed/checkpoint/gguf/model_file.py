"""Open a GGUF model: join a split file's parts, refuse what is no language model, and translate Ollama's dialect."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from unembed.checkpoint.config import Config
from unembed.checkpoint.gguf.header import StringArray, TensorRecord, raise_damaged, read_header
from unembed.errors import CheckpointError

_OTHER_KINDS = {
    "adapter": "an adapter in llama.cpp's format. Name the base model, with the PEFT folder that it was made from.",
    "mmproj": "a projector, which holds only a model's vision or audio encoder. Use the model's own file.",
    "imatrix": "an importance matrix, which is used in quantising. Use the model's own file.",
}
# Ollama keeps vision and audio encoders and a multi-token prediction block in the model's file. Text never uses them.
_UNUSED_TENSORS = re.compile(r"(v|a|mm|mtp|model\.vision_tower)\.|.*\.attn_rot_embd\b")
_OLLAMA_KEYS = {
    "rope.global.freq_base": "rope.freq_base",
    "rope.local.freq_base": "rope.freq_base_swa",
    "rope.scaling.beta_fast": "rope.scaling.yarn_beta_fast",
    "rope.scaling.beta_slow": "rope.scaling.yarn_beta_slow",
    "rope.scaling.mscale_all_dim": "rope.scaling.yarn_log_multiplier",
    "rope.scaling_beta": "attention.temperature_scale",
}
# A tensor whose name ends in one of these is read as if it ended in the other. The first two are Ollama's.
_TENSOR_SPELLINGS = {
    "ssm_dt": "ssm_dt.bias",
    "ffn_gate_inp.per_expert_scale": "ffn_down_exps.scale",
    "token_embd_norm.weight": "output_norm.weight",
    **{f".ffn_{part}_shexp.weight": f".ffn_{part}.weight" for part in ("gate", "up", "down")},
}


@dataclass(frozen=True)
class ModelFile:
    """`settings` is the architecture's metadata, without the architecture's name at the start of each key."""

    path: Path
    architecture: str
    settings: Config
    tensors: dict[str, TensorRecord]
    has_encoders: bool  # Only Ollama's files have these.

    def has(self, name: str) -> bool:
        """Return whether any block has a tensor of this name, such as `attn_q.bias`."""
        return any(each.endswith(f".{name}") for each in self.tensors)

    def record(self, name: str) -> TensorRecord:
        return self.tensors.get(name) or raise_damaged(self.path, f"it has no tensor `{name}`")


def _setting(value: Any) -> Any:
    if isinstance(value, StringArray):
        return list(value)
    if isinstance(value, float) and abs(value) < 1e38:  # The float32 nearest to 1e-5 stands for 1e-5.
        return float(str(np.float32(value)))
    return value


def _respelled(name: str) -> str:
    ending = next((ending for ending in _TENSOR_SPELLINGS if name.endswith(ending)), "")
    return name.removesuffix(ending) + _TENSOR_SPELLINGS.get(ending, "")


def _is_used(record: TensorRecord) -> bool:
    is_placeholder = record.name.startswith("rope_factors_") and record.shape == (0,)  # Ollama's Phi-3 has these.
    return not is_placeholder and not _UNUSED_TENSORS.match(record.name)


def _all_tensors(parts: Sequence[Path]) -> dict[str, TensorRecord]:
    tensors: dict[str, TensorRecord] = {}
    for number, path in enumerate(parts):
        metadata, own = read_header(path)
        place = metadata.get("split.no", 0), metadata.get("split.count") or 1
        if place != (number, len(parts)) or own.keys() & tensors.keys():
            raise CheckpointError(
                f"{path} is a part of a split GGUF file, but not part {number + 1} of {len(parts)}. "
                "Keep all of one file's parts together, under names that end like -00001-of-00003.gguf."
            )
        tensors |= own
    if read_header(parts[0]).metadata.get("split.tensors.count", len(tensors)) != len(tensors):
        raise_damaged(parts[0], "its parts don't have as many tensors as its header says")
    return tensors


def open_model(parts: Sequence[Path]) -> ModelFile:
    """Read the headers of a GGUF file's parts, and raise a CheckpointError unless it is a text generator."""
    path, metadata = parts[0], read_header(parts[0]).metadata
    architecture = metadata.get("general.architecture")
    kind = "mmproj" if architecture == "clip" else str(metadata.get("general.type"))
    if kind in _OTHER_KINDS:
        raise CheckpointError(f"{path} is {_OTHER_KINDS[kind]}")
    records = _all_tensors(parts)
    if not isinstance(architecture, str):
        raise_damaged(path, "it doesn't name its architecture")
    if not records:
        raise CheckpointError(f"{path} has a vocabulary or settings, but no weights. Use the model's own file.")
    if any(key.startswith("prism.hadamard.") for key in metadata):
        raise CheckpointError(f"{path} has Hadamard-rotated weights, which are not implemented. Use another file.")

    prefix = f"{architecture}."
    own = {key.removeprefix(prefix): _setting(value) for key, value in metadata.items() if key.startswith(prefix)}
    settings = Config(own | {new: own[old] for old, new in _OLLAMA_KEYS.items() if old in own}, path.name)
    if settings.get("pooling_type") or not settings.flag("attention.causal", True):
        raise CheckpointError(f"{path} is an embedding or reranking model, which doesn't predict the next token.")
    tensors = {_respelled(name): record for name, record in records.items() if _is_used(record)}
    return ModelFile(path, architecture, settings, tensors, any(name.startswith("v.") for name in records))

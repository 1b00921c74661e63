"""Read a PEFT LoRA adapter's config and tensor headers, and match them to a base model's tensors."""

import math
import re
from dataclasses import dataclass, field, replace
from pathlib import Path

from unembed.checkpoint.config import Config, read_json
from unembed.checkpoint.files import ADAPTER_CONFIG, ADAPTER_WEIGHTS, check_adapter, file_names
from unembed.checkpoint.spec import Spec, TensorLayout
from unembed.checkpoint.tensors import AdapterChanges, LowRank, StoredTensor, check_precision, read_headers
from unembed.errors import CheckpointError

_NOT_IMPLEMENTED = (
    *("use_dora", "lora_bias", "use_qalora", "use_bdlora", "layer_replication", "target_parameters"),
    *("trainable_token_indices", "alora_invocation_tokens", "arrow_config", "kasa_config", "monteclora_config"),
)
_INITS_THAT_KEEP_BASE_WEIGHTS = (True, False, "gaussian", "eva", "orthogonal", "mica", "nora")
_WRAPPERS = "model|transformer|decoder|language_model|text_model|module|_orig_mod"
_NON_TEXT_MODULES = re.compile(
    r"\b((vision|audio)_(tower|model)|visual|multi_modal_projector|connector|embed_(vision|audio))\."
)
_EXPERT_MODULES = re.compile(r"\b(experts|block_sparse_moe\.(input|output)_linear)\.")
_MERGE_HINT = "Merge the adapter with PEFT's merge_and_unload(), and save that."
_LORA_FACTOR = re.compile(r"(.+)\.lora_(embedding_)?([AB])(\.default)?(\.weight)?")


@dataclass(frozen=True)
class Adapter:
    name: str
    file: Path
    # LoRA in the blocks isn't merged, but runs beside the base's weights. The keys are their canonical names.
    block_lora: dict[str, LowRank] = field(default_factory=dict)
    # Everything else is applied to the base's tensors as they are read.
    changes: AdapterChanges = field(default_factory=AdapterChanges)

    def resized(self, spec: Spec) -> Spec:
        """Return the spec with the adapter's vocabulary size, which is larger if the adapter adds tokens."""
        replaced = self.changes.shared | self.changes.own
        matrices = [replaced[name] for name in map(spec.layout.weight_name, ("embed", "head")) if name in replaced]
        return replace(spec, vocab=matrices[0].shape[0]) if matrices and matrices[0].shape else spec


def read_adapter_config(folder: Path) -> Config:
    """Read an adapter's config, and reject every kind of adapter but plain LoRA for a language model."""
    config = Config(read_json(folder / ADAPTER_CONFIG), ADAPTER_CONFIG)
    if str(config.get("peft_type", "LORA")).upper() != "LORA":
        config.unsupported("peft_type", f"Only LoRA is. {_MERGE_HINT}")
    config.forbid(*_NOT_IMPLEMENTED, hint=_MERGE_HINT)
    if config.get("init_lora_weights", True) not in _INITS_THAT_KEEP_BASE_WEIGHTS:
        config.unsupported("init_lora_weights", "It changes the base's weights too: have PEFT convert or merge it.")
    if config.get("task_type", "CAUSAL_LM") not in ("CAUSAL_LM", "FEATURE_EXTRACTION"):
        config.unsupported("task_type", "This adapter wasn't tuned to predict tokens.")
    return config


def _module_setting(config: Config, pattern_key: str, module: str, default_key: str) -> float:
    """Read a setting that can vary by module. As in PEFT, the first pattern that matches the name's end wins."""
    section = config.section(pattern_key)
    try:
        key = next((key for key in section.values if re.fullmatch(rf"(.*\.)?({key})", module)), None)
    except re.error:
        config.invalid(pattern_key, "an object with regular expressions as keys")
    return config.number(default_key, 8) if key is None else section.number(key)


def _low_rank(config: Config, module: str, factors: dict[str, StoredTensor], is_embedding: bool) -> LowRank:
    rank = _module_setting(config, "rank_pattern", module, "r")
    down, up = factors.get("A"), factors.get("B")
    if not (down and up and len(down.shape) == len(up.shape) == 2 and down.shape[0] == up.shape[1] == rank):
        raise CheckpointError(
            f"The adapter's `{module}` is not a pair of matrices of rank {rank:g}, which {ADAPTER_CONFIG} calls for."
        )
    alpha = _module_setting(config, "alpha_pattern", module, "lora_alpha")
    return LowRank(down, up, alpha / (math.sqrt(rank) if config.flag("use_rslora") else rank), is_embedding)


def _canonical_name(name: str, spec: Spec) -> str:
    """Strip the prefixes that wrappers put before a tensor's name. Some families use their own model type as one."""
    bare = spec.layout.without_aliases(re.sub(rf"^(({_WRAPPERS}|{spec.family})\.)*", "", name))
    return f"{spec.layout.names['head']}{bare.removeprefix('lm_head')}" if bare.startswith("lm_head") else bare


def _for_gguf(adapter: Adapter, usual: TensorLayout, layout: TensorLayout) -> Adapter:
    """Give the embedding and the head that an adapter changes their names in a GGUF file's `layout`."""
    names = {usual.weight_name(module): layout.weight_name(module) for module in ("embed", "head")}

    def renamed[T](changes: dict[str, T]) -> dict[str, T]:
        if others := changes.keys() - names.keys():
            raise CheckpointError(
                f"The adapter {adapter.name} replaces `{min(others)}`. Over a GGUF file, it can replace only the "
                "embedding and the head. Use the safetensors model as its base."
            )
        return {names[name]: change for name, change in changes.items()}

    shared, own, updates = adapter.changes.shared, adapter.changes.own, adapter.changes.updates
    return replace(adapter, changes=AdapterChanges(renamed(shared), renamed(own), renamed(updates)))


def read_adapter(name: str, folder: Path, spec: Spec) -> Adapter:
    """Read the adapter in `folder` for the base model that `spec` describes. No tensor's values are read."""
    if usual := spec.layout.converted_from:
        return _for_gguf(read_adapter(name, folder, replace(spec, layout=usual)), usual, spec.layout)
    check_adapter(str(folder), file_names(folder))
    config = read_adapter_config(folder)
    adapter = Adapter(name, folder / ADAPTER_WEIGHTS)
    factors: dict[tuple[str, bool], dict[str, StoredTensor]] = {}
    for tensor in read_headers((adapter.file,)):
        key = tensor.name.removeprefix("base_model.model.")
        if _NON_TEXT_MODULES.search(key) or ".original_module." in key:  # Text never passes through these.
            continue
        check_precision(tensor)
        if _EXPERT_MODULES.search(key):
            raise CheckpointError(f"The adapter tunes the experts (`{key}`), which is not implemented. {_MERGE_HINT}")
        if match := _LORA_FACTOR.fullmatch(key):
            factors.setdefault((match[1], bool(match[2])), {})[match[3]] = tensor
        elif ".base_layer." in key:
            adapter.changes.shared[_canonical_name(key.replace(".base_layer.", "."), spec)] = tensor
        else:
            adapter.changes.own[_canonical_name(key.replace(".modules_to_save.", "."), spec)] = tensor

    for (module, is_embedding), pair in factors.items():
        weight = _canonical_name(f"{module}.weight", spec)
        updates = (
            adapter.changes.updates
            if weight.removesuffix(".weight") in spec.layout.outside_blocks
            else adapter.block_lora
        )
        updates[weight] = _low_rank(config, module, pair, is_embedding)
    if not (adapter.block_lora or adapter.changes):
        raise CheckpointError(f"The adapter {name} has no tensors for the text model, so it would change nothing.")
    return adapter

"""List a checkpoint's tensors from its safetensors or GGUF headers.

They are keyed by canonical name: the stored name without the prefix, such as `model.`, that its wrappers added.
"""

import json
import math
import re
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, NoReturn

from safetensors import SafetensorError, safe_open

from unembed.checkpoint.config import check_not_lfs_pointer
from unembed.checkpoint.spec import Spec, TensorLayout
from unembed.errors import CheckpointError

if TYPE_CHECKING:
    from unembed.checkpoint.gguf.blocks import GgufTensor

_COMPARE_CHUNK_ROWS = 8192
_ITEM_BYTES = {"F32": 4, "F16": 2, "BF16": 2}
# Old checkpoints store causal masks and RoPE frequencies, which follow from the config.
_IGNORED_BUFFERS = (".attn.bias", ".attention.bias", ".masked_bias", ".inv_freq")
# torch.compile, FSDP and activation checkpointing can wrap any module, so these turn up anywhere in a name.
_INNER_WRAPPERS = re.compile(r"\b(_orig_mod|_fsdp_wrapped_module|_checkpoint_wrapped_module)\.")


@dataclass(frozen=True)
class StoredTensor:
    name: str  # This is the full name, as in the file.
    file: Path
    shape: tuple[int, ...]
    dtype: str  # This is F32, F16, BF16 or one of ggml's quantised types, such as Q4_K.
    offset: int = 0  # This is where the values start in a safetensors file.
    update: LowRank | None = None  # This is added to the tensor when it is read.
    gguf: GgufTensor | None = None  # If set, the tensor is read through this.

    def of_expert(self, expert: int) -> StoredTensor:
        """Return one expert's matrix, from a tensor that holds them all."""
        offset = self.offset + expert * self.size // self.shape[0]
        return replace(self, shape=self.shape[1:], offset=offset, gguf=self.gguf and self.gguf.of_expert(expert))

    @property
    def is_quantized(self) -> bool:
        return self.dtype not in _ITEM_BYTES

    @property
    def parameters(self) -> int:
        return math.prod(self.shape)

    @property
    def size(self) -> int:
        return self.gguf.size if self.gguf and self.is_quantized else self.parameters * _ITEM_BYTES[self.dtype]


@dataclass(frozen=True)
class LowRank:
    """LoRA adds `scale * up @ down` to a matrix, or the transpose of that to an embedding."""

    down: StoredTensor
    up: StoredTensor
    scale: float
    is_transposed: bool

    @property
    def shape(self) -> tuple[int, ...]:
        shape = self.up.shape[0], self.down.shape[1]
        return shape[::-1] if self.is_transposed else shape


@dataclass(frozen=True)
class AdapterChanges:
    """An adapter replaces or updates these tensors of the base model, which are keyed by canonical name."""

    shared: dict[str, StoredTensor] = field(default_factory=dict)  # These also replace a tied tensor.
    own: dict[str, StoredTensor] = field(default_factory=dict)  # These replace only the tensor named.
    updates: dict[str, LowRank] = field(default_factory=dict)

    def __bool__(self) -> bool:
        return bool(self.shared or self.own or self.updates)


class ProjectionSlot(NamedTuple):
    """A slot gives the rows of a decoder's linear layer that hold one of the checkpoint's matrices."""

    layer: str
    layer_outputs: int
    first_output: int
    outputs: int
    inputs: int
    interleaving: tuple[int, int] | None
    repeats: int = 1  # Each stored row fills this many of the layer's rows.


def raise_adapter_mismatch(tensor: StoredTensor) -> NoReturn:
    raise CheckpointError(
        f"The adapter's `{tensor.name}`, of shape {tensor.shape}, fits nothing in the base model. "
        "Use the model that it was tuned on. If that is this one, merge it with PEFT's merge_and_unload()."
    )


def check_precision(tensor: StoredTensor) -> None:
    if tensor.is_quantized:
        raise CheckpointError(
            f"Tensor `{tensor.name}` is {tensor.dtype}: pre-quantised or unusual. Use float32, float16 or bf16 weights."
        )


def read_headers(files: tuple[Path, ...]) -> Iterator[StoredTensor]:
    for path in files:
        check_not_lfs_pointer(path)
        try:
            # The library checks the header, but doesn't tell where a tensor is, and is slow to read a part of one.
            with safe_open(path, "numpy") as checked, path.open("rb") as file:
                header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
                for name in checked.keys():  # noqa: SIM118 (not a dict)
                    record = header[name]
                    offset = file.tell() + record["data_offsets"][0]
                    yield StoredTensor(name, path, tuple(record["shape"]), record["dtype"], offset)
        except SafetensorError as error:
            raise CheckpointError(f"{path} is truncated or damaged ({error}). Fetch or save it again.") from error


def _prefix(names: Collection[str], layout: TensorLayout) -> str:
    """Return what precedes the names of the text model's tensors, such as `model.` or `module.language_model.`"""
    for name in (layout.weight_name("embed"), f"{layout.blocks}.0.{layout.weight_name('down')}"):
        if prefixes := [each.removesuffix(name) for each in names if f".{each}".endswith(f".{name}")]:
            return min(prefixes, key=lambda prefix: ("language_model" not in prefix, len(prefix)))
    return ""


def canonical_names(names: Collection[str], layout: TensorLayout) -> dict[str, str]:
    """Map canonical names to stored names, for the text model's tensors. The head lies outside the prefix."""
    prefix = _prefix(names, layout)
    modules = tuple(f"{module}." for module in (layout.blocks, *layout.outside_blocks))
    canonical = {}
    for name in sorted(names, key=len, reverse=True):  # Of two heads, the outermost comes last and wins.
        *_, module, kind = f"..{name}".split(".")
        if module in ("lm_head", layout.names["head"]):
            canonical[f"{layout.names['head']}.{kind}"] = name
        elif name.removeprefix(prefix).startswith(modules) and not name.endswith(_IGNORED_BUFFERS):
            canonical[layout.without_aliases(name.removeprefix(prefix))] = name
    return canonical


def _same_values(first: StoredTensor, second: StoredTensor) -> bool:
    if first == second:
        return True
    if (
        any(each.update or each.gguf for each in (first, second))
        or first.shape != second.shape
        or len(first.shape) != 2
    ):
        return False
    for row_start in range(0, first.shape[0], _COMPARE_CHUNK_ROWS):
        rows = slice(row_start, min(row_start + _COMPARE_CHUNK_ROWS, first.shape[0]))
        with safe_open(first.file, "pt") as one, safe_open(second.file, "pt") as other:
            if not one.get_slice(first.name)[rows].float().equal(other.get_slice(second.name)[rows].float()):
                return False
    return True


def _drop_tied_head(tensors: dict[str, StoredTensor], spec: Spec) -> None:
    """Drop a stored head that only repeats the embedding. As in Transformers, one that differs is kept."""
    embed, head = map(spec.layout.weight_name, ("embed", "head"))
    if spec.tied and head in tensors:
        if embed not in tensors:
            tensors[embed] = tensors.pop(head)
        elif _same_values(tensors[embed], tensors[head]):
            del tensors[head]


def _apply_changes(changes: AdapterChanges, tensors: dict[str, StoredTensor], spec: Spec) -> None:
    """Apply an adapter's changes in place. A change to only the embedding or only the head unties the two."""
    embed, head = map(spec.layout.weight_name, ("embed", "head"))
    tied = [embed, head] if spec.tied and embed in tensors and head not in tensors else []
    if tied:
        tensors[head] = tensors[embed]
    for name, tensor in [*changes.shared.items(), *changes.own.items()]:
        if name not in tensors or tensor.shape[1:] != tensors[name].shape[1:]:
            raise_adapter_mismatch(tensor)
        tensors |= dict.fromkeys(tied if name in tied and name in changes.shared else [name], tensor)
    for name, update in changes.updates.items():
        if name not in tensors or tensors[name].shape != update.shape:
            raise_adapter_mismatch(update.down)
        tensors[name] = replace(tensors[name], dtype="F32", update=update)
    _drop_tied_head(tensors, spec)


def _from_gguf(spec: Spec, files: tuple[Path, ...]) -> dict[str, StoredTensor]:
    from unembed.checkpoint.gguf.model_file import open_model
    from unembed.checkpoint.gguf.tensors import gguf_tensors

    tensors = gguf_tensors(open_model(files), spec)
    return {name: StoredTensor(x.name, x.file, x.shape, x.dtype, gguf=x) for name, x in tensors.items()}


def _from_safetensors(spec: Spec, files: tuple[Path, ...]) -> dict[str, StoredTensor]:
    unwrapped = {_INNER_WRAPPERS.sub("", tensor.name): tensor for tensor in read_headers(files)}
    if unmerged := next((name for name in unwrapped if ".base_layer." in name), None):
        raise CheckpointError(
            f"These weights have a LoRA adapter in them that was never merged (`{unmerged}`), and its settings aren't "
            "saved with them. Save the PEFT model itself, and run that folder; or call merge_and_unload() first."
        )
    canonical = canonical_names(unwrapped, spec.layout)
    weights = {name: unwrapped[full_name] for name, full_name in canonical.items()}
    _drop_tied_head(weights, spec)
    for tensor in weights.values():
        check_precision(tensor)
    return weights


def stored_tensors(spec: Spec, files: tuple[Path, ...], changes: AdapterChanges) -> dict[str, StoredTensor]:
    """Return the decoder's tensors by canonical name, with an adapter's `changes` applied.

    Other tensors, such as a value head or a vision tower, are left out.
    """
    weights = _from_gguf(spec, files) if spec.layout.converted_from else _from_safetensors(spec, files)
    if changes:
        _apply_changes(changes, weights, spec)
    return weights


def missing_tensor_error(name: str) -> CheckpointError:
    return CheckpointError(f"The weights have no tensor `{name}`, which the model's config calls for.")


def deinterleave_heads(rows: Any, heads: int, groups: int) -> Any:
    """Reorder the rows of a tensor or array from [head, group] to [group, head], where a group is q, k or v."""
    return rows.reshape(heads, groups, -1, *rows.shape[1:]).swapaxes(0, 1).reshape(rows.shape)

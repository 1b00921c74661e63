"""Match the tensors a spec needs with those in the files, from the safetensors headers alone."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

from safetensors import SafetensorError, safe_open

from unembed.checkpoint.config import check_not_lfs_pointer
from unembed.checkpoint.families import FAMILIES, Quirk
from unembed.checkpoint.spec import Spec
from unembed.errors import CheckpointError

ITEM_BYTES = {"F32": 4, "F16": 2, "BF16": 2}
# Old checkpoints store causal masks and RoPE frequencies, which follow from the config.
_BUFFERS = ("attn.bias", "attention.bias", "masked_bias", "inv_freq")


@dataclass(frozen=True)
class Stored:
    name: str
    file: Path
    shape: tuple[int, ...]
    dtype: str


@dataclass(frozen=True)
class Source:
    """The stored tensors that, stacked and rid of their quirk, make one of the decoder's."""

    parts: tuple[Stored, ...]
    quirk: Quirk | None

    @property
    def parameters(self) -> int:
        return sum(math.prod(part.shape) for part in self.parts)

    @property
    def size(self) -> int:
        return sum(math.prod(part.shape) * ITEM_BYTES[part.dtype] for part in self.parts)


@dataclass(frozen=True)
class _Module:
    name: str
    outputs: tuple[int, ...]  # of each part that may be stored separately
    inputs: int | None  # None for a norm
    bias: bool = False


def _norm(spec: Spec, name: str, size: int) -> _Module:
    return _Module(name, (size,), None, spec.layer_norm)


def _outer_modules(spec: Spec) -> Iterator[_Module]:
    yield _Module("embed", (spec.vocab,), spec.width)
    if spec.learned_positions:
        yield _Module("positions", (spec.context,), spec.width)
    yield _norm(spec, "norm", spec.width)


def _block_modules(spec: Spec) -> Iterator[_Module]:
    yield _Module("qkv", (spec.q_width, spec.kv_width, spec.kv_width), spec.width, spec.qkv_bias)
    yield _Module("out", (spec.width,), spec.q_width, spec.out_bias)
    yield _Module("up", (spec.mlp_width,) * (1 + spec.gated), spec.width, spec.mlp_bias)
    yield _Module("down", (spec.width,), spec.mlp_width, spec.mlp_bias)
    for name in ("attn_norm", "mlp_norm") * spec.pre_norm + ("attn_post_norm", "mlp_post_norm") * spec.post_norm:
        yield _norm(spec, name, spec.width)
    if spec.qk_norm != "none":
        yield _norm(spec, "q_norm", spec.q_width if spec.qk_norm == "all" else spec.head_dim)
        yield _norm(spec, "k_norm", spec.kv_width if spec.qk_norm == "all" else spec.head_dim)


def _read_headers(files: tuple[Path, ...]) -> Iterator[Stored]:
    for path in files:
        check_not_lfs_pointer(path)
        try:
            with safe_open(path, "numpy") as file:
                for name in file.keys():  # noqa: SIM118 (not a dict)
                    header = file.get_slice(name)
                    yield Stored(name, path, tuple(header.get_shape()), header.get_dtype())
        except SafetensorError as error:
            raise CheckpointError(f"{path} is truncated or damaged ({error}). Fetch or save it again.") from error


def _take(stored: dict[str, Stored], name: str, shape: tuple[int, ...]) -> Stored:
    if name not in stored:
        raise CheckpointError(f"The weights have no tensor `{name}`, which config.json calls for.")
    tensor = stored.pop(name)
    if tensor.dtype not in ITEM_BYTES:
        raise CheckpointError(
            f"Tensor `{tensor.name}` is {tensor.dtype}: pre-quantised or unusual. Use float32, float16 or bf16 weights."
        )
    if tensor.shape != shape:
        raise CheckpointError(f"Tensor `{tensor.name}` has shape {tensor.shape}, but config.json calls for {shape}.")
    return tensor


def _same_values(first: Stored, second: Stored) -> bool:
    with safe_open(first.file, "pt") as one, safe_open(second.file, "pt") as other:
        return bool(one.get_tensor(first.name).float().equal(other.get_tensor(second.name).float()))


def match_tensors(spec: Spec, files: tuple[Path, ...]) -> dict[str, Source]:
    """The source of each decoder tensor. `head.weight` is there only if the head is its own matrix."""
    family = FAMILIES[spec.family]
    stored = {tensor.name.removeprefix(family.prefix): tensor for tensor in _read_headers(files)}
    embed, head = (f"{family.names[name]}.weight" for name in ("embed", "head"))
    if head not in stored and "lm_head.weight" in stored:
        stored[head] = stored.pop("lm_head.weight")
    if spec.tied and embed not in stored and head in stored:
        stored[embed] = stored.pop(head)

    wanted = [("", "", module) for module in _outer_modules(spec)]
    if head in stored or not spec.tied:
        wanted.append(("", "", replace(wanted[0][2], name="head")))
    for i in range(len(spec.layers)):
        wanted += [(f"blocks.{i}.", f"{family.blocks}.{i}.", module) for module in _block_modules(spec)]

    sources = {}
    for ours, theirs, module in wanted:
        names, quirk = family.names[module.name].split(), family.quirks.get(module.name)
        outputs = module.outputs if len(names) > 1 else (sum(module.outputs),)
        for kind in ("weight", "bias") if module.bias else ("weight",):
            inputs = (module.inputs,) if module.inputs and kind == "weight" else ()
            shapes = [(*inputs, size) if quirk == "transposed" else (size, *inputs) for size in outputs]
            parts = (_take(stored, f"{theirs}{name}.{kind}", shape) for name, shape in zip(names, shapes, strict=True))
            sources[f"{ours}{module.name}.{kind}"] = Source(tuple(parts), quirk)

    known = (f"{family.blocks}.", *(f"{family.names[name]}." for name in ("embed", "norm", "head")))
    for name, tensor in stored.items():
        if name.startswith(known) and not name.endswith(_BUFFERS):
            raise CheckpointError(f"The weights hold `{tensor.name}`, which config.json has no use for: they disagree.")
    # Like Transformers, believe the weights over the config where a "tied" head differs from the embedding.
    twins = [sources[name].parts[0] for name in ("embed.weight", "head.weight") if name in sources]
    if spec.tied and len(twins) == 2 and _same_values(*twins):
        del sources["head.weight"]
    return sources

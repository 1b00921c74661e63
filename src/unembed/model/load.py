"""Load a checkpoint's tensors into a decoder. Every family's quirks end here."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import reduce
from itertools import accumulate
from typing import NamedTuple

import torch
from torch import Tensor

from unembed.checkpoint.spec import OUTSIDE_BLOCKS, Quirk, Spec, TensorLayout
from unembed.checkpoint.tensors import ProjectionSlot, StoredTensor, deinterleave_heads, missing_tensor_error
from unembed.errors import CheckpointError
from unembed.model.decoder import Decoder
from unembed.model.experts import ExpertLinear
from unembed.model.layers import Gain, Linear

CHUNK_ROWS = 512  # so few that they stay in the CPU's cache while they are checked and packed

_DTYPES = {"F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}
_INFINITY_BITS = {
    torch.float32: (0x7F80_0000, 0xFF80_0000),
    torch.float16: (0x7C00, 0xFC00),
    torch.bfloat16: (0x7F80, 0xFF80),
}

_GROUPS_PER_HEAD = {"qkv_by_head": 3, "gate_by_head": 2}


def _dtype(stored: StoredTensor) -> torch.dtype:
    return torch.float32 if stored.is_quantized else _DTYPES[stored.dtype]


def _read_stored(stored: StoredTensor, rows: slice) -> Tensor:
    if stored.gguf:
        return torch.from_numpy(stored.gguf.read(rows)).to(_dtype(stored))
    wanted, row_bytes = range(stored.shape[0])[rows], stored.size // stored.shape[0]
    # This is a copy, so that nothing done to the file later can change or crash a running model.
    data = torch.empty(len(wanted) * row_bytes, dtype=torch.uint8, device="cpu")
    with stored.file.open("rb") as file:
        file.seek(stored.offset + wanted.start * row_bytes)
        if file.readinto(data.numpy().data) < len(data):
            raise CheckpointError(f"{stored.file} changed as it was read. Try again.")
    return data.view(_dtype(stored)).view(len(wanted), *stored.shape[1:])


def _is_finite(tensor: Tensor) -> bool:
    """Compare the values' bits with those of both infinities. Unlike torch's test, this starts no threads."""
    data, size = tensor.view(torch.uint8).numpy(), tensor.itemsize
    positive, negative = _INFINITY_BITS[tensor.dtype]
    return bool(data.view(f"i{size}").max() < positive and data.view(f"u{size}").max() < negative)


def _read(stored: StoredTensor, rows: slice = slice(None)) -> Tensor:
    tensor = _read_stored(stored, rows)
    if not _is_finite(tensor):
        raise CheckpointError(f"Tensor `{stored.name}` holds NaN or infinite values. Use an earlier or intact copy.")
    if update := stored.update:
        down, up = _read(update.down).float(), _read(update.up).float()
        return tensor.float() + (down.t()[rows] @ up.t() if update.is_transposed else up[rows] @ down) * update.scale
    return tensor


@dataclass(frozen=True)
class WeightSource:
    """The stored tensors that make one of the decoder's parameters, once stacked and rid of their quirk."""

    parts: dict[str, StoredTensor]  # by their names without any wrapper's prefix
    quirk: Quirk | None
    interleaving: tuple[int, int] | None  # if the first part's rows go by head: the heads, and the groups in each
    repeats: int = 1  # how many of the parameter's rows each stored row fills

    @property
    def dtype(self) -> torch.dtype:
        return reduce(torch.promote_types, [_dtype(part) for part in self.parts.values()])

    @property
    def is_quantized(self) -> bool:
        """Return whether every part is in one of ggml's quantised types, and so can be read as blocks."""
        return all(part.is_quantized for part in self.parts.values())

    def read(self) -> Tensor:
        """Read the whole parameter. A matrix keeps its floating-point type, and anything else becomes float32."""
        parts = [_read(part) for part in self.parts.values()]
        if self.interleaving:
            parts[0] = deinterleave_heads(parts[0], *self.interleaving)
        tensor = torch.cat(parts) if len(parts) > 1 else parts[0]
        if self.quirk == "transposed" and tensor.dim() == 2:
            tensor = tensor.t()
        elif self.quirk == "minus_one":
            tensor = tensor.float() + 1
        elif self.quirk == "after_two":
            tensor = tensor[2:]
        elif self.quirk == "one_per_head":
            tensor = tensor.repeat_interleave(self.repeats, 0)
        return tensor if tensor.dim() == 2 else tensor.float()

    def chunks(self) -> Iterator[Tensor]:
        """Yield a matrix CHUNK_ROWS rows at a time. An embedding can be most of a model, so it is never read whole."""
        if self.quirk:
            yield from self.read().split(CHUNK_ROWS)
            return
        dtype, parts = self.dtype, list(self.parts.values())
        *starts, height = accumulate((part.shape[0] for part in parts), initial=0)
        for row_start in range(0, height, CHUNK_ROWS):
            pieces = [
                _read(part, slice(max(0, row_start - start), row_start - start + CHUNK_ROWS)).to(dtype)
                for part, start in zip(parts, starts, strict=True)
                if -CHUNK_ROWS < row_start - start < part.shape[0]
            ]
            yield torch.cat(pieces) if len(pieces) > 1 else pieces[0]


@dataclass(frozen=True)
class ExpertsSource(WeightSource):
    """The source of a parameter that has a matrix for each expert, each of which has a source of its own."""

    experts: tuple[WeightSource, ...] = ()

    def read(self) -> Tensor:
        return torch.stack([expert.read().to(self.dtype) for expert in self.experts])


def _checked(tensors: dict[str, StoredTensor], name: str, wanted: tuple[int, ...]) -> StoredTensor:
    if name not in tensors:
        raise missing_tensor_error(name)
    if (part := tensors[name]).shape != wanted:
        raise CheckpointError(f"Tensor `{part.name}` has shape {part.shape}, but the config calls for {wanted}.")
    return part


def _experts_source(layer: ExpertLinear, block: str, names: str, tensors: dict[str, StoredTensor]) -> ExpertsSource:
    """Find the experts' matrices in a stored `block`, under whichever of the alternative `names` it uses."""
    count, outputs, inputs = layer.weight.shape
    alternatives = [[f"{block}.{name}" for name in each.split()] for each in names.split(" | ")]
    stored_names = next((each for each in alternatives if each[0].replace("*", "0") in tensors), alternatives[0])
    shape = outputs // len(stored_names), inputs
    parts: dict[str, StoredTensor] = {}
    experts = []
    for expert in range(count):
        own = {}
        for pattern in stored_names:
            name = pattern.replace("*", str(expert))
            is_stacked = name == pattern
            parts[name] = _checked(tensors, name, (count, *shape) if is_stacked else shape)
            own[name] = parts[name].of_expert(expert) if is_stacked else parts[name]
        experts.append(WeightSource(own, None, None))
    if len({expert.dtype for expert in experts}) > 1:
        raise CheckpointError(f"The experts of `{block}` differ in precision. Save them all in the same one.")
    return ExpertsSource(parts, None, None, experts=tuple(experts))


class _Stacking(NamedTuple):
    """A stacking says how a layout's tensors make one parameter. The last three fields are a WeightSource's."""

    heights: dict[str, int]  # This gives the number of the parameter's rows that each stored tensor fills.
    quirk: Quirk | None
    interleaving: tuple[int, int] | None
    repeats: int


def _stacking(decoder: Decoder, layout: TensorLayout, name: str) -> _Stacking:
    *path, module_name, kind = name.split(".")
    layer = decoder.get_submodule(name.removesuffix(f".{kind}"))
    height = len(decoder.get_parameter(name))
    quirk = layout.quirks.get(module_name)

    stored_names = [f"{module}.{kind}" for module in layout.names.get(module_name, "").split()]
    stored_names = stored_names or [layout.names[f"{module_name}.{kind}"]]
    if module_name not in OUTSIDE_BLOCKS:
        stored_names = [f"{layout.blocks}.{path[1]}.{each}" for each in stored_names]
    heights = layer.outputs if isinstance(layer, Linear) and len(stored_names) > 1 else [height]
    repeats = height // decoder.spec.layers[int(path[1])].heads if quirk == "one_per_head" else 1
    interleaving = (
        (decoder.spec.layers[int(path[1])].heads, _GROUPS_PER_HEAD[quirk]) if quirk in _GROUPS_PER_HEAD else None
    )
    # There may be more names than heights, since a block may lack keys or values of its own.
    return _Stacking(dict(zip(stored_names, heights, strict=False)), quirk, interleaving, repeats)


def _source(decoder: Decoder, name: str, tensors: dict[str, StoredTensor]) -> WeightSource:
    """Find the stored tensors for one of the decoder's parameters, such as blocks.3.mixer.qkv.bias."""
    layout = decoder.spec.layout
    *path, module_name, kind = name.split(".")
    layer = decoder.get_submodule(name.removesuffix(f".{kind}"))
    if isinstance(layer, ExpertLinear):
        return _experts_source(layer, f"{layout.blocks}.{path[1]}", layout.names[module_name], tensors)

    heights, quirk, interleaving, repeats = _stacking(decoder, layout, name)
    parts = {}
    for stored_name, height in heights.items():
        wanted = (height + 2 if quirk == "after_two" else height // repeats, *decoder.get_parameter(name).shape[1:])
        parts[stored_name] = _checked(tensors, stored_name, wanted[::-1] if quirk == "transposed" else wanted)
    return WeightSource(parts, quirk, interleaving, repeats)


def _find_sources(decoder: Decoder, tensors: dict[str, StoredTensor]) -> dict[str, WeightSource]:
    """Return each parameter's source by the parameter's name, and reject a checkpoint with tensors left over."""
    spec, layout = decoder.spec, decoder.spec.layout
    names = [name for name, _ in decoder.named_parameters() if not (spec.tied and name == "head.weight")]
    sources = {name: _source(decoder, name, tensors) for name in names}
    used = {name for source in sources.values() for name in source.parts}
    # A block that shares another's KV cache may still be published with weights for keys and values.
    spare = tuple(
        f"{layout.blocks}.{block}.{module}."
        for block, layer in spec.attentions.items()
        if layer.source is not None
        for module in (*layout.names["qkv"].split()[1:], layout.names["k_norm"])
    )
    for name, tensor in tensors.items():
        if name not in used and not name.startswith(spare):
            raise CheckpointError(f"The weights hold `{tensor.name}`, which the config has no use for: they disagree.")
    return sources


def projections(decoder: Decoder) -> dict[str, ProjectionSlot]:
    """Return where each matrix of the blocks lies in the decoder's fused layers, by its name in an adapter."""
    layout = decoder.spec.layout.converted_from or decoder.spec.layout
    slots = {}
    for layer_name, layer in decoder.blocks.named_modules(prefix="blocks"):
        if isinstance(layer, Linear):
            stacking = _stacking(decoder, layout, f"{layer_name}.weight")
            outputs, inputs = layer.weight.shape
            row_start = 0
            for name, height in stacking.heights.items():
                interleaving = None if row_start else stacking.interleaving
                slots[name] = ProjectionSlot(
                    layer_name, outputs, row_start, height, inputs, interleaving, stacking.repeats
                )
                row_start += height
    return slots


def load_decoder(
    spec: Spec, tensors: dict[str, StoredTensor], load: Callable[[WeightSource, Tensor], Tensor]
) -> tuple[Decoder, dict[str, WeightSource]]:
    """Build a decoder from stored tensors, and return it with the source of each parameter.

    `load` takes a parameter's source and the parameter itself, which has only a shape, and returns its value.
    """
    tied = spec.tied and spec.layout.weight_name("head") not in tensors
    decoder = Decoder(replace(spec, tied=tied))
    sources = _find_sources(decoder, tensors)
    state = {name: load(source, decoder.get_parameter(name)) for name, source in sources.items()}
    state.setdefault("head.weight", state["embed.weight"])
    decoder.load_state_dict(state, assign=True)
    if tied:
        decoder.head.weight = decoder.embed.weight
    return decoder, sources


def readout_vectors(decoder: Decoder, head_chunks: Iterable[Tensor]) -> dict[str, Tensor]:
    """Return the vectors that direct logit attribution needs. `head_chunks` yields the rows of the head."""
    spec = decoder.spec
    total = torch.zeros(spec.width)
    for rows in head_chunks:  # The sum is in place, since a small tensor kept from a chunk would pin its memory.
        total += rows.float().sum(0).cpu()
    gains: list[Tensor] = [layer.weight for layer in decoder.modules() if isinstance(layer, Gain)]
    vectors = {
        "norm_weight": decoder.norm.weight,
        "norm_bias": torch.zeros(spec.width) if decoder.norm.bias is None else decoder.norm.bias,
        "mean_head_row": total / spec.vocab,
        "head_bias": torch.zeros(0) if decoder.head.bias is None else decoder.head.bias,
        "stream_gains": torch.cat(gains) if gains else torch.ones(len(spec.layers)),
    }
    return {name: vector.float().cpu() for name, vector in vectors.items()}

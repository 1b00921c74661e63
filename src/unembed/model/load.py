"""Fill a decoder from a checkpoint."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import reduce

import torch
from safetensors import safe_open
from torch import Tensor

from unembed.checkpoint.families import FAMILIES
from unembed.checkpoint.families.family import OUTSIDE_BLOCKS, Quirk
from unembed.checkpoint.spec import Spec
from unembed.checkpoint.tensors import ProjectionSlot, StoredTensor, missing_tensor, regrouped
from unembed.errors import CheckpointError
from unembed.model.decoder import Decoder
from unembed.model.layers import Gain, Linear


def _filled(
    spec: Spec, tensors: dict[str, StoredTensor], fill: Callable[[WeightSource, Tensor], Tensor]
) -> tuple[Decoder, dict[str, WeightSource]]:
    """`fill` is given a parameter's source, and the parameter while it has only a shape."""
    tied = spec.tied and FAMILIES[spec.family].weight_name("head") not in tensors
    decoder = Decoder(replace(spec, tied=tied))
    sources = find_sources(decoder, tensors)
    state = {name: fill(source, decoder.get_parameter(name)) for name, source in sources.items()}
    state.setdefault("head.weight", state["embed.weight"])
    decoder.load_state_dict(state, assign=True)
    if tied:
        decoder.head.weight = decoder.embed.weight
    return decoder, sources


def load_decoder(
    spec: Spec, tensors: dict[str, StoredTensor], device: str, widen: bool
) -> tuple[Decoder, dict[str, WeightSource]]:
    """Matrices keep their stored precision unless `widen` asks for float32."""
    decoder, sources = _filled(
        spec, tensors, lambda source, _: source.read().to(device, torch.float32 if widen else None).contiguous()
    )
    return decoder.to(device), sources


def meta_decoder(spec: Spec, tensors: dict[str, StoredTensor]) -> tuple[Decoder, dict[str, WeightSource]]:
    """Its matrices have their shapes and precisions, but stay on disk, for the caller to read one at a time."""
    return _filled(spec, tensors, lambda source, empty: empty.to(source.dtype) if empty.dim() == 2 else source.read())


def readout_vectors(decoder: Decoder, head_pieces: Iterable[Tensor]) -> dict[str, Tensor]:
    """What the analyses need to follow a vector from the stream to the logits."""
    spec = decoder.spec
    total = torch.zeros(spec.width)
    for rows in head_pieces:  # in place, since a small tensor kept from each piece would pin the piece's memory
        total += rows.float().sum(0).cpu()
    gains: list[Tensor] = [leaf.weight for leaf in decoder.modules() if isinstance(leaf, Gain)]
    vectors = {
        "norm_weight": decoder.norm.weight,
        "norm_bias": torch.zeros(spec.width) if decoder.norm.bias is None else decoder.norm.bias,
        "mean_head_row": total / spec.vocab,
        "head_bias": torch.zeros(0) if decoder.head.bias is None else decoder.head.bias,
        "stream_gains": torch.cat(gains) if gains else torch.ones(len(spec.layers)),
    }
    return {name: vector.float().cpu() for name, vector in vectors.items()}


PIECE_ROWS = 2048

_DTYPES = {"F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}

_GROUPS = {"qkv_by_head": 3, "gate_by_head": 2}


def _read(stored: StoredTensor, rows: slice = slice(None)) -> Tensor:
    with safe_open(stored.file, "pt") as file:
        # A copy, so that nothing done to the file later can change or crash a running model.
        tensor: Tensor = file.get_slice(stored.name)[rows].clone()
    if not torch.stack(tensor.aminmax()).isfinite().all():
        raise CheckpointError(f"Tensor `{stored.name}` holds NaN or infinite values. Use an earlier or intact copy.")
    if update := stored.update:
        down, up = _read(update.down).float(), _read(update.up).float()
        return tensor.float() + (down.t()[rows] @ up.t() if update.is_transposed else up[rows] @ down) * update.scale
    return tensor


@dataclass(frozen=True)
class WeightSource:
    """The stored tensors that, stacked and rid of their quirk, make one of the decoder's."""

    parts: dict[str, StoredTensor]  # by their plain names
    quirk: Quirk | None
    interleaving: tuple[int, int] | None  # if the first part's rows go by head: the heads, and the groups in each

    @property
    def dtype(self) -> torch.dtype:
        return reduce(torch.promote_types, [_DTYPES[part.dtype] for part in self.parts.values()])

    def read(self) -> Tensor:
        """Matrices keep their stored precision, and the rest is float32."""
        parts = [_read(part) for part in self.parts.values()]
        if self.interleaving:
            parts[0] = regrouped(parts[0], *self.interleaving)
        tensor = torch.cat(parts) if len(parts) > 1 else parts[0]
        if self.quirk == "transposed" and tensor.dim() == 2:
            tensor = tensor.t()
        elif self.quirk == "minus_one":
            tensor = tensor.float() + 1
        elif self.quirk == "after_two":
            tensor = tensor[2:]
        return tensor if tensor.dim() == 2 else tensor.float()

    def pieces(self) -> Iterator[Tensor]:
        """A matrix's rows, PIECE_ROWS at a time. An embedding can be most of a model, so it is never read whole."""
        [first, *others] = self.parts.values()
        if others or self.quirk:
            yield from self.read().split(PIECE_ROWS)
            return
        for top in range(0, first.shape[0], PIECE_ROWS):
            yield _read(first, slice(top, min(top + PIECE_ROWS, first.shape[0])))


def _checked(tensors: dict[str, StoredTensor], name: str, shape: tuple[int, ...]) -> StoredTensor:
    if name not in tensors:
        raise missing_tensor(name)
    tensor = tensors[name]
    if tensor.shape != shape:
        raise CheckpointError(f"Tensor `{tensor.name}` has shape {tensor.shape}, but config.json calls for {shape}.")
    return tensor


def _source(decoder: Decoder, name: str, tensors: dict[str, StoredTensor]) -> WeightSource:
    """`name` is ours, such as norm.weight or blocks.3.mixer.qkv.bias."""
    family = FAMILIES[decoder.spec.family]
    *path, leaf_name, kind = name.split(".")
    leaf = decoder.get_submodule(name.removesuffix(f".{kind}"))
    shape = decoder.get_parameter(name).shape
    quirk = family.quirks.get(leaf_name)

    theirs = [f"{module}.{kind}" for module in family.names.get(leaf_name, "").split()]
    theirs = theirs or [family.names[f"{leaf_name}.{kind}"]]
    if leaf_name not in OUTSIDE_BLOCKS:
        theirs = [f"{family.blocks}.{path[1]}.{each}" for each in theirs]
    heights = leaf.outputs if isinstance(leaf, Linear) and len(theirs) > 1 else shape[:1]
    parts = {}
    for their_name, height in zip(theirs, heights, strict=False):  # a block may lack keys or values of its own
        stored_shape = (height + 2 if quirk == "after_two" else height, *shape[1:])
        parts[their_name] = _checked(tensors, their_name, stored_shape[::-1] if quirk == "transposed" else stored_shape)
    interleaving = (decoder.spec.layers[int(path[1])].heads, _GROUPS[quirk]) if quirk in _GROUPS else None
    return WeightSource(parts, quirk, interleaving)


def _is_spare(decoder: Decoder, name: str) -> bool:
    """Gemma 4 is published with weights for keys and values in blocks that read another's."""
    sharing = [block for block, layer in decoder.spec.attentions.items() if layer.source is not None]
    return name.startswith(tuple(f"layers.{block}.self_attn.{part}_" for block in sharing for part in "kv"))


def find_sources(decoder: Decoder, tensors: dict[str, StoredTensor]) -> dict[str, WeightSource]:
    """By our parameters' names. A tied head has none of its own."""
    names = [name for name, _ in decoder.named_parameters() if not (decoder.spec.tied and name == "head.weight")]
    sources = {name: _source(decoder, name, tensors) for name in names}
    used = {name for source in sources.values() for name in source.parts}
    for name, tensor in tensors.items():
        if name not in used and not _is_spare(decoder, name):
            raise CheckpointError(f"The weights hold `{tensor.name}`, which config.json has no use for: they disagree.")
    return sources


def projections(decoder: Decoder, sources: dict[str, WeightSource]) -> dict[str, ProjectionSlot]:
    """Where each of the blocks' matrices has gone, by its plain name."""
    places = {}
    for layer, leaf in decoder.blocks.named_modules(prefix="blocks"):
        if isinstance(leaf, Linear):
            source = sources[f"{layer}.weight"]
            outputs, inputs = leaf.weight.shape
            top = 0
            for name, height in zip(source.parts, leaf.outputs if len(source.parts) > 1 else [outputs], strict=True):
                places[name] = ProjectionSlot(layer, outputs, top, height, inputs, None if top else source.interleaving)
                top += height
    return places

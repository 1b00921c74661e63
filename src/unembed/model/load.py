"""Fill a decoder from a checkpoint."""

from collections.abc import Callable, Iterable
from dataclasses import replace

import torch
from torch import Tensor

from unembed.checkpoint.families import FAMILIES
from unembed.checkpoint.spec import Spec
from unembed.checkpoint.tensors import StoredTensor
from unembed.model.decoder import Decoder
from unembed.model.layers import Gain
from unembed.model.weights import WeightSource, find_sources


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

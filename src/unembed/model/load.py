"""Fill a decoder from a checkpoint. Every family's quirks end here."""

from dataclasses import replace

import torch
from safetensors import safe_open
from torch import Tensor

from unembed.checkpoint.spec import Spec
from unembed.checkpoint.tensors import Source, Stored
from unembed.errors import CheckpointError
from unembed.model.decoder import Decoder


def _read(stored: Stored) -> Tensor:
    with safe_open(stored.file, "pt") as file:
        # A copy, so that nothing done to the file later can change or crash a running model.
        tensor: Tensor = file.get_tensor(stored.name).clone()
    if not torch.stack(tensor.aminmax()).isfinite().all():
        raise CheckpointError(f"Tensor `{stored.name}` holds NaN or infinite values. Use an earlier or intact copy.")
    return tensor


def _assemble(source: Source, spec: Spec) -> Tensor:
    parts = [_read(part) for part in source.parts]
    tensor = torch.cat(parts) if len(parts) > 1 else parts[0]
    if source.quirk == "transposed":
        tensor = tensor.t()
    elif source.quirk == "by_head":  # stored as q, k, v of the first head, then of the second...
        tensor = tensor.unflatten(0, (spec.heads, 3, -1)).transpose(0, 1).flatten(0, 2)
    elif source.quirk == "minus_one":
        tensor = tensor.float() + 1
    return tensor.float() if tensor.dim() == 1 else tensor


def load_decoder(spec: Spec, sources: dict[str, Source], device: str = "cpu", widen: bool = False) -> Decoder:
    """Matrices keep their stored precision unless `widen` asks for float32."""
    tied = "head.weight" not in sources
    decoder = Decoder(replace(spec, tied=tied))
    dtype = torch.float32 if widen else None
    state = {name: _assemble(source, spec).to(device=device, dtype=dtype) for name, source in sources.items()}
    state.setdefault("head.weight", state["embed.weight"])
    decoder.load_state_dict(state, assign=True)
    if tied:
        decoder.head.weight = decoder.embed.weight
    return decoder.to(device)

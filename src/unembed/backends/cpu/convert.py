"""Turn a checkpoint into programs and packed weights for the kernels."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import nn

from unembed.backends.cpu import cache
from unembed.backends.cpu.lower import Lowering
from unembed.checkpoint.config import Config
from unembed.checkpoint.families import read_spec
from unembed.checkpoint.tensors import match_tensors
from unembed.model import leaves
from unembed.model.load import load_decoder


@torch.no_grad()
def convert(
    writer: cache.Writer,
    config: dict[str, Any],
    files: tuple[Path, ...],
    lanes: int,
    int8: bool,
    sample: list[int],
    report: Callable[[float], None],
) -> None:
    spec = read_spec(Config(config))
    decoder = load_decoder(spec, match_tensors(spec, files))
    lookup = leaves.Embedding(spec.vocab, spec.width)
    lookup.weight = decoder.head.weight
    lowering = Lowering(writer.write, lanes)
    for name, module in {"decoder": decoder, "norm": nn.Sequential(decoder.norm), "head": nn.Sequential(decoder.head), "head_rows": nn.Sequential(lookup)}.items():
        writer.write_checked(name, lowering.program(module, spec.width))
    writer.manifest |= {
        "lanes": lanes,
        "tied": decoder.spec.tied,
        "draft_cost": 0.0,
        "workspace_bytes": lowering.workspace_bytes,
        "ropes": [(rates, rope.amplitude) for rope, (_, rates) in lowering.ropes.items()],
    }

"""Turn a checkpoint into programs and packed weights for the kernels."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor, nn

from unembed.backends.cpu import cache
from unembed.backends.cpu.lower import Lowering
from unembed.backends.cpu.orders import ModelOrder
from unembed.backends.cpu.quantize import Quantized, measure_inputs, quantize
from unembed.checkpoint.tensors import stored_tensors
from unembed.model.leaves import Embedding, Linear
from unembed.model.load import load_decoder


class _Lookup(nn.Module):
    """Rows of a matrix as it is stored."""

    def __init__(self, weight: nn.Parameter) -> None:
        super().__init__()
        self.lookup = Embedding(*weight.shape)
        self.lookup.weight = weight

    def forward(self, tokens: Tensor) -> Tensor:
        rows: Tensor = self.lookup(tokens)
        return rows


def convert(writer: cache.Writer, order: ModelOrder, report: Callable[[float], None]) -> None:
    """An int8 copy has no draft, since it is hardly slower than one."""
    decoder = load_decoder(order.spec, stored_tensors(order.spec, order.weights))
    report(0.15)
    inputs = measure_inputs(decoder, order.sample)
    report(0.4)
    left = set(inputs)

    def rounded(layer: Linear) -> Quantized:
        left.discard(layer)
        report(0.95 - 0.45 * len(left) / len(inputs))
        # A draft is about a third of the stored size, but for the head, whose errors go straight into the logits.
        wide = order.int8 or layer is decoder.head or layer.weight.dtype == torch.float32
        return quantize(layer, inputs[layer], 8 if wide else 5)

    lowering = Lowering(writer.write, order.lanes)
    lower = partial(lowering.program, width=order.spec.width)
    head = nn.Sequential(decoder.head)
    for name, matrix in {"embed": decoder.embed, "positions": decoder.positions, "head": decoder.head}.items():
        if matrix:
            writer.write_checked(f"{name}_rows", lower(_Lookup(matrix.weight)))
    writer.write_checked("norm", lower(nn.Sequential(decoder.norm)))
    writer.write_checked("decoder", lower(decoder, quantizer=rounded if order.int8 else None))
    writer.write_checked("head", lower(head, quantizer=rounded if order.int8 else None))
    if not order.int8:
        writer.write_checked("draft", lower(decoder, quantizer=rounded))
        writer.write_checked("draft_head", lower(head, quantizer=rounded))
    writer.write_checked("mean_head_row", decoder.head.mean_row().numpy().tobytes())
    writer.manifest |= {
        "weights": [str(path) for path in order.weights],
        "lanes": order.lanes,
        "tied": decoder.spec.tied,
        "workspace_bytes": lowering.workspace_bytes,
        "ropes": [(rates, rope.amplitude) for rope, (_, rates) in lowering.ropes.items()],
        "sites": lowering.sites,
    }

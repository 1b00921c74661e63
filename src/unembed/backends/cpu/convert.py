"""Turn a checkpoint into programs and packed weights for the kernels."""

import json
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor, nn

from unembed.backends import cache
from unembed.backends.cpu.calibrate import CALIBRATION_COST, WeightReader, calibrate
from unembed.backends.cpu.draft_head import DraftHead
from unembed.backends.cpu.lower import Lowering
from unembed.backends.cpu.quantize import Quantized, quantize
from unembed.backends.cpu.storing import WeightWriter
from unembed.checkpoint.locate import Checkpoint
from unembed.checkpoint.tensors import stored_tensors
from unembed.model.decoder import Decoder
from unembed.model.experts import ExpertLinear
from unembed.model.layers import Linear
from unembed.model.load import ExpertsSource, WeightSource, load_decoder, projections, readout_vectors


def _load_unless_matrix(source: WeightSource, meta: Tensor) -> Tensor:
    """Give matrices only their shapes and dtypes, since they are read from disk one at a time."""
    return meta.to(source.dtype) if meta.dim() == 2 or isinstance(source, ExpertsSource) else source.read()


def convert(
    writer: cache.EntryWriter,
    checkpoint: Checkpoint,
    ids: list[int],
    lanes: int,
    int8: bool,
    self_draft: bool,
    report: Callable[[float], None],
) -> None:
    """Write a model's prepared copy, calibrated on `ids`, and `report` the fraction that is done as it goes."""
    tensors = stored_tensors(checkpoint.spec, checkpoint.weights, checkpoint.changes)
    with torch.no_grad(), torch.device("cpu"), torch.autocast("cpu", enabled=False):  # whatever the caller has set
        decoder, sources = load_decoder(checkpoint.spec, tensors, _load_unless_matrix)
        # Progress counts the weights read. Quantizing reads a matrix twice, packing once, and a draft head twice more.
        weights, head = sum(weight.numel() for weight in decoder.parameters()), decoder.head.weight.numel()
        total = weights + head
        if int8:
            total += weights + head
        if self_draft:
            total += 2 * (weights + head)
        if int8 or self_draft:
            total += CALIBRATION_COST * weights
        done = 0

        def on_read(cost: int) -> None:
            nonlocal done
            done += cost
            report(min(0.99, done / total))

        reader = WeightReader({decoder.get_parameter(name): source for name, source in sources.items()}, on_read)
        linears = write_programs(writer, decoder, reader, ids, lanes, int8, self_draft)
    lora = {"projections": projections(decoder), "linears": linears}
    writer.write_checked("lora", json.dumps(lora).encode())


def write_programs(
    writer: cache.EntryWriter,
    decoder: Decoder,
    reader: WeightReader,
    ids: list[int],
    lanes: int,
    int8: bool,
    self_draft: bool,
) -> dict[str, dict[str, int]]:
    """Write every program with its weights, calibrated on `ids`, and return each linear layer's index by program."""
    statistics, hidden = calibrate(decoder, reader, ids) if int8 or self_draft else ({}, torch.empty(0))

    def to_int8(layer: Linear | ExpertLinear) -> list[Quantized]:
        return quantize(reader, layer.weight, statistics.get(layer), 8)

    def to_draft(layer: Linear | ExpertLinear) -> list[Quantized]:
        # A draft model is about a third of the stored size, except its head, whose errors go straight into the logits.
        is_wide = layer is decoder.head or (layer.weight.dtype == torch.float32 and not int8)
        return quantize(reader, layer.weight, statistics.get(layer), 8 if is_wide else 5)

    lowering = Lowering(WeightWriter(writer.write, reader, lanes))
    lower = partial(lowering.program, width=decoder.spec.width)
    for name, matrix in {"embed": decoder.embed, "positions": decoder.positions, "head": decoder.head}.items():
        if matrix:
            writer.write_checked(f"{name}_rows", lowering.lookup(matrix.weight))
    writer.write_checked("norm", lower(nn.Sequential(decoder.norm)))
    writer.write_checked("decoder", lower(decoder, quantizer=to_int8 if int8 else None))
    linears = {"decoder": lowering.linears}
    writer.write_checked("head", lower(decoder.unembed(), quantizer=to_int8 if int8 else None))
    if self_draft:
        writer.write_checked("draft", lower(decoder, quantizer=to_draft))
        linears["draft"] = lowering.linears
        draft_head = DraftHead(decoder, reader, hidden)
        statistics.update(draft_head.statistics.items())
        writer.write_checked("draft_head", lower(draft_head, quantizer=to_draft))
    for name, vector in readout_vectors(decoder, reader.chunks(decoder.head.weight)).items():
        writer.write_checked(name, vector.numpy().tobytes())
    writer.manifest |= {
        "lanes": lanes,
        "int8": int8,
        "tied": decoder.spec.tied,
        "page_bytes": 4 * lowering.page.floats,
        "state_bytes": 4 * lowering.state.floats,
        "workspace_bytes": lowering.workspace_bytes,
        "ropes": [
            (rates, rope.amplitude, rope.query_beta, rope.trained_positions)
            for rope, (_, rates) in lowering.ropes.items()
        ],
        "sites": lowering.sites,
    }
    return linears

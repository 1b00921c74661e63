"""Turn a checkpoint into programs and packed weights for the kernels."""

import json
from collections.abc import Callable, Iterator
from functools import partial

import torch
from torch import Tensor, nn

from unembed.backends import cache
from unembed.backends.cpu.building import ModelBuildJob
from unembed.backends.cpu.calibrate import LazyMatrix, measure_inputs
from unembed.backends.cpu.draft_head import DraftHead
from unembed.backends.cpu.lower import Lowering
from unembed.backends.cpu.quantize import Quantized, quantize
from unembed.backends.cpu.storing import Store
from unembed.checkpoint.tensors import stored_tensors
from unembed.model.decoder import Decoder
from unembed.model.layers import Embedding, Linear
from unembed.model.load import meta_decoder, projections, readout_vectors


class _Lookup(nn.Module):
    """Rows of a matrix as it is stored."""

    def __init__(self, weight: nn.Parameter) -> None:
        super().__init__()
        self.lookup = Embedding(*weight.shape)
        self.lookup.weight = weight

    def forward(self, tokens: Tensor) -> Tensor:
        rows: Tensor = self.lookup(tokens)
        return rows


def convert(writer: cache.EntryWriter, order: ModelBuildJob, report: Callable[[float], None]) -> None:
    decoder, by_name = meta_decoder(order.spec, stored_tensors(order.spec, order.weights, order.changes))
    weights = sum(weight.numel() for weight in decoder.parameters())
    progress = BuildProgress(weights, decoder.head.weight.numel(), order.int8, report)
    sources: dict[Tensor, LazyMatrix] = {
        decoder.get_parameter(name): Counted(each, progress) for name, each in by_name.items()
    }
    linears = write_programs(writer, decoder, sources, order.sample, order.lanes, order.int8)
    for_adapters = {"projections": projections(decoder, by_name), "linears": linears}
    writer.write_checked("for_adapters", json.dumps(for_adapters).encode())
    writer.manifest["weights"] = [str(path) for path in order.files]


def write_programs(
    writer: cache.EntryWriter,
    decoder: Decoder,
    sources: dict[Tensor, LazyMatrix],
    sample: list[int],
    lanes: int,
    int8: bool,
) -> dict[str, dict[str, int]]:
    """It returns each linear layer's place in each program. An int8 copy is about as quick as a draft, so has none."""
    inputs, hidden = measure_inputs(decoder, sources, sample)

    def rounded(layer: Linear) -> Quantized:
        if layer.weight not in sources:
            return quantize(layer, lambda: iter([layer.weight]), inputs[layer], 8)
        # A draft is about a third of the stored size, but for the head, whose errors go straight into the logits.
        wide = int8 or layer is decoder.head or layer.weight.dtype == torch.float32
        return quantize(layer, sources[layer.weight].pieces, inputs[layer], 8 if wide else 5)

    lowering = Lowering(Store(writer.write, lambda weight: sources[weight].pieces(), lanes))
    lower = partial(lowering.program, width=decoder.spec.width)
    head = decoder.unembed()
    for name, matrix in {"embed": decoder.embed, "positions": decoder.positions, "head": decoder.head}.items():
        if matrix:
            writer.write_checked(f"{name}_rows", lower(_Lookup(matrix.weight)))
    writer.write_checked("norm", lower(nn.Sequential(decoder.norm)))
    writer.write_checked("decoder", lower(decoder, quantizer=rounded if int8 else None))
    linears = {"decoder": lowering.linears}
    writer.write_checked("head", lower(head, quantizer=rounded if int8 else None))
    if not int8:
        writer.write_checked("draft", lower(decoder, quantizer=rounded))
        linears["draft"] = lowering.linears
        shortlisting = DraftHead(decoder, sources[decoder.head.weight].pieces, hidden)
        inputs |= shortlisting.inputs
        writer.write_checked("draft_head", lower(shortlisting, quantizer=rounded))
    for name, vector in readout_vectors(decoder, sources[decoder.head.weight].pieces()).items():
        writer.write_checked(name, vector.numpy().tobytes())
    writer.manifest |= {
        "lanes": lanes,
        "tied": decoder.spec.tied,
        "page_bytes": 4 * lowering.page.floats,
        "snapshot_bytes": 4 * lowering.snapshot.floats,
        "workspace_bytes": lowering.workspace_bytes,
        "ropes": [(rates, rope.amplitude) for rope, (_, rates) in lowering.ropes.items()],
        "sites": lowering.sites,
    }
    return linears


_CALIBRATION_COST = 3  # of a weight that the sample is run through, against one that is only packed or rounded


class BuildProgress:
    """Every step spends its time on the weights that it reads, so those are counted."""

    def __init__(self, weights: int, head_weights: int, int8: bool, report: Callable[[float], None]) -> None:
        # Rounding reads a matrix twice, and packing once. A draft's head is read twice more.
        self._total = (_CALIBRATION_COST + 2) * weights + (2 * head_weights if int8 else weights + 3 * head_weights)
        self._done = 0
        self._report = report

    def add(self, cost: int) -> None:
        self._done += cost
        self._report(min(0.99, self._done / self._total))


class Counted:
    """A matrix whose reading counts as progress. Only calibration reads one whole."""

    def __init__(self, matrix: LazyMatrix, progress: BuildProgress) -> None:
        self._matrix = matrix
        self._progress = progress

    def read(self) -> Tensor:
        whole = self._matrix.read()
        self._progress.add(_CALIBRATION_COST * whole.numel())
        return whole

    def pieces(self) -> Iterator[Tensor]:
        for piece in self._matrix.pieces():
            yield piece
            self._progress.add(piece.numel())

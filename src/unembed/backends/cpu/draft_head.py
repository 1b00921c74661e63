"""The draft model's head, which estimates all logits at a low rank and computes only the highest in full."""

import torch
from torch import Tensor, nn

from unembed.backends.cpu.calibrate import ActivationStatistics, WeightReader
from unembed.backends.cpu.layout import GROUP_SIZE, round_up
from unembed.backends.cpu.quantize import sample_rows
from unembed.model.decoder import Decoder
from unembed.model.layers import LeafModule, Linear
from unembed.model.load import CHUNK_ROWS

_ROWS_TO_FIT = 8192


class Refine(LeafModule):
    """Replace the highest estimates by the head's own logits. Only the kernels implement this layer."""

    def __init__(self, head: Linear) -> None:
        super().__init__()
        self.head = head


def _linear(weight: Tensor, bias: Tensor) -> Linear:
    layer = Linear(weight.shape[1], len(weight))
    layer.weight, layer.bias = (nn.Parameter(each.float(), requires_grad=False) for each in (weight, bias))
    return layer


def _low_rank_factors(rows: Tensor, hidden: Tensor, rank: int) -> tuple[Tensor, Tensor]:
    """Return matrices (width, rank) and (rank, width) whose product best preserves these hidden states' logits."""
    covariance = (hidden.T @ hidden).double() / len(hidden)
    # The calibration text is short, so the covariance is shrunk halfway towards its diagonal.
    variances = covariance.diagonal()
    root = torch.linalg.cholesky(covariance + (variances + 1e-6 * variances.mean() + 1e-30).diag())
    gram = (rows.T @ rows).nan_to_num(0, 0, 0).double()
    directions = torch.linalg.eigh(root.T @ gram @ root).eigenvectors[:, -rank:]
    return (root @ directions).float(), torch.linalg.solve_triangular(root.T, directions, upper=True).T.float()


class DraftHead(nn.Module):
    """A head that reads a fifth of the bytes. `hidden` holds the final hidden states of the calibration text."""

    def __init__(self, decoder: Decoder, reader: WeightReader, hidden: Tensor) -> None:
        super().__init__()
        vocab, width = decoder.head.weight.shape
        rank = min(width, round_up(max(1, width // 8), GROUP_SIZE))
        hidden = hidden.nan_to_num(0, 0, 0).clamp(-1e6, 1e6)
        head_inputs = ActivationStatistics.of(hidden)
        up, down = _low_rank_factors(
            sample_rows(reader, decoder.head.weight, _ROWS_TO_FIT), hidden - head_inputs.means, rank
        )
        weight, bias = torch.empty(vocab, rank, dtype=torch.float32), torch.empty(vocab, dtype=torch.float32)
        for i, chunk in enumerate(reader.chunks(decoder.head.weight)):
            rows, place = chunk.float(), slice(i * CHUNK_ROWS, (i + 1) * CHUNK_ROWS)
            weight[place] = rows @ up
            bias[place] = rows @ head_inputs.means
        self.reduce = _linear(down, -down @ head_inputs.means)
        self.expand = _linear(weight, bias if decoder.head.bias is None else bias + decoder.head.bias)
        self.refine = Refine(decoder.head)
        self.logit_scale = decoder.logit_scale
        self.statistics = {self.reduce: head_inputs, self.expand: ActivationStatistics.of(self.reduce(hidden))}

    def forward(self, hidden: Tensor) -> Tensor:
        return self.logit_scale(self.refine(self.expand(self.reduce(hidden)), hidden))

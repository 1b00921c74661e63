"""The draft's head. It estimates all logits at a low rank and computes only the highest, from a fifth of the bytes."""

import torch
from torch import Tensor, nn

from unembed.backends.cpu.calibrate import ActivationStatistics
from unembed.backends.cpu.layout import GROUP, round_up
from unembed.backends.cpu.quantize import Pieces, some_rows
from unembed.model.decoder import Decoder
from unembed.model.layers import LeafModule, Linear

_ROWS_TO_FIT = 8192


class Refine(LeafModule):
    """Replaces the highest estimates by the head's own results. Only the kernels have it."""

    def __init__(self, head: Linear) -> None:
        super().__init__()
        self.head = head


def _linear(weight: Tensor, bias: Tensor) -> Linear:
    layer = Linear(weight.shape[1], len(weight))
    layer.weight, layer.bias = (nn.Parameter(each.float(), requires_grad=False) for each in (weight, bias))
    return layer


def _factors(rows: Tensor, hidden: Tensor, rank: int) -> tuple[Tensor, Tensor]:
    """Matrices (width, rank) and (rank, width), whose product keeps the most of the logits of such hidden states."""
    covariance = (hidden.T @ hidden).double() / len(hidden)
    # The sample is short, so half of the trust goes to its variances alone.
    variances = covariance.diagonal()
    root = torch.linalg.cholesky(covariance + (variances + 1e-6 * variances.mean() + 1e-30).diag())
    gram = (rows.T @ rows).nan_to_num(0, 0, 0).double()
    directions = torch.linalg.eigh(root.T @ gram @ root).eigenvectors[:, -rank:]
    return (root @ directions).float(), torch.linalg.solve_triangular(root.T, directions, upper=True).T.float()


class DraftHead(nn.Module):
    """`hidden` are the head's inputs on a sample of text, and `inputs` describes those of the two new layers."""

    def __init__(self, decoder: Decoder, pieces: Pieces, hidden: Tensor) -> None:
        super().__init__()
        vocab, width = decoder.head.weight.shape
        rank = min(width, round_up(max(1, width // 8), GROUP))
        hidden = hidden.nan_to_num(0, 0, 0).clamp(-1e6, 1e6)
        of_head = ActivationStatistics.of(hidden)
        up, down = _factors(some_rows(pieces, vocab, _ROWS_TO_FIT), hidden - of_head.means, rank)
        weight, bias = torch.empty(vocab, rank, dtype=torch.float32), torch.empty(vocab, dtype=torch.float32)
        top = 0
        for piece in pieces():
            rows = piece.float()
            weight[top : top + len(rows)] = rows @ up
            bias[top : top + len(rows)] = rows @ of_head.means
            top += len(rows)
        self.reduce = _linear(down, -down @ of_head.means)
        self.expand = _linear(weight, bias if decoder.head.bias is None else bias + decoder.head.bias)
        self.refine = Refine(decoder.head)
        self.logit_scale = decoder.logit_scale
        self.inputs = {self.reduce: of_head, self.expand: ActivationStatistics.of(self.reduce(hidden))}

    def forward(self, hidden: Tensor) -> Tensor:
        logits: Tensor = self.logit_scale(self.refine(self.expand(self.reduce(hidden)), hidden))
        return logits

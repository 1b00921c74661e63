"""How far preparing a model has got."""

from collections.abc import Callable, Iterator

from torch import Tensor

from unembed.backends.cpu.calibrate import LazyMatrix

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

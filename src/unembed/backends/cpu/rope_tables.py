"""The cosines and sines that RoPE turns by, for each position so far."""

import numpy as np

from unembed.backends.cpu.runtime import address

_FIRST_POSITIONS = 256


class RopeTables:
    """`ropes` has each table's frequencies and amplitude. A row is padded by a vector of this many `lanes`."""

    def __init__(self, ropes: list[tuple[list[float], float]], lanes: int) -> None:
        self._ropes = ropes
        self._lanes = lanes
        self._make(_FIRST_POSITIONS)

    def _make(self, count: int) -> None:
        tables = []
        for frequencies, amplitude in self._ropes:
            angles = (np.arange(count, dtype=np.float32)[:, None] * np.array(frequencies, np.float32)).astype(float)
            tables += [np.cos(angles) * amplitude, np.sin(angles) * amplitude]
        table = np.concatenate([*tables, np.zeros((count, self._lanes))], axis=1, dtype=np.float32)
        self._table, self._operand = table, (address(table), table.shape[1])

    def covering(self, positions: int) -> tuple[int, int]:
        """As an operand of the kernels."""
        if positions > len(self._table):
            self._make(2 * positions)
        return self._operand

"""Types and helpers for the arrays and token lists that pass between packages."""

from typing import Any, Protocol

import numpy as np

type Array = np.ndarray[Any, Any]
type Floats = np.ndarray[Any, np.dtype[np.floating[Any]]]
type Ints = np.ndarray[Any, np.dtype[np.integer[Any]]]
type Mask = np.ndarray[Any, np.dtype[np.bool_]]


class ScoreRow(Protocol):
    """A score for each token: a NumPy array, or a row on a GPU, which `np.asarray` copies to the host."""

    def __len__(self) -> int: ...

    def __getitem__(self, ids: slice, /) -> ScoreRow: ...

    def __array__(self) -> Floats: ...

    def item(self, id: int, /) -> float: ...

    def take(self, ids: Ints, /) -> Floats: ...

    def copy(self) -> ScoreRow: ...


def common_prefix_length[Ids: (list[int], tuple[int, ...], str)](first: Ids, second: Ids) -> int:
    """Return the length of the common prefix. Bisecting with slices is far quicker than a loop over the items."""
    agree = 0
    most = min(len(first), len(second))
    if first[:most] == second[:most]:
        return most
    while most - agree > 1:
        middle = (agree + most) // 2
        if first[agree:middle] == second[agree:middle]:
            agree = middle
        else:
            most = middle
    return agree

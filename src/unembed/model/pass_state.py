"""What a pass knows of earlier passes."""

from collections.abc import Callable
from dataclasses import dataclass

from torch import Tensor

# It is given each site's name and value, and returns the value to go on with.
type Visitor = Callable[[str, Tensor], Tensor]


@dataclass
class PassState:
    """The pass's rows are S sequences of Q new tokens each, which see C positions in all.

    Attention has a cell for each position of each page. Leaves that carry a state along have a slot for each snapshot.
    """

    memory: dict[str, Tensor]  # for each leaf that remembers, by its key: all its cells or slots
    new_cells: Tensor  # (S * Q,) where each row's key and value go
    cells: Tensor  # (S, C) where each position of each sequence is
    snapshots: Tensor  # (S,) the slot that each sequence goes on from
    new_states: dict[int, Tensor]  # for some of the Q new tokens, (S,) the slots for the state after it
    visit: Visitor | None = None

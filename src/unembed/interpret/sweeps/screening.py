"""What the sweeps share that estimate each site's effect, and then run only the likeliest candidates."""

from collections.abc import Callable
from typing import TYPE_CHECKING

import numpy as np

from unembed.arrays import Floats
from unembed.results.interpretability import TargetLogit

if TYPE_CHECKING:
    from torch import Tensor

type Scores = list[Floats]  # an estimate for every site, as an array for each block


def measures(target: TargetLogit) -> list[Callable[[Tensor], Tensor]]:
    """Return the functions of the logits whose changes matter, of which the first is the one to go by."""
    if target.versus_id is None:
        return [lambda logits: logits.log_softmax(0)[target.id], lambda logits: logits[target.id]]
    return [lambda logits: logits[target.id] - logits[target.versus_id]]


def best_by_turns(rankings: list[Scores], count: int) -> list[int]:
    """Let the rankings take turns to name their next highest site, and return the indexes of `count` sites."""
    orders = np.argsort([-np.concatenate(scores) for scores in rankings], kind="stable")
    return list(dict.fromkeys(orders.T.ravel().tolist()))[:count]

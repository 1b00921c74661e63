"""The number that an analysis follows: one token's logit, or its lead over another's."""

from dataclasses import dataclass, field

import numpy as np

from unembed.arrays import Floats
from unembed.backends.base import Backend
from unembed.records import OPTIONAL, Record


@dataclass(slots=True)
class Followed(Record):
    id: int
    token: str
    versus_id: int | None = field(default=None, metadata=OPTIONAL)
    versus: str | None = field(default=None, metadata=OPTIONAL)

    def value(self, logits: Floats) -> float:
        if self.versus_id is None:
            return float(logits[self.id])
        return float(logits[self.id]) - float(logits[self.versus_id])

    def direction(self, backend: Backend) -> Floats:
        """Softmax ignores what is added to every logit, so a lone token is measured against the average one."""
        row = backend.rows("head", [self.id])[0].astype(np.float64)
        rival = backend.vector("mean_head_row") if self.versus_id is None else backend.rows("head", [self.versus_id])[0]
        direction: Floats = row - rival
        return direction

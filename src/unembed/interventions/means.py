"""The mean activations of some prompts, which mean ablation puts in the place of a site's own."""

from collections.abc import Collection

import numpy as np

from unembed.arrays import Floats
from unembed.backends.base import MAX_ROWS
from unembed.engine.engine import Engine
from unembed.engine.requests import ForwardRequest, Work, forward_together
from unembed.errors import SettingError
from unembed.interventions.sites import SiteSlice

type _Key = tuple[str, int | None]  # one of the backend's sites, and a position or None for all


class SiteMeans:
    """Computes means on the unchanged model as they are asked for, and remembers them."""

    def __init__(self, engine: Engine, prompts: list[list[int]]) -> None:
        self._engine = engine
        self._prompts = prompts
        self._known: dict[_Key, Floats] = {}

    def of(self, places: Collection[SiteSlice]) -> list[Floats]:
        """Return each place's mean over every token, or over the prompts that reach its position if it has one."""
        missing = {(place.site, place.position) for place in places} - self._known.keys()
        longest = max(map(len, self._prompts))
        if beyond := [at for _, at in missing if at is not None and not -longest <= at < longest]:
            raise SettingError(f"No prompt of `mean_from` has a position {min(beyond, key=abs)} to take a mean at.")
        if missing:
            self._known |= self._engine.run(self._measure(missing))
        return [self._known[place.site, place.position][place.columns] for place in places]

    def _passes(self) -> list[list[list[int]]]:
        """Group the prompts into about a forward pass each, which bounds the activations that are held at once."""
        groups: list[list[list[int]]] = []
        for ids in self._prompts:
            if not groups or sum(map(len, groups[-1])) + len(ids) > MAX_ROWS:
                groups.append([])
            groups[-1].append(ids)
        return groups

    def _measure(self, keys: set[_Key]) -> Work[dict[_Key, Floats]]:
        sites = tuple({site for site, _ in keys})
        totals = {key: np.zeros(self._engine.backend.sites[key[0]]) for key in keys}
        counts = dict.fromkeys(keys, 0)
        for group in self._passes():
            requests = [ForwardRequest(ids, len(ids), sites, cacheable=False) for ids in group]
            for result in (yield from forward_together(requests)):
                for site, position in keys:
                    rows = result.sites[site]
                    if position is not None:
                        rows = rows[[position] if -len(rows) <= position < len(rows) else []]
                    totals[site, position] += rows.sum(axis=0, dtype=np.float64)
                    counts[site, position] += len(rows)
        return {key: (total / counts[key]).astype(np.float32) for key, total in totals.items()}

"""The routing of a mixture of experts, read from the sites that hold the routers' weights."""

import numpy as np

from unembed.backends.base import Backend
from unembed.checkpoint.spec import ExpertsSpec
from unembed.engine.requests import ForwardRequest, Work, forward
from unembed.errors import InputError
from unembed.results.interpretability import Routing


def experts_of(backend: Backend) -> ExpertsSpec:
    if backend.spec.experts is None:
        raise InputError(
            "This model has no experts. Use a mixture of experts, such as ibm-granite/granite-3.1-1b-a400m-instruct."
        )
    return backend.spec.experts


def routings(experts: ExpertsSpec, ids: list[int], first_position: int) -> Work[list[Routing]]:
    """Return the routing in each block that has experts, at each position from `first_position` on."""
    sites = {block: f"{block}.experts" for block in experts.blocks}
    states = yield from forward(ForwardRequest(ids, len(ids) - first_position, tuple(sites.values())))
    records = []
    for block, site in sites.items():
        for position, weights in enumerate(states.sites[site], first_position):
            largest = np.argsort(-np.abs(weights), kind="stable")[: experts.chosen]
            used = largest[weights[largest] != 0]  # An intervention may leave fewer experts than the router chose.
            records.append(Routing(block, position, used.tolist(), weights[used].tolist()))
    return records

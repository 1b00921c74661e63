import pytest
from support.checkpoints import FAMILIES, reference, save_random
from support.running import RUNTIMES

import unembed

# One family that skips blocks and positions in a sweep, one that can't skip blocks, and one that can't skip positions.
_QUICK = ("llama", "gemma4_text", "qwen3_5_text")
_FAMILIES = [pytest.param(family, marks=() if family in _QUICK else pytest.mark.large) for family in FAMILIES]


@pytest.fixture(scope="session", params=_FAMILIES)
def theirs(request, tmp_path_factory):
    return reference(save_random(tmp_path_factory.mktemp(request.param), request.param))


@pytest.fixture(scope="session", params=RUNTIMES)
def ours(request, theirs, _own_cache):
    return unembed.load(theirs.name_or_path, **request.param)

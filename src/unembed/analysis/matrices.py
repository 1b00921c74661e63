"""The embedding matrices, whole."""

from unembed.arrays import Floats
from unembed.backends.base import Backend, MatrixName
from unembed.engine.requests import Work
from unembed.errors import InputError

_MATRICES: dict[str, MatrixName] = {"input": "embed", "output": "head", "positions": "positions"}


def embedding_matrix(backend: Backend, kind: str) -> Work[Floats]:
    """It asks nothing of the engine, but only work may use the back end."""
    spec = backend.spec
    if not isinstance(kind, str) or kind not in _MATRICES:
        raise InputError(f"The kinds of embedding are {', '.join(_MATRICES)}, not {kind!r}.")
    if kind == "positions" and not spec.learned_positions:
        raise InputError("This model has no embedding of positions: it rotates its queries and keys instead.")
    yield from ()
    count = spec.max_positions if kind == "positions" else spec.vocab
    return backend.rows(_MATRICES[kind], list(range(count)))

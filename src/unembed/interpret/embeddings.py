"""The embedding matrices, and a token's nearest neighbours in the output embedding."""

from numbers import Integral

import numpy as np

from unembed.arrays import Floats
from unembed.backends.base import Backend, MatrixName
from unembed.decoding.distribution import Distribution
from unembed.decoding.top_k import TopK
from unembed.engine.requests import Work, next_logits
from unembed.errors import InputError
from unembed.loaded_model import LoadedModel
from unembed.prompts import EncodedPrompt, check_text
from unembed.results.vocabulary import Neighbor, Similarity
from unembed.text.tokenizer import Tokenizer

_CHUNK_ROWS = 256  # the embedding rows that are held in float32 at a time


def single_token_id(token: object, tokenizer: Tokenizer) -> int:
    """Return the id of a token that is given by its id or its text, and reject text that isn't one token."""
    if isinstance(token, Integral) and not isinstance(token, bool):
        if not 0 <= int(token) < tokenizer.size:
            raise InputError(f"No token has the id {token}: this model's ids run from 0 to {tokenizer.size - 1}.")
        return int(token)
    text = check_text(token, "token")
    ids = tokenizer.encode_continuation(text)
    if len(ids) == 1 and ids[0] != tokenizer.unknown_id:
        return ids[0]
    if not ids or tokenizer.unknown_id in ids:
        raise InputError(f"This model has no token for {text[:40]!r}.")
    pieces = ", ".join(repr(tokenizer.piece(piece).text) for piece in ids[:6])
    spaced = f" {text}"
    remedy = f"{spaced!r}, with its space, is one" if len(tokenizer.encode_continuation(spaced)) == 1 else "give one"
    raise InputError(f"{text[:40]!r} is {len(ids)} tokens ({pieces}); {remedy}.")


def similar(model: LoadedModel, token: int, top: int, context: EncodedPrompt | None) -> Work[Similarity]:
    """Find the `top` tokens (0 for all) nearest to `token` by cosine, and how likely each is after any `context`."""
    backend, tokenizer = model.backend, model.tokenizer
    own = backend.rows("head", [token])[0]
    dots = np.empty(tokenizer.size, np.float32)
    squares = np.empty(tokenizer.size, np.float32)
    for start in range(0, tokenizer.size, _CHUNK_ROWS):
        stop = min(tokenizer.size, start + _CHUNK_ROWS)
        rows = backend.rows("head", list(range(start, stop)))
        dots[start:stop] = rows @ own
        squares[start:stop] = np.vecdot(rows, rows)
    tiny = np.finfo(np.float32).tiny  # for rows of zeros
    cosines = (dots / np.maximum(np.sqrt(squares) * np.sqrt(squares[token]), tiny)).clip(-1, 1)
    rises = dots / max(dots[token], tiny)
    distribution = Distribution((yield from next_logits(context.ids)), tokenizer) if context else None

    def neighbor(other: int) -> Neighbor:
        near = Neighbor(other, *tokenizer.piece(other), float(cosines[other]), float(rises[other]))
        if distribution:
            near.logit = float(distribution.logits[other])
            near.rank = distribution.rank(other)
            near.prob = distribution.candidate(other).prob
        return near

    count = top or tokenizer.size
    nearest = [other for other in TopK(cosines).best_first(count + 1).tolist() if other != token][:count]
    return Similarity(
        *model.origin,
        itself=neighbor(token),
        neighbors=[neighbor(other) for other in nearest],
        mean_cosine=float(cosines.mean()),
        tied=backend.spec.tied,
        context=context.added_bos + context.text if context else None,
    )


_MATRICES: dict[str, MatrixName] = {"input": "embed", "output": "head", "positions": "positions"}


def embedding_matrix(backend: Backend, kind: str) -> Work[Floats]:
    """Copy an embedding matrix. This is a generator because only the engine's jobs may use the backend."""
    spec = backend.spec
    if not isinstance(kind, str) or kind not in _MATRICES:
        raise InputError(f"The kinds of embedding are {', '.join(_MATRICES)}, not {kind!r}.")
    if kind == "positions" and not spec.learned_positions:
        raise InputError("This model has no embedding of positions: it uses rotary embeddings (RoPE) instead.")
    yield from ()
    count = spec.max_positions if kind == "positions" else spec.vocab
    return backend.rows(_MATRICES[kind], list(range(count)))

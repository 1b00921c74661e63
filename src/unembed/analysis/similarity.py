"""The tokens whose rows of the output embedding point the same way as one token's."""

from dataclasses import dataclass, field
from numbers import Integral

import numpy as np

from unembed.backends.base import Backend
from unembed.decoding.distribution import Distribution
from unembed.decoding.ranked import Ranked
from unembed.engine.requests import Work, next_logits
from unembed.errors import InputError
from unembed.records import OPTIONAL, Origin, Record
from unembed.results import Result
from unembed.text.prompts import Encoded, check_text
from unembed.text.tokenizer import Tokenizer

_ROWS_AT_ONCE = 256


@dataclass(slots=True)
class Neighbor(Record):
    id: int
    token: str
    bytes: bytes
    cosine: float
    rise: float  # of its logit, when the hidden state moves along the token's row until that one's has risen by 1
    # After the context, if there is one:
    logit: float | None = field(default=None, metadata=OPTIONAL)
    rank: int | None = field(default=None, metadata=OPTIONAL)
    prob: float | None = field(default=None, metadata=OPTIONAL)


@dataclass(slots=True, repr=False)
class Similarity(Result):
    model: str
    quantize: str
    itself: Neighbor
    neighbors: list[Neighbor]
    mean_cosine: float  # over all tokens, which is far from 0 where the rows share a direction
    tied: bool
    context: str | None = field(default=None, metadata=OPTIONAL)


def one_token(token: object, tokenizer: Tokenizer) -> int:
    """From its id or its text."""
    if isinstance(token, Integral) and not isinstance(token, bool):
        if not 0 <= int(token) < tokenizer.size:
            raise InputError(f"No token has the id {token}: this model's run from 0 to {tokenizer.size - 1}.")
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


def similar(
    backend: Backend, tokenizer: Tokenizer, origin: Origin, token: int, top: int, context: Encoded | None
) -> Work[Similarity]:
    """`top` is how many, and 0 is all."""
    own = backend.rows("head", [token])[0]
    dots = np.empty(tokenizer.size, np.float32)
    squares = np.empty(tokenizer.size, np.float32)
    for start in range(0, tokenizer.size, _ROWS_AT_ONCE):
        stop = min(tokenizer.size, start + _ROWS_AT_ONCE)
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
    nearest = [other for other in Ranked(cosines).best_first(count + 1).tolist() if other != token][:count]
    return Similarity(
        *origin,
        itself=neighbor(token),
        neighbors=[neighbor(other) for other in nearest],
        mean_cosine=float(cosines.mean()),
        tied=backend.spec.tied,
        context=context.added_start + context.text if context else None,
    )

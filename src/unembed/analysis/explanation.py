"""The arithmetic between the final hidden state and one token's probability, with a prompt's real numbers."""

import math
from dataclasses import dataclass

import numpy as np

from unembed.arrays import Floats
from unembed.backends.base import Backend
from unembed.decoding.distribution import Candidate, Distribution
from unembed.text.tokenizer import Tokenizer


@dataclass(slots=True)
class Product(Candidate):
    """logit = |h| × |e| × cosine, and prob = exp / the explanation's exp_sum."""

    rank: int
    embedding_norm: float
    cosine: float
    logit: float
    exp: float  # e ** (logit - max_logit)


@dataclass(slots=True)
class Part:
    name: str  # embedding, attention, mlp, or bias for the final norm's
    layer: int | None
    logit: float


@dataclass(slots=True)
class Attribution:
    id: int
    token: str
    logit: float
    parts: list[Part]


@dataclass(slots=True)
class Explanation:
    hidden: list[float]
    hidden_norm: float
    projection_shape: tuple[int, int]
    tied: bool
    max_logit: float
    exp_sum: float
    products: list[Product]
    input_token: Product
    input_rank_before_blocks: int
    attributions: list[Attribution]


def residuals(parts: Floats) -> Floats:
    """The residual stream after the embedding and after each block, added up in the decoder's own order."""
    return np.cumsum(parts, axis=-2)[..., ::2, :]


def _split_logit(backend: Backend, parts: Floats, row: Floats) -> list[Part]:
    """The final norm is linear once its divisor is fixed at the real one, so each part has its own share."""
    weight, bias = backend.final_norm()
    terms = parts.astype(np.float64)
    if backend.spec.layer_norm:
        terms = terms - terms.mean(axis=1, keepdims=True)
    divisor = math.sqrt(np.mean(terms.sum(axis=0) ** 2) + backend.spec.eps)
    shares = (terms @ (row * weight) / divisor).tolist()
    split = [Part("embedding", 0, shares[0])]
    split += [Part("mlp" if i % 2 else "attention", i // 2 + 1, share) for i, share in enumerate(shares[1:])]
    return split + [Part("bias", None, float(row @ bias))] * backend.spec.layer_norm


def explain(
    backend: Backend, tokenizer: Tokenizer, parts: Floats, last_token: int, shown: list[int], followed: list[int]
) -> Explanation:
    """`parts` are the last position's. The tokens in `shown` get a product, and those in `followed` an attribution."""
    states = backend.normalize(residuals(parts)[[0, -1]])
    before_blocks, model = (Distribution(logits, tokenizer) for logits in backend.project(states))
    hidden = states[1].astype(np.float64)
    hidden_norm, peak = float(np.linalg.norm(hidden)), float(model.logits.max())

    def row(token: int) -> Floats:
        return np.asarray(backend.head_rows([token])[0], np.float64)

    def product(token: int) -> Product:
        found, logit, norm = model.candidate(token), float(model.logits[token]), float(np.linalg.norm(row(token)))
        cosine = float(row(token) @ hidden) / (norm * hidden_norm or 1.0)
        exp = math.exp(logit - peak)
        return Product(token, found.token, found.bytes, found.logprob, model.rank(token), norm, cosine, logit, exp)

    return Explanation(
        hidden=hidden.tolist(),
        hidden_norm=hidden_norm,
        projection_shape=(backend.spec.vocab, backend.spec.width),
        tied=backend.spec.tied,
        max_logit=peak,
        exp_sum=math.exp(model.log_total - peak),
        products=[product(token) for token in dict.fromkeys(shown + followed)],
        input_token=product(last_token),
        input_rank_before_blocks=before_blocks.rank(last_token),
        attributions=[
            Attribution(i, tokenizer.piece(i)[0], float(model.logits[i]), _split_logit(backend, parts, row(i)))
            for i in dict.fromkeys(followed)
        ],
    )

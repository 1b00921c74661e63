"""The arithmetic between the final hidden state and one token's probability, with a prompt's real numbers."""

import math

import numpy as np

from unembed.backends.edits import Edit
from unembed.decoding.distribution import Distribution
from unembed.engine.requests import ForwardRequest, Work, forward, project
from unembed.interpret.attribution import attribute_blocks, component_sites
from unembed.interventions.sites import stream_sites
from unembed.loaded_model import LoadedModel
from unembed.results.interpretability import Explanation, Product, TargetLogit


def explain(
    model: LoadedModel, ids: list[int], edits: tuple[Edit, ...], shown: list[int], targets: list[TargetLogit]
) -> Work[Explanation]:
    """Explain the last position. Tokens in `shown` get a dot product, and `targets` get an attribution too."""
    backend, tokenizer = model.backend, model.tokenizer
    sites = *stream_sites(backend), *component_sites(backend)
    states = yield from forward(ForwardRequest(ids, sites=sites, edits=edits))
    values = {site: rows[0] for site, rows in states.sites.items()}
    edits = tuple(edit for edit in edits if edit.reaches(len(ids) - 1))
    logits = yield from project(np.concatenate([backend.normalize(states.sites["embed"]), states.hidden]))
    before_blocks, output = (Distribution(row, tokenizer) for row in logits)
    hidden = states.hidden[0].astype(np.float64)
    hidden_norm = float(np.linalg.norm(hidden))
    peak = output.ranked.peak

    def product(token: int) -> Product:
        row = backend.rows("head", [token])[0].astype(np.float64)
        logit = float(output.logits[token])
        norm = float(np.linalg.norm(row))
        cosine = float(row @ hidden) / (norm * hidden_norm or 1.0)
        candidate = token, *tokenizer.piece(token), output.logprob(token)
        bias = float(backend.vector("head_bias")[token]) if backend.spec.head_bias else None
        return Product(*candidate, output.rank(token), norm, cosine, logit, math.exp(logit - peak), row.tolist(), bias)

    return Explanation(
        hidden=hidden.tolist(),
        hidden_norm=hidden_norm,
        projection_shape=(backend.spec.vocab, backend.spec.width),
        tied=backend.spec.tied,
        max_logit=peak,
        exp_sum=math.exp(output.log_total - peak),
        products=[product(token) for token in dict.fromkeys(shown + [each.id for each in targets])],
        input_token=product(ids[-1]),
        input_rank_before_blocks=before_blocks.rank(ids[-1]),
        attributions=[attribute_blocks(backend, values, edits, each, each.value(output.logits)) for each in targets],
        logit_scale=None if backend.spec.logit_scale == 1 else backend.spec.logit_scale,
        logit_cap=backend.spec.logit_cap or None,
    )

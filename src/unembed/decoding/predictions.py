"""The Prediction records that describe tokens at one position."""

import math
from dataclasses import dataclass

from unembed.decoding.distribution import Distribution
from unembed.decoding.sampler import SamplingDistribution, gumbel
from unembed.results.candidates import Contender, Prediction


@dataclass
class Predictor:
    """Describe tokens under the model's distribution and, if they are given, two others."""

    distribution: Distribution
    sampling: SamplingDistribution | None = None  # This is the distribution after the sampler.
    before: Distribution | None = None  # This is the distribution without interventions.

    def of(self, token: int, rank: int | None = None) -> Prediction:
        candidate = self.distribution.candidate(token)
        logit = float(self.distribution.logits[token])
        rank = rank or self.distribution.rank(token)
        prediction = Prediction(token, candidate.token, candidate.bytes, candidate.logprob, logit, rank)
        if self.sampling:
            prediction.sample_prob = math.exp(self.sampling.logprob(token))
            prediction.tempered_prob = self.sampling.tempered(token) if self.sampling.tempering else None
            prediction.cut_by = self.sampling.cut_by(token)
        if self.before:
            prediction.prob_before = math.exp(self.before.logprob(token))
            prediction.rank_before = self.before.rank(token)
        return prediction

    def top(self, count: int) -> list[Prediction]:
        return [self.of(token, rank) for rank, token in enumerate(self.distribution.top_ids(count), 1)]

    def contenders(self, seed: int, position: int, count: int) -> list[Contender]:
        """Return the token that the sampler draws with this seed at this position, and then its runners-up."""
        assert self.sampling
        ids, logprobs = self.sampling.ids, self.sampling.logprobs
        noise = gumbel(seed, position, ids)
        contenders = []
        for i in (-(logprobs + noise)).argsort(kind="stable")[:count]:
            token = self.distribution.candidate(int(ids[i]))
            contenders.append(
                Contender(token.id, token.token, token.bytes, token.logprob, logprobs.item(i), noise.item(i))
            )
        return contenders

    def displaced(self, count: int) -> list[Prediction]:
        """Return the tokens that interventions have pushed out of the top `count`."""
        staying = set(self.distribution.top_ids(count))
        return [self.of(token) for token in self.before.top_ids(count) if token not in staying] if self.before else []

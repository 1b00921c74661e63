"""A candidate with its place in a distribution."""

import math
from dataclasses import dataclass

from unembed.decoding.distribution import Distribution
from unembed.decoding.sampler import SamplingDistribution
from unembed.results.candidates import Prediction


@dataclass
class Predictor:
    distribution: Distribution
    shaped: SamplingDistribution | None = None  # what the sampler makes of it
    before: Distribution | None = None  # what it would be without interventions

    def of(self, token: int, rank: int | None = None) -> Prediction:
        candidate = self.distribution.candidate(token)
        logit = float(self.distribution.logits[token])
        rank = rank or self.distribution.rank(token)
        prediction = Prediction(token, candidate.token, candidate.bytes, candidate.logprob, logit, rank)
        if self.shaped:
            prediction.sample_prob = math.exp(self.shaped.logprob(token))
            prediction.tempered_prob = self.shaped.tempered(token) if self.shaped.tempering else None
            prediction.cut_by = self.shaped.cut_by(token)
        if self.before:
            prediction.prob_before = math.exp(self.before.logprob(token))
            prediction.rank_before = self.before.rank(token)
        return prediction

    def top(self, count: int) -> list[Prediction]:
        return [self.of(token, rank) for rank, token in enumerate(self.distribution.top_ids(count), 1)]

    def displaced(self, count: int) -> list[Prediction]:
        """The tokens that interventions have pushed out of the top."""
        staying = set(self.distribution.top_ids(count))
        return [self.of(token) for token in self.before.top_ids(count) if token not in staying] if self.before else []

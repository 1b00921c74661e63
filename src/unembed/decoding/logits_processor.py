"""The logits processor, which generating, speculating, inspecting and exploring all share."""

import math
from typing import Protocol

import numpy as np

from unembed.arrays import Mask
from unembed.decoding.constraints.choices import ChoiceConstraint
from unembed.decoding.sampler import Sampler, SamplingDistribution
from unembed.decoding.top_k import TopK
from unembed.prompts import EncodedPrompt
from unembed.settings.call import Settings
from unembed.text.tokenizer import Tokenizer


class Constraint(Protocol):
    """The interface of constrained decoding."""

    strips_space: bool  # If so, the first token may begin with a space that isn't part of the text.

    def allowed(self, generated: list[int]) -> Mask | None:
        """Return the mask of tokens that may follow, or None if the text is complete and nothing can."""


def _constraint(settings: Settings, prompt: EncodedPrompt, tokenizer: Tokenizer) -> Constraint | None:
    if settings.choice:
        return ChoiceConstraint(settings.choice, prompt, tokenizer)
    if settings.constraints:
        from unembed.decoding.constraints.grammar import GrammarConstraint

        return GrammarConstraint(settings, prompt, tokenizer)
    return None


class LogitsProcessor:
    """Apply one prompt's constraint and sampler to logits, and decide where its text ends.

    Every `tokens` parameter is the whole text so far, including the prompt.
    """

    def __init__(self, prompt: EncodedPrompt, settings: Settings, tokenizer: Tokenizer) -> None:
        self.prompt = prompt
        self.settings = settings
        self.tokenizer = tokenizer
        self.constraint = _constraint(settings, prompt, tokenizer)
        self.strips_space = self.constraint.strips_space if self.constraint else prompt.strips_space
        self._sampler = Sampler(settings, tokenizer, len(prompt.ids))

    def is_end(self, token: int) -> bool:
        return token in self.prompt.end_ids and not self.settings.ignore_eos

    def is_over(self, tokens: list[int]) -> bool:
        """Return whether the text has ended, with an end-of-text token or by completing the constraint."""
        start = len(self.prompt.ids)
        if len(tokens) > start and self.is_end(tokens[-1]):
            return True
        return self.constraint is not None and self.constraint.allowed(tokens[start:]) is None

    def allowed(self, tokens: list[int]) -> Mask | None:
        """Return the mask of tokens that may follow a text that isn't over, or None if any token may."""
        start = len(self.prompt.ids)
        if self.constraint and len(tokens) >= start:
            return self.constraint.allowed(tokens[start:])
        if self.prompt.requires_space and len(tokens) == start:
            allowed = np.zeros(self.tokenizer.size, bool)
            allowed[self.tokenizer.token_bytes.space_ids] = True
            return allowed
        return None

    def process(self, logits: TopK, tokens: list[int]) -> SamplingDistribution:
        """Return the distribution that the next token is sampled from, which is empty once a constraint is complete."""
        if self.constraint and len(tokens) >= len(self.prompt.ids) and self.is_over(tokens):
            size = self.tokenizer.size
            return SamplingDistribution(
                np.zeros(0, int), np.zeros(0), np.full(size, -math.inf), allowed=np.zeros(size, bool)
            )
        return self._sampler.process(logits, tokens, self.allowed(tokens))

"""The logits processor, which generating, speculating, inspecting and exploring all share."""

import math

import numpy as np

from unembed.arrays import Mask
from unembed.decoding.constraints.base import ANY_TOKEN, Constraint, FreeText
from unembed.decoding.sampler import Sampler, SamplingDistribution
from unembed.decoding.top_k import TopK
from unembed.prompts import EncodedPrompt
from unembed.settings.call import Settings
from unembed.text.tokenizer import Tokenizer


def _text_constraint(settings: Settings, prompt: EncodedPrompt, tokenizer: Tokenizer) -> Constraint | None:
    if settings.choice:
        from unembed.decoding.constraints.choices import ChoiceConstraint

        return ChoiceConstraint(settings.choice, prompt, tokenizer)
    if settings.constraints:
        from unembed.decoding.constraints.grammar import GrammarConstraint

        return GrammarConstraint.of(settings, prompt, tokenizer)
    return None


class LogitsProcessor:
    """Apply one prompt's constraint and sampler to logits, and decide where its text ends.

    Every `tokens` parameter is the whole text so far, including the prompt.
    """

    def __init__(self, prompt: EncodedPrompt, settings: Settings, tokenizer: Tokenizer) -> None:
        self.prompt = prompt
        self.settings = settings
        self.tokenizer = tokenizer
        self.text_constraint = constraint = _text_constraint(settings, prompt, tokenizer)
        free = FreeText(prompt.strips_space)
        if prompt.answer_format.calls:
            from unembed.decoding.constraints.tool_calls import ToolCallConstraint

            constraint = ToolCallConstraint(constraint or free, settings, prompt, tokenizer)
        self._thinking = None
        if prompt.answer_format.thinking and (constraint or settings.think_tokens is not None):
            from unembed.decoding.constraints.thinking import ThinkingConstraint

            constraint = self._thinking = ThinkingConstraint(constraint or free, settings, prompt, tokenizer)
        self.constraint = constraint  # This covers any thinking and tool calls too.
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
        mask = self.constraint.allowed(tokens[start:]) if self.constraint and len(tokens) >= start else ANY_TOKEN
        if mask is not ANY_TOKEN:
            return mask
        if self.prompt.requires_space and len(tokens) == start:
            allowed = np.zeros(self.tokenizer.size, bool)
            allowed[self.tokenizer.token_bytes.space_ids] = True
            return allowed
        return None

    def is_at_answer(self, tokens: list[int]) -> bool:
        """Return whether the next token could be the first of the answer, which comes after any thinking."""
        generated = tokens[len(self.prompt.ids) :]
        return len(generated) == (self._thinking.answer_start(generated) if self._thinking else 0)

    def process(self, logits: TopK, tokens: list[int]) -> SamplingDistribution:
        """Return the distribution that the next token is sampled from, which is empty once a constraint is complete."""
        if self.constraint and len(tokens) >= len(self.prompt.ids) and self.is_over(tokens):
            size = self.tokenizer.size
            return SamplingDistribution(
                np.zeros(0, int), np.zeros(0), np.full(size, -math.inf), allowed=np.zeros(size, bool)
            )
        return self._sampler.process(logits, tokens, self._without_unwanted_markers(logits, tokens))

    def _without_unwanted_markers(self, logits: TopK, tokens: list[int]) -> Mask | None:
        """Return the allowed tokens, less the start of a call or of thinking if the model would rather write text.

        A constraint rules out most ways to start a text, so a call would otherwise win however unlikely it was.
        """
        allowed, text = self.allowed(tokens), self.text_constraint
        if allowed is None or text is None or text is self.constraint or len(tokens) < len(self.prompt.ids):
            return allowed
        if not self.is_at_answer(tokens) or allowed[logits.first(len(allowed)).best_first(1)[0]]:
            return allowed
        starts = text.allowed([])
        return allowed if starts is None or self.settings.call_rules.is_required else starts

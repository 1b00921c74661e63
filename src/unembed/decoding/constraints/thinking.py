"""Let a model think freely, within any budget, and then hand its answer to another constraint."""

import numpy as np

from unembed.arrays import Mask
from unembed.decoding.constraints.base import ANY_TOKEN, Constraint
from unembed.decoding.constraints.markers import Marker, TokenText, marker_or_text, only, spell
from unembed.prompts import EncodedPrompt
from unembed.settings.call import Settings
from unembed.text.tokenizer import Tokenizer


class ThinkingConstraint:
    """The Constraint for an answer that may start with thinking. What follows the thinking must obey `answer`."""

    def __init__(self, answer: Constraint, settings: Settings, prompt: EncodedPrompt, tokenizer: Tokenizer) -> None:
        markers = prompt.answer_format.thinking
        assert markers
        self.strips_space = answer.strips_space
        self._answer = answer
        self._tokenizer = tokenizer
        self._text = TokenText(tokenizer)
        self._budget = settings.think_tokens
        opening = "" if prompt.answer_format.starts_in_thinking else markers.opening
        self._opening = Marker(opening.encode(), (opening and opening + markers.after_opening).encode())
        self._closing = Marker(markers.closing.encode(), (markers.closing + markers.after_closing).encode())
        self._forced_ending = markers.before_closing.encode() + self._closing.text
        self._while_thinking = ANY_TOKEN
        if settings.constraints or settings.call_rules.is_required:  # The answer can't be left out.
            self._while_thinking = np.logical_not(only(tokenizer, prompt.end_ids))

    def _force(self, data: bytes) -> Mask:
        return only(self._tokenizer, spell(self._tokenizer, data)[:1])

    def _thinking_start(self, data: bytearray) -> int | None:
        """Return the offset at which the opening marker starts, or None if the text doesn't start with it."""
        start = len(data) - len(data.lstrip()) if self._opening.trigger else 0
        return start if data.startswith(self._opening.trigger, start) else None

    def answer_start(self, generated: list[int]) -> int | None:
        """Return how many of the tokens come before the answer, or None if the thinking hasn't ended."""
        data = self._text.update(generated)
        if self._thinking_start(data) is None:
            return 0
        closing = data.find(self._closing.text)
        return None if closing < 0 else self._text.count(closing + len(self._closing.text))

    def allowed(self, generated: list[int]) -> Mask | None:
        if count := self.answer_start(generated):
            return self._answer.allowed(generated[count:])
        data = self._text.update(generated)
        start = self._thinking_start(data)
        if start is None:
            return marker_or_text([self._opening], self._answer, generated, data, self._tokenizer)
        if len(data) - start < len(self._opening.text):
            return self._force(self._opening.text[len(data) - start :])
        if (closing := data.find(self._closing.trigger)) >= 0:
            return self._force(self._closing.text[len(data) - closing :])
        if self._budget is not None:
            limit = self._text.count(start + len(self._opening.text)) + self._budget
            if len(generated) >= limit:
                return self._force(self._forced_ending[len(data) - self._text.offsets[limit] :])
        return self._closing.guard(self._while_thinking, data, self._tokenizer)

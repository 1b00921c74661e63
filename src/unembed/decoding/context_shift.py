"""Context shift, which picks the tokens that a model still sees once a text has outgrown its context."""

from dataclasses import dataclass

from unembed.decoding.logits_processor import LogitsProcessor


@dataclass(frozen=True)
class ContextShift:
    """A window of `size` tokens. It shifts by half its size at a time, since each shift needs a new prefill."""

    size: int
    kept: int  # This many tokens always stay at the start, because models expect their BOS token there.

    @classmethod
    def of(cls, processor: LogitsProcessor, size: int) -> ContextShift:
        has_bos = processor.settings.slide and processor.prompt.ids[0] in processor.tokenizer.special_ids
        return cls(size, kept=1 if has_bos and size > 1 else 0)

    def _dropped(self, length: int) -> int:
        stride = max(1, (self.size - self.kept) // 2)
        return -(-max(0, length - self.size) // stride) * stride

    def window(self, tokens: list[int]) -> list[int]:
        """Return a copy of the tokens that the model sees."""
        dropped = self._dropped(len(tokens))
        return tokens[: self.kept] + tokens[self.kept + dropped :] if dropped else list(tokens)

    def next_shift(self, length: int) -> int:
        """Return the length to which a text of `length` tokens can grow before the window shifts again."""
        return self._dropped(length) + self.size

"""What a model reads of a text that has outgrown its context."""

from dataclasses import dataclass

from unembed.decoding.logits_processor import LogitsProcessor


@dataclass(frozen=True)
class ContextShift:
    """The window moves by half of itself, since each move means reading it again. The length decides where it is."""

    size: int
    kept: int  # tokens at the start that always stay, as models expect their start token to

    @classmethod
    def of(cls, rules: LogitsProcessor, size: int) -> ContextShift:
        has_start = rules.settings.slide and rules.prompt.ids[0] in rules.tokenizer.special_ids
        return cls(size, kept=1 if has_start and size > 1 else 0)

    def _forgotten(self, length: int) -> int:
        stride = max(1, (self.size - self.kept) // 2)
        return -(-max(0, length - self.size) // stride) * stride

    def window(self, tokens: list[int]) -> list[int]:
        forgotten = self._forgotten(len(tokens))
        return tokens[: self.kept] + tokens[self.kept + forgotten :] if forgotten else list(tokens)

    def next_move(self, length: int) -> int:
        """The greatest length that the window for this one holds."""
        return self._forgotten(length) + self.size

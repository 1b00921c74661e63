"""Hold an answer's tool calls to their schemas, from the moment that the first one begins."""

from functools import cached_property

from unembed.arrays import Mask
from unembed.decoding.constraints.base import ANY_TOKEN, Constraint
from unembed.decoding.constraints.markers import Marker, TokenText, marker_or_text, spell
from unembed.prompts import EncodedPrompt
from unembed.settings.call import Settings
from unembed.text.tokenizer import Tokenizer


class ToolCallConstraint:
    """The Constraint for an answer that has tools. The answer is calls, or else it obeys `text`.

    Until a call begins, this only looks for its marker, so tools that go unused cost no grammar and no mask.
    """

    def __init__(self, text: Constraint, settings: Settings, prompt: EncodedPrompt, tokenizer: Tokenizer) -> None:
        assert prompt.answer_format.calls
        self.strips_space = text.strips_space
        self._syntax = syntax = prompt.answer_format.calls
        self._rules = rules = settings.call_rules
        self._other = text
        self._prompt = prompt._replace(requires_space=False, strips_space=False)
        self._tokenizer = tokenizer
        self._text = TokenText(tokenizer)
        self._may_follow_text = syntax.may_follow_text(bool(settings.constraints))
        triggers = syntax.triggers([each["name"] for each in rules.functions], bool(settings.constraints))
        self._markers = [Marker(trigger.encode(), whole.encode()) for trigger, whole in triggers.items()]
        if not rules.functions:  # The marker is forbidden, if that takes nothing from the text.
            self._markers = [Marker(each.trigger, b"") for each in self._markers if self._may_follow_text]
        if rules.is_required or any(each.get("strict") for each in rules.functions):
            _ = self._calls  # A schema that can't be enforced is rejected now.

    @cached_property
    def _calls(self) -> Constraint:
        from unembed.decoding.constraints.call_grammar import calls_grammar
        from unembed.decoding.constraints.grammar import GrammarConstraint

        grammar = calls_grammar(self._syntax, self._rules)
        return GrammarConstraint(grammar, "tools' schema", self._prompt, self._tokenizer)

    def allowed(self, generated: list[int]) -> Mask | None:
        if self._rules.is_required:
            return self._calls.allowed(generated)
        data = self._text.update(generated)
        begun = [(start, len(each.trigger)) for each in self._markers if (start := data.find(each.trigger)) >= 0]
        start, length = min(begun, default=(0, 0))
        if length and self._rules.functions and (self._may_follow_text or not data[:start].strip()):
            # The marker's first token may have other text in it too, so the grammar gets the marker in other tokens.
            count = self._text.count(start + length)
            marker = spell(self._tokenizer, bytes(data[start : self._text.offsets[count]]))
            return self._calls.allowed(marker + generated[count:])
        if not self._may_follow_text:
            return marker_or_text(self._markers, self._other, generated, data, self._tokenizer)
        mask = ANY_TOKEN
        for each in self._markers:
            mask = each.guard(mask, data, self._tokenizer)
        return mask

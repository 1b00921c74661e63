"""Split an answer, as it streams, into its reasoning, its text and its tool calls."""

import hashlib
import json
import re

from unembed.chat.answer_format import AnswerFormat, CallSyntax, Delta, JsonArguments, ThinkingMarkers
from unembed.chat.call_parser import ArgumentParser
from unembed.chat.scanner import Parsing, Scanner
from unembed.results.generation import Part
from unembed.results.tool_calls import ToolCall, ToolCallDelta
from unembed.settings.call import Settings
from unembed.settings.tools import NAME_CHARACTER

_SPACE = re.compile(r"\s*")
_NAME = re.compile(f"{NAME_CHARACTER}*")
_ID_LENGTH = 9  # Mistral's templates accept no other length.


class AnswerParser:
    """Parse one answer. The ids of its calls are made from `id_seed`, so that a repeated answer repeats them too."""

    def __init__(self, form: AnswerFormat, settings: Settings, id_seed: str) -> None:
        self.calls: list[ToolCall] = []  # These are complete.
        self._form = form
        self._functions = {each["name"]: each for each in settings.call_rules.functions} if form.calls else {}
        self._is_constrained = bool(settings.constraints)
        self._id_seed = id_seed
        self._scanner = Scanner()
        self._part: Part | None = None
        self._delta = Delta()
        self._parsing = self._answer()

    def push(self, text: str, final: bool = False) -> Delta:
        """Add the next piece of the answer. What may be the start of a marker is held back, unless this is `final`."""
        delta = self._delta = Delta(part=self._part)
        self._scanner.unread += text
        self._scanner.is_final = final and self._part != "tool_call"
        next(self._parsing)
        if delta.text and not (delta.reasoning or delta.tool_calls):
            delta.part = None
        return delta

    def _enter(self, part: Part | None) -> None:
        self._part = part
        self._delta.part = part or self._delta.part

    def _add_text(self, text: str) -> None:
        self._delta.text += text

    def _add_reasoning(self, text: str) -> None:
        self._delta.reasoning += text

    def _answer(self) -> Parsing[None]:
        scanner, (thinking, starts_in_thinking, syntax) = self._scanner, self._form
        if thinking and (starts_in_thinking or (yield from scanner.ahead([thinking.opening], past_space=True))):
            yield from self._thinking(thinking)
        if syntax and self._functions:
            triggers = syntax.triggers(list(self._functions), self._is_constrained)
            if syntax.may_follow_text(self._is_constrained):
                yield from scanner.until(triggers, self._add_text, trim=True)
            if (yield from scanner.ahead(triggers, past_space=True)):
                yield from self._calls(syntax)
        yield from scanner.until([], self._add_text)

    def _thinking(self, markers: ThinkingMarkers) -> Parsing[None]:
        scanner = self._scanner
        self._enter("reasoning")
        if not self._form.starts_in_thinking:
            yield from scanner.text_before(markers.opening)
            yield from scanner.skip(markers.after_opening.rstrip())
        yield from scanner.run(_SPACE)
        yield from scanner.until([markers.closing], self._add_reasoning, trim=True)
        scanner.take(len(markers.closing))
        # A constraint may ask for white space at the start of the text.
        yield from scanner.skip(markers.after_closing) if self._is_constrained else scanner.run(_SPACE)
        self._enter(None)

    def _calls(self, syntax: CallSyntax) -> Parsing[None]:
        scanner = self._scanner
        self._enter("tool_call")
        scanner.is_final = False  # A call that is cut short stays unfinished.
        yield from scanner.run(_SPACE)
        yield from scanner.skip(*syntax.openings)
        yield from self._call(syntax)
        while syntax.next_call and (yield from scanner.skip(syntax.next_call)):
            yield from self._call(syntax)
        yield from scanner.until([], lambda closing: None)

    def _call(self, syntax: CallSyntax) -> Parsing[None]:
        name = yield from self._scanner.run(_NAME)
        index = len(self.calls)
        call_id = hashlib.sha256(f"{index} {self._id_seed}".encode()).hexdigest()[:_ID_LENGTH]
        self._delta.tool_calls.append(ToolCallDelta(index, call_id, name, ""))
        pieces = []

        def add_arguments(text: str) -> None:
            pieces.append(text)
            deltas = self._delta.tool_calls
            if deltas:
                deltas[-1] = deltas[-1]._replace(arguments=deltas[-1].arguments + text)
            elif text:
                deltas.append(ToolCallDelta(index, None, None, text))

        yield from ArgumentParser(self._scanner, add_arguments).parse(
            syntax.arguments, self._functions[name]["parameters"]
        )
        text = "".join(pieces)
        self.calls.append(ToolCall(call_id, name, json.loads(text), text))
        if isinstance(syntax.arguments, JsonArguments):
            yield from self._scanner.skip(syntax.arguments.after)

"""Shows the parts of a chat answer: its reasoning, its text and its tool calls.

A terminal shows all three. A pipe gets the text, and then a line of JSON for each call.
"""

import json
from typing import TYPE_CHECKING, TextIO

from unembed.results.generation import Generation
from unembed.systems import system
from unembed.views.escape import escape_controls, write_text

if TYPE_CHECKING:
    from unembed.decoding.stream import Step
    from unembed.views.lines import Line

_THINKING_LABEL = "(thinking) "
_CALL_LABEL = "→ "


def call_records(result: Generation) -> list[dict[str, object]]:
    return [{"name": call.name, "arguments": call.arguments} for call in result.tool_calls or ()]


def piped_answer(result: Generation) -> str:
    """Return an answer as a pipe gets it, without the final line break."""
    lines = [json.dumps(record, ensure_ascii=False) for record in call_records(result)]
    return "\n".join([result.text, *lines] if result.text else lines)


class AnswerLayout:
    """Lays an answer out for a terminal as its steps arrive. Each part starts on a new line, and reasoning is dim."""

    def __init__(self) -> None:
        self._part: str | None = None

    def _start(self, part: str) -> str:
        gap = {None: "", "reasoning": "\n\n"}.get(self._part, "\n")
        self._part = part
        return gap

    def spans(self, step: Step, style: str = "") -> Line:
        spans = []
        if step.reasoning:
            if self._part != "reasoning":
                spans.append((self._start("reasoning") + _THINKING_LABEL, "dim"))
            spans.append((step.reasoning, f"dim {style}".strip()))
        if step.text:
            spans.append((step.text if self._part == "text" else self._start("text") + step.text, style))
        for delta in step.tool_calls:
            if delta.name:
                spans.append((f"{self._start('call')}{_CALL_LABEL}{delta.name} ", "bold"))
            spans.append((delta.arguments, style))
        return spans


class AnswerWriter:
    """Writes an answer as it arrives, where there is no live view."""

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream
        self._layout = AnswerLayout()
        self._screen = None
        if system.is_terminal(stream):
            from unembed.views.screen import Screen  # This imports Rich, which a pipe shouldn't wait for.

            self._screen = Screen(stream)

    def add(self, step: Step) -> None:
        if self._screen is None:
            return write_text(self._stream, step.text)
        for text, style in self._layout.spans(step):
            self._stream.write(self._screen.styled(escape_controls(text), style))
        self._stream.flush()

    def close(self, result: Generation | None) -> None:
        """End the last line. A pipe gets the calls only now, so that it never gets a part of one."""
        calls = piped_answer(result).removeprefix(result.text) if result and not self._screen else ""
        write_text(self._stream, f"{calls}\n")

"""Turn generated tokens into a text and, in a chat, into its reasoning and its tool calls."""

from typing import TYPE_CHECKING

from unembed.chat.answer_format import Delta
from unembed.prompts import EncodedPrompt
from unembed.results.generation import Token
from unembed.results.tool_calls import ToolCall
from unembed.settings.call import Settings
from unembed.text.detokenizer import Detokenizer

if TYPE_CHECKING:
    from unembed.chat.answer_parser import AnswerParser


class Answer:
    """This class collects the continuation of one prompt. Stop strings apply to its text, and to nothing else."""

    def __init__(self, prompt: EncodedPrompt, settings: Settings, seed: int) -> None:
        self._parser: AnswerParser | None = None
        if any(prompt.answer_format):
            from unembed.chat.answer_parser import AnswerParser

            self._parser = AnswerParser(prompt.answer_format, settings, id_seed=f"{seed} {prompt.text}")
        self._characters = Detokenizer()
        self._stops = Detokenizer(settings.stop)
        self._deltas: list[Delta] = []
        self._undecided: list[Token] = []  # These have added nothing yet, and may be the start of a marker.

    def push(self, token: Token, data: bytes, final: bool) -> Delta:
        """Add a token that has these bytes, set its `part`, and return what it adds."""
        if self._parser:
            delta = self._parser.push(self._characters.push(data, final), final)
            self._undecided.append(token)
            if delta.part or delta.text:
                while self._undecided:
                    self._undecided.pop().part = delta.part
            # No stop string can be completed once a call has begun, so any text that was held back is let go.
            delta.text = self._stops.push(delta.text.encode(), final or delta.part == "tool_call")
        else:
            delta = Delta(text=self._stops.push(data, final))
        self._deltas.append(delta)
        return delta

    @property
    def is_stopped(self) -> bool:
        """Whether the text has reached a stop string."""
        return self._stops.stopped

    @property
    def text(self) -> str:
        return "".join(delta.text for delta in self._deltas)

    @property
    def reasoning(self) -> str | None:
        return "".join(delta.reasoning for delta in self._deltas) or None

    @property
    def tool_calls(self) -> list[ToolCall] | None:
        return self._parser.calls or None if self._parser else None

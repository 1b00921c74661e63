"""The markers with which a model writes its reasoning and its tool calls. `probing.py` learns them."""

import re
from dataclasses import dataclass, field
from typing import NamedTuple

from unembed.arrays import common_prefix_length
from unembed.results.generation import Part
from unembed.results.tool_calls import ToolCallDelta

MARKER = re.compile(r"<[^<>\s]+>|\[/?[A-Z_]+\]")  # This matches the likes of <think>, <|tool_call|> and [THINK].


def common_prefix(first: str, second: str) -> str:
    return first[: common_prefix_length(first, second)]


class ThinkingMarkers(NamedTuple):
    """Reasoning is written between the first two of these texts and the next three."""

    opening: str
    after_opening: str  # This is white space, or a label such as "thought\n".
    before_closing: str
    closing: str
    after_closing: str
    message_key: str | None = None  # The template reads a message's reasoning from this key, if from any.


class JsonArguments(NamedTuple):
    """A call's arguments are one JSON object, with this text between it and the name, and this after it."""

    before: str
    after: str


class KeyedArguments(NamedTuple):
    """A call's arguments are written one by one. The comments have the texts of `name(a='x', b=2)`."""

    first_key: str  # (
    key_value: str  # =
    next_key: str  # ,
    end: str  # )
    empty: str  # () follows the name if there are no arguments.
    quote: str  # ' is on both sides of a string.
    value_end: str = ""  # Where strings have no quote, this ends every value, as </parameter> does.
    sorts_keys: bool = False

    @property
    def has_own_quote(self) -> bool:
        """Return whether strings are quoted by a marker. They then have no escapes, and nested keys have no quotes."""
        return self.quote not in ("", "'", '"')


class CallSyntax(NamedTuple):
    """Calls are an opening, then each call's name and arguments with `next_call` between them, then the closing."""

    openings: tuple[str, ...]  # The first is the usual one.
    arguments: JsonArguments | KeyedArguments
    next_call: str | None  # This is None if an answer can have only one call.
    closing: str

    @property
    def after_name(self) -> str:
        """Return the text that always follows a name."""
        if isinstance(self.arguments, JsonArguments):
            return self.arguments.before
        return common_prefix(self.arguments.first_key, self.arguments.empty)

    def may_follow_text(self, is_constrained: bool) -> bool:
        """Return whether a call can start anywhere in an answer, and not only at its start."""
        return not is_constrained and all(map(MARKER.match, self.openings))

    def triggers(self, names: list[str], is_constrained: bool) -> dict[str, str]:
        """Map each text that shows that a call has begun to that text with whatever must follow it.

        That is an opening's marker. An opening with no marker counts whole, and needs a tool's name after it wherever
        an answer could well start in the same way.
        """
        triggers = {}
        for opening in self.openings:
            if marker := MARKER.match(opening):
                triggers[marker[0]] = opening
            elif is_constrained or isinstance(self.arguments, KeyedArguments):
                triggers |= {text: text for name in names if (text := (opening + name + self.after_name).rstrip())}
            else:
                triggers[opening] = opening
        return triggers


class AnswerFormat(NamedTuple):
    """This is what the answer to one prompt may have besides its text."""

    thinking: ThinkingMarkers | None = None
    starts_in_thinking: bool = False  # The prompt has already opened the thinking.
    calls: CallSyntax | None = None


@dataclass(slots=True)
class Delta:
    """This is what a piece of an answer adds. `part` says what the piece belongs to, if not to the text."""

    reasoning: str = ""
    text: str = ""
    tool_calls: list[ToolCallDelta] = field(default_factory=list)
    part: Part | None = None

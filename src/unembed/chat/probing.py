"""Learn how a model writes its reasoning and its tool calls, by rendering sample answers.

Every part of a sample is a slot: a random string that can be found again in the rendered text. What lies between the
slots is the model's syntax.
"""

import re
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NamedTuple

from unembed.chat.answer_format import MARKER, CallSyntax, JsonArguments, KeyedArguments, ThinkingMarkers, common_prefix
from unembed.chat.markup import nonce
from unembed.chat.messages import Message
from unembed.chat.template import THINKING_VARIABLES, ChatTemplate
from unembed.settings.tools import NAME_CHARACTER

type Calls = list[tuple[str, dict[str, Any]]]  # Each call is a name and its arguments.
type CallWriter = Callable[[Calls], str]

_NAME, _OTHER_NAME, _FIRST_KEY, _SECOND_KEY, _TEXT, _THOUGHT, _RESULT = (letter + nonce() for letter in "fgabtrs")
_NUMBER, _OTHER_NUMBER = nonce(), nonce()
_CALL_ID = nonce()[-9:]
_QUESTION = {"role": "user", "content": "?"}
_PARAMETERS = {"type": "object", "properties": {_FIRST_KEY: {"type": "string", "description": "?"}}, "required": []}
_TOOLS = [
    {"type": "function", "function": {"name": name, "description": "?", "parameters": _PARAMETERS}}
    for name in (_NAME, _OTHER_NAME)
]
_REASONING_KEYS = ("reasoning_content", "reasoning", "thinking")
# A template that never writes reasoning can't show its markers, but the vocabulary may have one of these usual pairs.
_USUAL_MARKERS = (("<think>", "</think>"), ("[THINK]", "[/THINK]"))
_OPENING = rf"({MARKER.pattern})([^<>\[\]]*?)"
_CLOSING = rf"(\s*)({MARKER.pattern})(\s*)"


class UnknownSyntax(Exception):
    """The rendered calls don't have a form that can be constrained and parsed."""


def as_objects(calls: Calls) -> list[dict[str, Any]]:
    return [{"name": name, "arguments": arguments} for name, arguments in calls]


def _answer(content: str, calls: Calls) -> Message:
    tool_calls = [{"id": _CALL_ID, "type": "function", "function": function} for function in as_objects(calls)]
    return {"role": "assistant", "content": content} | ({"tool_calls": tool_calls} if calls else {})


def _thinking_in_history(template: ChatTemplate) -> ThinkingMarkers | None:
    """Find the markers around an earlier answer's reasoning. Some templates keep it only before a tool call."""
    thoughts = {key: f"{_THOUGHT}{key}{_THOUGHT}" for key in _REASONING_KEYS}
    for answer, then in ((_answer(_TEXT, []), _TEXT), (_answer("", [(_NAME, {})]), "")):
        text = template.sample([_QUESTION, answer | thoughts], **dict.fromkeys(THINKING_VARIABLES, True))
        if _THOUGHT in text:
            found = re.search(rf"{_OPENING}{_THOUGHT}(\w+){_THOUGHT}{_CLOSING}{then}", text)
            return found and ThinkingMarkers(*found.group(1, 2, 4, 5, 6, 3))
    return None


def _thinking_in_prompt(template: ChatTemplate) -> ThinkingMarkers | None:
    """Find the markers in the empty thought with which a template turns thinking off."""
    on, off = (template.sample_prompt(thinks) for thinks in (True, False))
    found = re.search(rf"{_OPENING}(\n?)({MARKER.pattern})(\s*)\Z", off)
    if not found or on.rstrip().endswith(found[4]):
        return None
    return ThinkingMarkers(*found.groups())


def learn_thinking(template: ChatTemplate) -> ThinkingMarkers | None:
    """Return the markers of a model's reasoning, or None if the checkpoint shows no sign of any."""
    usual = (
        ThinkingMarkers(opening, "", "", closing, "")
        for opening, closing in _USUAL_MARKERS
        if template.has_token(closing) or closing in template.source
    )
    return _thinking_in_history(template) or _thinking_in_prompt(template) or next(usual, None)


def _between(text: str, *slots: str) -> list[str]:
    """Return the texts before, between and after slots, which must each occur once and in this order."""
    pattern = "|".join([*slots, _CALL_ID])
    if re.findall(pattern, text) != list(slots):
        raise UnknownSyntax
    return re.split(pattern, text)


def _after_first_call(write: CallWriter) -> str | None:
    """Return the text from a call's last value to the next call's name, or None if there can't be two calls."""
    with suppress(UnknownSyntax):
        text = write([(_NAME, {_FIRST_KEY: int(_NUMBER)}), (_OTHER_NAME, {})])
        return _between(text, _NAME, _NUMBER, _OTHER_NAME)[2]
    return None


def learn_calls(write: CallWriter) -> CallSyntax:
    """Return the syntax in which a function writes calls, or raise UnknownSyntax."""
    pair = write([(_NAME, {_FIRST_KEY: int(_NUMBER), _SECOND_KEY: int(_OTHER_NUMBER)})])
    opening, first_key, key_value, next_key, _, tail = _between(
        pair, _NAME, _FIRST_KEY, _NUMBER, _SECOND_KEY, _OTHER_NUMBER
    )
    *_, before_text, after_text = _between(write([(_NAME, {_FIRST_KEY: _TEXT})]), _NAME, _FIRST_KEY, _TEXT)
    quote = before_text.removeprefix(key_value)
    onward = _after_first_call(write)
    end = tail if onward is None else common_prefix(tail, onward)
    closing, next_call = tail.removeprefix(end), (onward or "").removeprefix(end) or None
    if not opening.strip() or after_text != quote + tail or re.match(f"{NAME_CHARACTER}|$", first_key):
        raise UnknownSyntax

    arguments: JsonArguments | KeyedArguments
    if first_key.endswith('{"') and key_value.strip() == '":' and end.startswith("}"):
        arguments = JsonArguments(first_key.removesuffix('{"'), end.removeprefix("}"))
    else:
        empty = _between(write([(_NAME, {})]), _NAME)[1].removesuffix(closing)
        value_end = "" if quote else common_prefix(next_key, end)
        next_key, end = next_key.removeprefix(value_end), end.removeprefix(value_end)
        if not all([key_value, next_key, end, empty, quote or value_end]):
            raise UnknownSyntax
        swapped = write([(_NAME, {_SECOND_KEY: 1, _FIRST_KEY: 1})])
        sorts_keys = swapped.find(_FIRST_KEY) < swapped.find(_SECOND_KEY)
        arguments = KeyedArguments(first_key, key_value, next_key, end, empty, quote, value_end, sorts_keys)
    return CallSyntax((opening.lstrip(),), arguments, next_call, closing)


class TemplateCalls(NamedTuple):
    """This is how a template that writes calls itself does so."""

    syntax: CallSyntax
    end_marker: str | None  # This ends an answer that has calls, if the usual end of a turn doesn't.
    writes_text_last: bool  # An answer's text is put after its calls and their results.


def learn_template_calls(template: ChatTemplate) -> TemplateCalls:
    """Return how a template writes an answer's calls, or raise UnknownSyntax."""

    def render(content: str, calls: Calls) -> str:
        return template.sample([_QUESTION, _answer(content, calls)], tools=_TOOLS)

    header, footer = _between(render(_TEXT, []), _TEXT)
    with_text = render(_TEXT, [(_NAME, {_FIRST_KEY: int(_NUMBER)})])
    end_marker = None
    if not with_text.endswith(footer):
        end_marker = next(reversed(MARKER.findall(with_text)), "")
        footer = with_text[with_text.rfind(end_marker) :]
        if not template.has_token(end_marker):
            raise UnknownSyntax

    def write(calls: Calls) -> str:
        text = render("", calls)
        if not (text.startswith(header) and text.endswith(footer)):
            raise UnknownSyntax
        return text.removeprefix(header).removesuffix(footer)

    return TemplateCalls(learn_calls(write), end_marker, with_text.find(_TEXT) > with_text.find(_NUMBER))


def shows_tools(template: ChatTemplate) -> bool:
    """Return whether a template tells the model about the tools that it is given."""
    return _NAME in template.sample([_QUESTION], tools=_TOOLS, add_generation_prompt=True)


def shows_results(template: ChatTemplate) -> bool:
    """Return whether a template writes a message that has the role `tool`."""
    result = {"role": "tool", "content": _RESULT, "tool_call_id": _CALL_ID, "name": _NAME}
    return _RESULT in template.sample([_QUESTION, _answer(_TEXT, []), result], tools=_TOOLS)

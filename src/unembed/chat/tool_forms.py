"""Give a model its tools, its earlier calls and their results, in the form that it knows or else in a generic one."""

from contextlib import suppress
from itertools import starmap
from typing import Any

from unembed.chat.call_parser import to_json
from unembed.chat.messages import Message
from unembed.chat.probing import (
    Calls,
    CallWriter,
    UnknownSyntax,
    as_objects,
    learn_calls,
    learn_template_calls,
    shows_results,
    shows_tools,
)
from unembed.chat.template import ChatTemplate

_INSTRUCTION = """You can call these tools:
{tools}

To call a tool, reply in exactly this form, and its result will be sent to you:
{example}
If no tool is needed, answer as usual."""
_OPTIONAL_OPENING = "<|python_tag|>"  # A model that has this token may put it before a call that has no other marker.


def _tagged_json(calls: Calls) -> str:
    return "\n".join(f"<tool_call>\n{to_json(call)}\n</tool_call>" for call in as_objects(calls))


def _python_list(calls: Calls) -> str:
    def argument(key: str, value: object) -> str:
        return f"{key}={value if value is None or isinstance(value, bool) else to_json(value)}"

    written = (f"{name}({', '.join(starmap(argument, arguments.items()))})" for name, arguments in calls)
    return f"<|tool_call_start|>[{', '.join(written)}]<|tool_call_end|>"


# Some templates leave it to the caller to write earlier calls. A token in the vocabulary then shows the model's form.
_WRITERS_BY_TOKEN: dict[str, CallWriter] = {
    "<|tool_call_start|>": _python_list,
    "<|/tool_call|>": lambda calls: f"<|tool_call|>{to_json(as_objects(calls))}<|/tool_call|>",
    "<|tool_call|>": lambda calls: f"<|tool_call|>{to_json(as_objects(calls))}",
    "<tool_call>": _tagged_json,
}


class ToolForm:
    """This class holds a model's syntax for calls, and writes whatever its template doesn't."""

    def __init__(self, template: ChatTemplate) -> None:
        self._template = template
        self._write: CallWriter | None = None  # This is None if the template writes calls itself.
        self._shows_tools = self._shows_results = shows_tools(template)
        self._writes_text_last = False
        self.end_marker = None
        if self._shows_tools:
            with suppress(UnknownSyntax):
                self.syntax, self.end_marker, self._writes_text_last = learn_template_calls(template)
                [opening] = self.syntax.openings
                if template.has_token(_OPTIONAL_OPENING) and not self.syntax.may_follow_text(is_constrained=False):
                    self.syntax = self.syntax._replace(openings=(opening, _OPTIONAL_OPENING + opening))
                return
        known = next((write for token, write in _WRITERS_BY_TOKEN.items() if template.has_token(token)), None)
        self._write = known or _tagged_json
        self.syntax = learn_calls(self._write)
        # A template's own account of the tools is of use only if the model then answers in this syntax.
        self._shows_tools &= bool(known) or "<tool_call>" in template.source
        self._shows_results = self._shows_tools and shows_results(template)

    def adapt(self, messages: list[Message], variables: dict[str, Any]) -> tuple[list[Message], dict[str, Any]]:
        """Rewrite messages and variables, which include any `tools`, to what the template can render."""
        if self._write is None:
            # Text after the results would end the turn that the model is about to continue.
            blank = {"content": ""} if self._writes_text_last else {}
            return [message | blank if "tool_calls" in message else message for message in messages], variables
        if not self._shows_results:
            messages = _results_from_user(messages)
        messages = [_calls_as_text(message, self._write) for message in messages]
        if self._shows_tools or not variables.get("tools"):
            return messages, variables
        example = self._write([("tool_name", {"parameter": "value"})])
        instruction = _INSTRUCTION.format(tools="\n".join(map(to_json, variables["tools"])), example=example)
        return self._template.with_instruction(messages, instruction), variables | {"tools": None}


def _calls_as_text(message: Message, write: CallWriter) -> Message:
    if "tool_calls" not in message:
        return message
    calls = write([(call["function"]["name"], call["function"]["arguments"]) for call in message["tool_calls"]])
    others = {key: value for key, value in message.items() if key != "tool_calls"}
    text = message["content"]
    return others | {"content": f"{text}\n{calls}" if text[-1:].strip() else text + calls}


def _results_from_user(messages: list[Message]) -> list[Message]:
    """Put the results of each answer's calls into one user message, since some templates need roles to alternate."""
    rewritten: list[Message] = []
    follows_calls = False
    for message in messages:
        is_result = follows_calls and message["role"] == "tool"
        if is_result:
            message = {"role": "user", "content": f"<tool_response>\n{message['content']}\n</tool_response>"}
        if follows_calls and message["role"] == rewritten[-1]["role"] == "user":
            message = message | {"content": f"{rewritten.pop()['content']}\n{message['content']}"}
        rewritten.append(message)
        follows_calls = is_result or "tool_calls" in message
    return rewritten

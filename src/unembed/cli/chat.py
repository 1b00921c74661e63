"""The `chat` command."""

# ruff: noqa: RUF009 (`option` returns a dataclass field)

import json
import logging
import re
import sys
import textwrap
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from unembed.batch.files import check_utf8
from unembed.cli.command import command
from unembed.cli.explore import DEFAULT_TOP, run_explorer
from unembed.cli.generate import report_ending
from unembed.cli.options import MARKUP_HELP, ModelOptions, OutputOptions, option, switch
from unembed.cli.output import choose_format, stdout_to
from unembed.cli.setting_options import RunConfig, parse_settings, setting_options
from unembed.errors import InputError, UnembedError
from unembed.results.generation import Generation
from unembed.settings.call import ALL_BUT_CHAT, INTERVENTIONS, MAX_TEXT_CHARACTERS, SETTINGS
from unembed.settings.runtime import RUNTIME
from unembed.systems import system
from unembed.views.answers import AnswerWriter
from unembed.views.escape import write_text
from unembed.views.formats import write_json
from unembed.views.progress import write_message

if TYPE_CHECKING:
    from unembed.api.conversation import Conversation
    from unembed.decoding.stream import Stream

_HELP = {
    "system": "A system message, which tells the model how to behave.",
    "max_tokens": "The most tokens to generate for each answer. Default: no limit.",
}
_COMMANDS_HELP = """\
/retry           generate another answer to the last message
/undo            take back the last message and its answer
/clear           forget the conversation, but keep the system message
/result TEXT     give the result of a tool that the model has called
/set NAME VALUE  change a setting; /set NAME resets it, and /set lists them
/explore         browse other tokens for the last answer; q keeps your changes
/markup          show or hide the chat template's special tokens
/quit or /bye    leave, as Ctrl-D does
Ctrl-C stops an answer, and Alt-Enter starts a new line.
To start a message with a slash, type two."""
_MESSAGES_SHOWN_ON_OPENING = 40
_LEAVING = ("/quit", "/bye", "/exit")
_SLASH_COMMAND = re.compile(r"/([a-z]+|\?)(?:\s+(.*))?", re.DOTALL)


@dataclass
class ChatOptions(OutputOptions, ModelOptions):
    session: Path | None = option(
        "Input", "FILE", "Save the conversation to this JSON file, and continue it if the file exists."
    )
    format: Literal["text", "json"] | None = option(
        "Output", "FORMAT", "The output format: text (default), or json for one object per answer."
    )
    markup: bool = switch("Output", MARKUP_HELP)
    live: bool | None = option(
        "Output",
        None,
        "Colour tokens by probability, and show the likeliest ones. Default: on in a terminal.",
        "--live/--no-live",
    )


@command(
    r"""
    # Start a conversation
    unembed chat
    # Save the conversation, or continue a saved one
    unembed chat --session notes.json --system "Answer briefly."
    # Send one message for each line of stdin
    printf '%s\n' 'Name a colour.' 'And another.' | unembed chat
    """,
    common="--model --system --session --max-tokens --temperature --seed --think --think-tokens --live --format",
    settings=setting_options([*ALL_BUT_CHAT, *RUNTIME], _HELP),
)
def chat(options: ChatOptions) -> None:
    """Talk with a model, and see what else it might have said.

    In the conversation, /help lists the commands, and Ctrl-D exits.
    """
    options.settings["chat"] = True
    config = RunConfig(options)
    options.format = choose_format(options.format, options.output, allow_markup=True)
    if options.format not in (None, "text", "json", "jsonl"):
        raise InputError("A chat is written as text or JSON, not as a table. For a table, use `generate --batch`.")
    with stdout_to(options.output):
        model = config.open_model()
        conversation = model.chat(options.session, **config.settings)
        _ = model.engine  # Load the weights before asking for the first message.
        _ChatLoop(conversation, options).run(model.name)


@contextmanager
def _deferred_log() -> Iterator[None]:
    """Hold back log messages until the end, because a view that redraws itself would erase them."""
    from logging.handlers import BufferingHandler

    log, held = logging.getLogger("unembed"), BufferingHandler(capacity=1000)
    handlers, log.handlers = log.handlers, [held]
    try:
        yield
    finally:
        log.handlers = handlers
        for record in held.buffer:
            log.handle(record)


def _write_wrapped(message: str) -> None:
    """Write a long message to stderr. A terminal would break its lines in the middle of words."""
    from unembed.views.screen import Screen

    if system.is_terminal(sys.stderr):
        message = textwrap.fill(message, Screen(sys.stderr).size[0], break_on_hyphens=False)
    write_message(message)


def _piped_lines() -> Iterator[str]:
    with open(0, encoding="utf-8-sig", errors="surrogateescape", closefd=False) as file:
        for line in iter(lambda: file.readline(MAX_TEXT_CHARACTERS + 2), ""):
            yield check_utf8(line.removesuffix("\n"), "A line of the input")


class _ChatLoop:
    """Reads messages and slash commands from the keyboard or a pipe, and shows the answers."""

    def __init__(self, conversation: Conversation, options: ChatOptions) -> None:
        self._conversation = conversation
        self._options = options
        self._is_interactive = system.is_terminal(sys.stdin)
        self._commands: dict[str, Callable[[str], None]] = {
            "retry": lambda _: self._show(conversation.retry()),
            "undo": lambda _: write_message(f"Took back: {conversation.undo()[:200]}"),
            "clear": self._clear,
            "result": self._give_result,
            "set": self._set,
            "explore": self._explore,
            "markup": self._toggle_markup,
            "help": lambda _: write_message(_COMMANDS_HELP),
        }
        self._names = [*self._commands, "quit", "bye"]
        self._results: dict[str, str] = {}  # These were given for the last answer's calls, by the call's id.

    def run(self, model_name: str) -> None:
        for line in self._typed_lines(model_name) if self._is_interactive else _piped_lines():
            if line.strip() in _LEAVING:
                return
            try:
                self._handle(line)
            except UnembedError as error:
                if not self._is_interactive:
                    raise
                _write_wrapped(f"Error: {error}")
            except KeyboardInterrupt:
                if not self._is_interactive:
                    raise
                write_message("Stopped.")

    def _typed_lines(self, model_name: str) -> Iterator[str]:
        from unembed.chat.messages import transcript
        from unembed.views.line_editor import typed_lines

        messages = self._conversation.messages
        write_message(f"Talking to {model_name}.\n/help lists the commands, and Ctrl-D leaves.")
        if messages:
            write_message(f"\n{transcript(messages[-_MESSAGES_SHOWN_ON_OPENING:])}\n")
        said = [message["content"] for message in messages if message["role"] == "user"]
        return typed_lines(said, [f"/{name}" for name in self._names])

    def _handle(self, line: str) -> None:
        match = _SLASH_COMMAND.fullmatch(line.strip())
        if match and match[1] in self._commands:
            self._commands[match[1]](match[2] or "")
        elif match and self._is_interactive:
            raise InputError(f"No command /{match[1]}. /help lists them, and // starts a message with a slash.")
        elif line.strip():
            is_escaped = line.startswith("//") and (self._is_interactive or line[2:].partition(" ")[0] in self._names)
            self._show(self._conversation.say(line[1:] if is_escaped else line))

    def _clear(self, argument: str) -> None:
        self._conversation.clear()
        write_message("The conversation is cleared.")

    def _unanswered_calls(self) -> list[dict[str, Any]]:
        messages = self._conversation.messages
        calls = messages[-1].get("tool_calls", []) if messages else []
        return [call for call in calls if call.get("id") not in self._results]

    def _ask_for_result(self) -> None:
        if self._is_interactive and (calls := self._unanswered_calls()):
            _write_wrapped(f"Nothing is run. Type /result and what {calls[0]['function']['name']} would return.")

    def _give_result(self, text: str) -> None:
        """Take the result of the next call for /result. Once every call has one, the model goes on."""
        if not (calls := self._unanswered_calls()):
            raise InputError("No tool call is waiting for a result.")
        self._results[calls[0].get("id", "")] = text
        if calls[1:]:
            self._ask_for_result()
        else:
            results, self._results = self._results, {}
            self._show(self._conversation.give_results(results))

    def _set(self, argument: str) -> None:
        """Change or reset a setting for /set, or list the settings."""
        name, _, typed = argument.partition(" ")
        if not name:
            settings = dict(self._conversation.settings)
            if "tools" in settings:
                settings["tools"] = [tool["function"]["name"] for tool in settings["tools"]]
            changed = [f"{name} {json.dumps(value, default=lambda array: '...')}" for name, value in settings.items()]
            _write_wrapped(f"Changed: {', '.join(changed) or 'nothing'}.")
            _write_wrapped(f"The settings are {', '.join(SETTINGS)}.")
            return
        name = name.replace("-", "_")
        value: Any = typed.strip() or None
        is_text = name in ("system", "regex", "grammar")
        if value and name in (*INTERVENTIONS, "tools"):
            self._conversation.set(**parse_settings({name: value if name == "tools" else value.split()}))
            return
        if value and not is_text and (name not in ("stop", "choice") or value[0] in '["'):
            with suppress(ValueError):  # What isn't JSON is taken as text.
                value = json.loads(value)
        self._conversation.set(**{name: value})

    def _explore(self, argument: str) -> None:
        if not (self._is_interactive and system.is_terminal(sys.stderr)):
            raise InputError("/explore needs a terminal.")
        tree = self._conversation.explore()
        before = tree.text
        if run_explorer(tree, DEFAULT_TOP, self._options.markup) and tree.text != before:
            self._conversation.take_answer(tree)
            write_message(f"The answer is now: {tree.text}")

    def _toggle_markup(self, argument: str) -> None:
        self._options.markup = not self._options.markup
        write_message(f"The template's markup will be {'shown' if self._options.markup else 'hidden'}.")

    def _show(self, stream: Stream) -> None:
        from unembed.prompts import render_prompt
        from unembed.views.live import LiveView
        from unembed.views.screen import Screen

        prompt = render_prompt(stream.prompt, markup=True) if self._options.markup else ""
        as_text = self._options.format in (None, "text")
        screen = Screen(sys.stdout)
        result = None
        view: LiveView | AnswerWriter | None = None
        self._results = {}
        with ExitStack() as stack:
            stack.enter_context(_deferred_log())
            stack.enter_context(closing(stream))
            if as_text and self._options.live is not False and screen.can_redraw:
                view = LiveView(screen, prompt, stream.before, "temperature" in self._conversation.settings)
                stack.enter_context(system.keyboard(on_resume=view.redraw_below))
                stack.callback(view.close_briefly)
            elif as_text:
                write_text(sys.stdout, prompt)
                view = writer = AnswerWriter(sys.stdout)
                stack.callback(lambda: writer.close(result))
            for event in stream:
                if isinstance(event, Generation):
                    result = event
                elif view:
                    view.add(event)
        assert result
        if not as_text:
            write_json(sys.stdout, result)
        report_ending(result)
        self._ask_for_result()

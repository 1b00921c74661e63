"""`chat`: reads turns and commands, and shows the answers."""

import json
import re
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, suppress

from unembed.api.conversation import Conversation
from unembed.chat.messages import transcript
from unembed.cli.options import ChatOptions
from unembed.cli.prompt_input import check_utf8
from unembed.cli.runs.endings import cut_short, unmet_constraint
from unembed.cli.setting_options import SettingOptions
from unembed.cli.stderr import notices_held, tell
from unembed.decoding.stream import Stream
from unembed.errors import InputError, UnembedError
from unembed.prompts import shown_prompt
from unembed.results.generation import Generation
from unembed.settings.call import INTERVENTIONS, MAX_TEXT, SETTINGS
from unembed.systems import system
from unembed.views.escape import write_text
from unembed.views.json_output import write_json
from unembed.views.live import LiveView
from unembed.views.screen import Screen

HELP = """\
/retry           another answer to the last message
/undo            take back the last turn
/set NAME VALUE  change a setting; without a value, reset it; alone, list them
/explore         walk the last answer's tokens; q keeps the text you leave it on
/markup          show or hide the template's markup
/quit            leave, as Ctrl-D does
Ctrl-C stops an answer. Alt-Enter starts a new line, and // a message with a slash."""
_MESSAGES_RECALLED = 40  # that are shown when a session is opened
_LOOKS_LIKE_A_COMMAND = re.compile(r"/([a-z]+|\?)(?:\s+(.*))?", re.DOTALL)


def _piped_lines() -> Iterator[str]:
    with open(0, encoding="utf-8-sig", errors="surrogateescape", closefd=False) as file:
        for line in iter(lambda: file.readline(MAX_TEXT + 2), ""):
            yield check_utf8(line.removesuffix("\n"), "A line of the input")


class ChatLoop:
    def __init__(self, conversation: Conversation, options: ChatOptions) -> None:
        self._conversation = conversation
        self._options = options
        self._is_typed = system.is_terminal(sys.stdin)
        self._commands: dict[str, Callable[[str], None]] = {
            "retry": lambda _: self._show(conversation.retry()),
            "undo": lambda _: tell(f"Took back: {conversation.undo()[:200]}"),
            "set": self._set,
            "explore": self._explore,
            "markup": self._toggle_markup,
            "help": lambda _: tell(HELP),
        }
        self._names = [*self._commands, "quit"]

    def run(self, model_name: str) -> None:
        for line in self._typed_lines(model_name) if self._is_typed else _piped_lines():
            if line.strip() in ("/quit", "/exit"):
                return
            try:
                self._take(line)
            except UnembedError as error:
                if not self._is_typed:
                    raise
                tell(f"Error: {error}")
            except KeyboardInterrupt:
                if not self._is_typed:
                    raise
                tell("Stopped.")

    def _typed_lines(self, model_name: str) -> Iterator[str]:
        from unembed.views.line_editor import typed_lines

        messages = self._conversation.messages
        tell(f"Talking to {model_name}.\n/help lists the commands, and Ctrl-D leaves.")
        if messages:
            tell(f"\n{transcript(messages[-_MESSAGES_RECALLED:])}\n")
        said = [message["content"] for message in messages if message["role"] == "user"]
        return typed_lines(said, [f"/{name}" for name in self._names])

    def _take(self, line: str) -> None:
        match = _LOOKS_LIKE_A_COMMAND.fullmatch(line.strip())
        if match and match[1] in self._commands:
            self._commands[match[1]](match[2] or "")
        elif match and self._is_typed:
            raise InputError(f"No command /{match[1]}. /help lists them, and // starts a message with a slash.")
        elif line.strip():
            is_escaped = line.startswith("//") and (self._is_typed or line[2:].partition(" ")[0] in self._names)
            self._show(self._conversation.say(line[1:] if is_escaped else line))

    def _set(self, argument: str) -> None:
        name, _, typed = argument.partition(" ")
        if not name:
            settings = self._conversation.settings.items()
            changed = [f"{name} {json.dumps(value, default=lambda array: '...')}" for name, value in settings]
            tell(f"Changed: {', '.join(changed) or 'nothing'}. The settings are {', '.join(SETTINGS)}.")
            return
        name = name.replace("-", "_")
        value = typed.strip() or None
        is_text = name in ("system", "regex", "grammar")
        if value and name in INTERVENTIONS:
            self._conversation.set(**SettingOptions.parse(**{name: value.split()}))
            return
        if value and not is_text and (name not in ("stop", "choice") or value[0] in '["'):
            with suppress(ValueError):  # then it is text
                value = json.loads(value)
        self._conversation.set(**{name: value})

    def _explore(self, argument: str) -> None:
        if not (self._is_typed and system.is_terminal(sys.stderr)):
            raise InputError("/explore needs a terminal.")
        from unembed.cli.runs.exploring import run_explorer

        walk = self._conversation.explore()
        before = walk.text
        if run_explorer(walk, 10, self._options.markup) and walk.text != before:
            self._conversation.take_answer(walk)
            tell(f"The answer is now: {walk.text}")

    def _toggle_markup(self, argument: str) -> None:
        self._options.markup = not self._options.markup
        tell(f"The template's markup will be {'shown' if self._options.markup else 'hidden'}.")

    def _show(self, stream: Stream) -> None:
        prompt = shown_prompt(stream.prompt, markup=True) if self._options.markup else ""
        as_text = self._options.format in (None, "text")
        screen = Screen(sys.stdout)
        result = None
        view = None
        with ExitStack() as stack:
            stack.enter_context(notices_held())
            stack.enter_context(closing(stream))
            if as_text and self._options.live is not False and screen.can_redraw:
                view = LiveView(screen, prompt, stream.before, "temperature" in self._conversation.settings)
                stack.enter_context(system.keyboard(on_resume=view.redraw_below))
                stack.callback(view.close_briefly)
            elif as_text:
                write_text(sys.stdout, prompt)
                stack.callback(write_text, sys.stdout, "\n")
            for event in stream:
                if isinstance(event, Generation):
                    result = event
                elif view:
                    view.add(event)
                elif as_text:
                    write_text(sys.stdout, event.text)
        assert result
        if not as_text:
            write_json(sys.stdout, result)
        if problem := unmet_constraint(result):
            raise UnembedError(problem)
        if notice := cut_short(result):
            tell(notice)

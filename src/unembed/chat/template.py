"""A checkpoint's chat template, and what its renderings show of how it frames a turn."""

import logging
import re
from collections.abc import Callable, Collection, Mapping, Sequence
from functools import cached_property
from typing import Any, NamedTuple

from unembed.chat import sandbox
from unembed.chat.markup import Markup, marked_like, nonce
from unembed.chat.messages import Message, plain
from unembed.checkpoint.config import read_json
from unembed.checkpoint.locate import Checkpoint
from unembed.errors import CheckpointError, InputError
from unembed.text.tokenizer import Tokenizer

log = logging.getLogger(__name__)
THINKING = ("enable_thinking", "thinking")  # the variables that templates switch it by
_ROLES = ("system", "user", "assistant")
_PROBE_ROLES = (_ROLES, _ROLES[1:], _ROLES[1:2])
_SLOTS = [nonce() for _ in range(4)]


def template_source(checkpoint: Checkpoint, tokenizer: Tokenizer) -> str | None:
    try:
        if (path := checkpoint.tokenizer.folder / "chat_template.jinja").is_file():
            return path.read_text("utf-8-sig")
        source = tokenizer.config.get("chat_template")
        source = source or read_json(checkpoint.tokenizer.folder / "chat_template.json").get("chat_template")
        if isinstance(source, list):
            source = {entry["name"]: entry["template"] for entry in source}
    except (UnicodeError, KeyError, TypeError) as error:
        raise CheckpointError(f"The chat template of {checkpoint.name} can't be read ({error!r}).") from error
    source = source.get("default") if isinstance(source, dict) else source
    return source if isinstance(source, str) else None


class Frame(NamedTuple):
    """The template's own text around the messages of a sample conversation."""

    before_answer: str = ""
    after_answer: str = ""
    everywhere: str = ""


class _ContentForm(NamedTuple):
    roles_with_parts: Collection[str]
    roles_written: set[str]


class ChatTemplate:
    def __init__(self, source: str, tokenizer: Tokenizer) -> None:
        self._source = source
        self._tokenizer = tokenizer

    def _render(
        self,
        messages: list[Message],
        variables: Mapping[str, Any],
        open_answer: bool,
        roles_with_parts: Collection[str] | None = None,
    ) -> str:
        """The content of these roles' messages is given as a list of parts. Other roles go as the user does."""
        roles = self._content_form.roles_with_parts if roles_with_parts is None else roles_with_parts
        messages = [
            message | {"content": [{"type": "text", "text": message["content"]}]}
            if (message["role"] if message["role"] in _ROLES else "user") in roles
            else message
            for message in messages
        ]
        given = {"tools": None, "documents": None, **self._tokenizer.special_tokens_map, **variables}
        return sandbox.render(self._source, given | {"messages": messages, "add_generation_prompt": open_answer})

    def _probe(self, roles: Sequence[str], roles_with_parts: Collection[str] | None = None) -> str | None:
        messages = [{"role": role, "content": slot} for role, slot in zip(roles, _SLOTS, strict=False)]
        try:
            return self._render(messages, {}, False, roles_with_parts)
        except sandbox.Runaway:
            raise
        except InputError:  # it may take only one turn, or need or refuse a system message
            return None

    def _roles_written(self, roles_with_parts: Collection[str]) -> set[str]:
        """Whose text arrives, in the first of some sample conversations that the template takes."""
        for roles in _PROBE_ROLES:
            if (text := self._probe(roles, roles_with_parts)) is not None:
                slots = zip(roles, _SLOTS, strict=False)
                return set(_ROLES) - {role for role, slot in slots if slot not in text or f"'{slot}'}}" in text}
        return set()

    @cached_property
    def _content_form(self) -> _ContentForm:
        """Templates for models that also take images may loop over a message's parts, and find none in a string."""
        best = _ContentForm((), set())
        for roles in ((), *_PROBE_ROLES):
            if len(written := self._roles_written(roles)) > len(best.roles_written):
                best = _ContentForm(roles, written)
            if len(written) == len(_ROLES):
                break
        return best

    @cached_property
    def has_thinking_switch(self) -> bool:
        question = [{"role": "user", "content": "?"}]
        return len({self._render(question, dict.fromkeys(THINKING, on), True) for on in (True, False)}) > 1

    def _with_system_kept(self, messages: list[Message]) -> list[Message]:
        """Where the template would drop the system message, it opens the user's first one."""
        drops_system = self._content_form.roles_written & {"system", "user"} == {"user"}
        if not drops_system or [message["role"] for message in messages[:2]] != ["system", "user"]:
            return messages
        log.warning("The system message goes before the user's, since the chat template leaves out a system message.")
        return [messages[1] | {"content": f"{messages[0]['content']}\n\n{messages[1]['content']}"}, *messages[2:]]

    def render(self, messages: list[Message], variables: Mapping[str, Any], open_answer: bool) -> str:
        """Marked text, for `markup` to encode. With `open_answer`, it ends with the prompt for the assistant's turn."""

        def marked_with(mark: Callable[[str], str]) -> tuple[list[Message], dict[str, Any]]:
            # A variable that stands for a special token, such as eos_token, is the template's own to write.
            values = {name: plain(v) if name.endswith("_token") else plain(v, mark) for name, v in variables.items()}
            return plain(messages, mark), values

        messages = self._with_system_kept(messages)
        given = marked_with(str.__str__)
        text = self._render(*given, open_answer)
        self._check_omissions(*given, open_answer)
        self._notice_omissions(messages, text)
        # Marks mustn't change what is written. If many do, as where a template looks for <think>, try with few.
        for mark in (self.markup.mark_beginnings, self.markup.mark_names):
            if (marked := marked_with(mark)) == given:
                return text
            rendered = self._render(*marked, open_answer)
            if (marked_text := marked_like(text, rendered)) is not None:
                return self.markup.tidied(marked_text)
        raise InputError("A message holds a special token's name, which this chat template can't keep as text.")

    def _check_omissions(self, messages: list[Message], variables: Mapping[str, Any], open_answer: bool) -> None:
        """Tries a slot in place of each message that is of an unusual role, or in an unusual place."""
        written = self._content_form.roles_written | {"user", "assistant"}
        slots = {
            i: nonce()
            for i, message in enumerate(messages)
            if message["content"] and (message["role"] not in written or (i and message["role"] == "system"))
        }
        if slots:
            tried = [message | {"content": slots[i]} if i in slots else message for i, message in enumerate(messages)]
            text = self._render(tried, variables, open_answer)
            if lost := [messages[i]["role"] for i, slot in slots.items() if slot not in text]:
                raise InputError(f"The model's chat template has no place for a {lost[0]} message here.")

    @staticmethod
    def _notice_omissions(messages: list[Message], text: str) -> None:
        """Some templates keep only the last few turns."""
        for message in messages:
            words = re.findall(r"[^\W\d]{3,}", message["content"][:200])
            if message["role"] == "user" and words and not any(word in text or word.upper() in text for word in words):
                log.warning("The model's chat template leaves out a user message.")

    def _frame_of(self, *roles: str) -> Frame | None:
        if (text := self._probe(roles)) is None:
            return None
        slots = _SLOTS[: len(roles)]
        answer = roles.index("assistant")
        before, found, after = text.partition(slots[answer])
        if not found:
            return Frame(everywhere=text)
        return Frame(before.rpartition(slots[answer - 1])[2], after.split(slots[-1])[0], text)

    @cached_property
    def _last_frame(self) -> Frame:
        """Of an answer that ends the conversation."""
        return self._frame_of("user", "assistant") or self._frame_of("system", "user", "assistant") or Frame()

    @cached_property
    def frame(self) -> Frame:
        """Of an earlier answer, which has no markup for thinking."""
        turns = ("user", "assistant", "user")
        return self._frame_of("system", *turns) or self._frame_of(*turns) or self._last_frame

    def added_ids(self, text: str) -> list[int]:
        """The added tokens in some of the template's own text, white space aside."""
        added = self._tokenizer.inner.get_added_tokens_decoder()
        present = {i: each.content for i, each in added.items() if each.content.strip() and each.content in text}
        return sorted(present, key=lambda token: (text.index(present[token]), -len(present[token])))

    @cached_property
    def markup(self) -> Markup:
        """Fine-tunes often add the tokens that frame their turns without calling them special."""
        tokenizer = self._tokenizer
        added = tokenizer.inner.get_added_tokens_decoder()
        ends = [token for token in tokenizer.eos_ids if token in added]
        framing = self.added_ids(self.frame.everywhere)
        return Markup(tokenizer, {*tokenizer.special_ids, *ends, *framing})

    @cached_property
    def end_ids(self) -> list[int]:
        """The token that closes the assistant's turn, or else opens the next, whether or not a config lists it."""
        closers = self.added_ids(self._last_frame.after_answer)[:1] + self.added_ids(self.frame.after_answer)[:1]
        return [token for token in dict.fromkeys(closers) if token < self._tokenizer.size]

"""Render a checkpoint's chat template, and learn how it delimits turns by rendering sample conversations."""

import logging
import re
from collections.abc import Callable, Collection, Mapping, Sequence
from functools import cached_property
from typing import Any, NamedTuple

from unembed.chat import sandbox
from unembed.chat.answer_format import MARKER
from unembed.chat.markup import ControlTokenEncoder, copy_marks, nonce, strip_marks
from unembed.chat.messages import Message, to_json_data
from unembed.checkpoint.config import read_json
from unembed.checkpoint.locate import Checkpoint
from unembed.errors import CheckpointError, InputError
from unembed.text.tokenizer import Tokenizer

log = logging.getLogger(__name__)
THINKING_VARIABLES = ("enable_thinking", "thinking")  # Templates switch thinking by these.
_ROLES = ("system", "user", "assistant")
_PROBE_ROLES = (_ROLES, _ROLES[1:], _ROLES[1:2])
_SLOTS = [nonce() for _ in range(4)]  # These stand in for the messages of a sample conversation.
# This rewrites messages and variables, after their text has been marked, to what a template can render.
type Adapter = Callable[[list[Message], dict[str, Any]], tuple[list[Message], dict[str, Any]]]


def read_template(checkpoint: Checkpoint, tokenizer: Tokenizer) -> str | None:
    """Return the source of a checkpoint's default chat template, or None if it has none."""
    source = tokenizer.config.get("chat_template")
    try:
        if not checkpoint.tokenizer.gguf:  # The files beside a GGUF file needn't belong to it.
            if (path := checkpoint.tokenizer.folder / "chat_template.jinja").is_file():
                return path.read_text("utf-8-sig")
            source = source or read_json(checkpoint.tokenizer.folder / "chat_template.json").get("chat_template")
        if isinstance(source, list):
            source = {entry["name"]: entry["template"] for entry in source}
    except (UnicodeError, KeyError, TypeError) as error:
        raise CheckpointError(f"The chat template of {checkpoint.name} can't be read ({error!r}).") from error
    source = source.get("default") if isinstance(source, dict) else source
    return source if isinstance(source, str) else None


class TurnDelimiters(NamedTuple):
    """A template writes this text around an answer in a sample conversation. `full_text` is the whole rendering."""

    before_answer: str = ""
    after_answer: str = ""
    full_text: str = ""


class _ContentFormat(NamedTuple):
    roles_with_parts: Collection[str]
    roles_rendered: set[str]


class ChatTemplate:
    def __init__(self, source: str, tokenizer: Tokenizer) -> None:
        self.source = source
        self._tokenizer = tokenizer

    def _render(
        self, messages: list[Message], variables: Mapping[str, Any], roles_with_parts: Collection[str] | None = None
    ) -> str:
        """Render messages as they are. Those of `roles_with_parts` get their content as a list of parts."""
        roles = self._content_format.roles_with_parts if roles_with_parts is None else roles_with_parts
        messages = [
            message | {"content": [{"type": "text", "text": message["content"]}]}
            if (message["role"] if message["role"] in _ROLES else "user") in roles
            else message
            for message in messages
        ]
        defaults = {"tools": None, "documents": None, **self._tokenizer.special_tokens_map}
        return sandbox.render(self.source, {**defaults, **variables, "messages": messages})

    def _try_render(
        self, messages: list[Message], variables: dict[str, Any], roles_with_parts: Collection[str] | None = None
    ) -> str | None:
        try:
            return self._render(messages, {"add_generation_prompt": False} | variables, roles_with_parts)
        except sandbox.TemplateLimitError:
            raise
        except InputError:  # The template may take only one turn, or need or reject a system message.
            return None

    def _probe(self, roles: Sequence[str], roles_with_parts: Collection[str] | None = None) -> str | None:
        """Render a sample conversation with these roles, or return None if the template rejects it."""
        messages = [{"role": role, "content": slot} for role, slot in zip(roles, _SLOTS, strict=False)]
        return self._try_render(messages, {}, roles_with_parts)

    def _roles_rendered(self, roles_with_parts: Collection[str]) -> set[str]:
        """Return the roles whose text isn't silently lost from the first sample that the template accepts."""
        for roles in _PROBE_ROLES:
            if (text := self._probe(roles, roles_with_parts)) is not None:
                slots = zip(roles, _SLOTS, strict=False)
                return set(_ROLES) - {role for role, slot in slots if slot not in text or f"'{slot}'}}" in text}
        return set()

    @cached_property
    def _content_format(self) -> _ContentFormat:
        """Find which roles need their content as a list of parts, as some multimodal models' templates do."""
        best = _ContentFormat((), set())
        for roles in ((), *_PROBE_ROLES):
            if len(rendered := self._roles_rendered(roles)) > len(best.roles_rendered):
                best = _ContentFormat(roles, rendered)
            if len(rendered) == len(_ROLES):
                break
        return best

    def sample(self, messages: list[Message], **variables: Any) -> str:
        """Render sample messages, or return an empty text if the template rejects them."""
        return self._try_render(messages, variables) or ""

    def sample_prompt(self, thinks: bool) -> str:
        """Render the prompt for an answer to a sample question, with thinking on or off."""
        switches = dict.fromkeys(THINKING_VARIABLES, thinks)
        return self.sample([{"role": "user", "content": "?"}], add_generation_prompt=True, **switches)

    @cached_property
    def has_thinking_switch(self) -> bool:
        return self.sample_prompt(thinks=True) != self.sample_prompt(thinks=False)

    @cached_property
    def _takes_system_message(self) -> bool:
        return _SLOTS[0] in (self._probe(_ROLES) or "")

    def has_token(self, name: str) -> bool:
        return self._tokenizer.inner.token_to_id(name) is not None

    def _with_opening(self, messages: list[Message]) -> list[Message]:
        """Add the messages that the model starts every chat with, and its system message unless one is given."""
        config = self._tokenizer.config
        given = messages[:1] if messages and messages[0]["role"] == "system" else []
        turns = [*config.get("opening_messages", ()), *messages[len(given) :]]
        if given or not turns or not (system := config.get("default_system_message")):
            return given + turns
        return self.with_instruction(turns, system)

    def with_instruction(self, messages: list[Message], instruction: str) -> list[Message]:
        """Add a text to the system message or, if the template takes none, before the first message's own."""
        first, *rest = messages
        if first["role"] != "system" and self._takes_system_message:
            return [{"role": "system", "content": instruction}, *messages]
        texts = [first["content"], instruction] if first["role"] == "system" else [instruction, first["content"]]
        return [first | {"content": "\n\n".join(filter(None, texts))}, *rest]

    def _merge_system_message(self, messages: list[Message]) -> list[Message]:
        """Move the system message into the first user message, if the template would drop it."""
        drops_system = self._content_format.roles_rendered & {"system", "user"} == {"user"}
        if not drops_system or [message["role"] for message in messages[:2]] != ["system", "user"]:
            return messages
        log.warning("The system message goes before the user's, since the chat template leaves out a system message.")
        return [messages[1] | {"content": f"{messages[0]['content']}\n\n{messages[1]['content']}"}, *messages[2:]]

    def render(
        self,
        messages: list[Message],
        variables: Mapping[str, Any],
        add_generation_prompt: bool,
        adapt: Adapter,
        has_tools: bool,
    ) -> str:
        """Render messages to marked text (see `markup.py`), for `encode` to encode."""
        encoder = self._encoder_with_tools if has_tools else self.encoder

        def marked_with(mark: Callable[[str], str]) -> tuple[list[Message], dict[str, Any]]:
            # A variable that stands for a special token, such as eos_token, is the template's own to write.
            values = {k: to_json_data(v, str.__str__ if k.endswith("_token") else mark) for k, v in variables.items()}
            return adapt(to_json_data(messages, mark), values | {"add_generation_prompt": add_generation_prompt})

        messages = self._merge_system_message(self._with_opening(messages))
        given = marked_with(str.__str__)
        text = self._render(*given)
        self._reject_dropped_roles(*given)
        self._warn_of_dropped_turns(messages, text)
        # Marks must not change the rendering. If they do, as when a template looks for <think>, try with fewer.
        for mark in (encoder.mark_first_characters, encoder.mark_names):
            if (marked := marked_with(mark)) == given:
                return text
            if (marked_text := copy_marks(text, encoder.settle_marks(self._render(*marked)))) is not None:
                return encoder.prune_marks(marked_text)
        raise InputError("A message holds a special token's name, which this chat template can't keep as text.")

    def _reject_dropped_roles(self, messages: list[Message], variables: Mapping[str, Any]) -> None:
        """Raise an error if the template would drop a message that has an unusual role or position."""
        rendered = self._content_format.roles_rendered | {"user", "assistant"}
        slots = {
            i: nonce()
            for i, message in enumerate(messages)
            if message["content"] and (message["role"] not in rendered or (i and message["role"] == "system"))
        }
        if slots:
            tried = [message | {"content": slots[i]} if i in slots else message for i, message in enumerate(messages)]
            text = self._render(tried, variables)
            if dropped := [messages[i]["role"] for i, slot in slots.items() if slot not in text]:
                raise InputError(f"The model's chat template has no place for a {dropped[0]} message here.")

    @staticmethod
    def _warn_of_dropped_turns(messages: list[Message], text: str) -> None:
        """Warn if a user message is missing from the text, since some templates keep only the last few turns."""
        for message in messages:
            words = re.findall(r"[^\W\d]{3,}", message["content"][:200])
            if message["role"] == "user" and words and not any(word in text or word.upper() in text for word in words):
                log.warning("The model's chat template leaves out a user message.")

    def _find_delimiters(self, *roles: str) -> TurnDelimiters | None:
        if (text := self._probe(roles)) is None:
            return None
        slots = _SLOTS[: len(roles)]
        answer = roles.index("assistant")
        before, found, after = text.partition(slots[answer])
        if not found:
            return TurnDelimiters(full_text=text)
        return TurnDelimiters(before.rpartition(slots[answer - 1])[2], after.split(slots[-1])[0], text)

    @cached_property
    def _final_delimiters(self) -> TurnDelimiters:
        """Return the delimiters of an answer that ends the conversation."""
        turns = ("user", "assistant")
        return self._find_delimiters(*turns) or self._find_delimiters("system", *turns) or TurnDelimiters()

    @cached_property
    def delimiters(self) -> TurnDelimiters:
        """Return the delimiters of an earlier answer, which have no markup for thinking."""
        turns = ("user", "assistant", "user")
        return self._find_delimiters("system", *turns) or self._find_delimiters(*turns) or self._final_delimiters

    def added_ids(self, text: str) -> list[int]:
        """Return the added tokens, other than whitespace, that occur in some of the template's text, in order."""
        added = self._tokenizer.inner.get_added_tokens_decoder()
        present = {i: each.content for i, each in added.items() if each.content.strip() and each.content in text}
        return sorted(present, key=lambda token: (text.index(present[token]), -len(present[token])))

    @cached_property
    def encoder(self) -> ControlTokenEncoder:
        """Treat the tokens that delimit turns as control tokens too, since fine-tunes often don't mark them special."""
        tokenizer = self._tokenizer
        added = tokenizer.inner.get_added_tokens_decoder()
        ends = [token for token in tokenizer.eos_ids if token in added]
        delimiting = self.added_ids(self.delimiters.full_text)
        return ControlTokenEncoder(tokenizer, {*tokenizer.special_ids, *ends, *delimiting})

    @cached_property
    def _encoder_with_tools(self) -> ControlTokenEncoder:
        """Treat every marker as a control token, so that no tool's result can close its own part or forge a call."""
        added = self._tokenizer.inner.get_added_tokens_decoder()
        markers = [token for token, each in added.items() if MARKER.fullmatch(each.content)]
        return ControlTokenEncoder(self._tokenizer, {*self.encoder.control_ids, *markers})

    def encode(self, marked: str) -> list[int]:
        """Encode text from `render`. Only text that has marks can need the wider set of control tokens."""
        return (self.encoder if marked == strip_marks(marked) else self._encoder_with_tools).encode(marked)

    @cached_property
    def end_ids(self) -> list[int]:
        """Return the tokens that end an assistant's turn or open the next, even if no config lists them as EOS."""
        ids = self.added_ids(self._final_delimiters.after_answer)[:1] + self.added_ids(self.delimiters.after_answer)[:1]
        return [token for token in dict.fromkeys(ids) if token < self._tokenizer.size]

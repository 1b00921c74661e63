"""Conversations as ids: up to where the assistant writes, and with an answer in the template's own tokens."""

import logging
from collections.abc import Mapping
from contextlib import suppress
from functools import cached_property
from typing import Any, NamedTuple

from unembed.arrays import common_prefix_length
from unembed.chat.markup import nonce, unmarked
from unembed.chat.messages import Message, is_continued
from unembed.chat.template import THINKING, ChatTemplate
from unembed.errors import InputError
from unembed.settings.call import Settings
from unembed.text.tokenizer import Tokenizer

log = logging.getLogger(__name__)
_SLOT = nonce()  # stands in for an answer, to find its place in a rendering
_TAIL = 256  # characters before an answer that could affect how it is tokenised


class GenerationPrompt(NamedTuple):
    """A conversation up to where an answer starts."""

    marked: str
    ids: list[int]
    owes_space: bool  # the answer's first token begins with a space that is the template's, or that ends `marked`
    closing: str = ""  # what the template writes after the answer

    @property
    def text(self) -> str:
        return unmarked(self.marked)


class Answer(NamedTuple):
    context: list[int]
    text: str  # as the template writes it
    ids: list[int]


class ChatEncoder:
    def __init__(self, template: ChatTemplate, tokenizer: Tokenizer) -> None:
        self.template = template
        self._tokenizer = tokenizer

    def _variables(self, settings: Settings, think_by_default: bool) -> dict[str, Any]:
        variables = dict(settings.template_vars)
        if settings.think is not None:
            variables |= dict.fromkeys(THINKING, settings.think)
            if not self.template.has_thinking_switch:
                log.warning("The model's chat template has no switch for thinking.")
        elif not think_by_default:
            variables = dict.fromkeys(THINKING, False) | variables
        return variables

    def _backed_up(self, marked: str) -> GenerationPrompt:
        """Without a final space, which models expect at the start of the next token."""
        return GenerationPrompt(marked, self.template.markup.encode(marked.removesuffix(" ")), marked.endswith(" "))

    def _before_a_word(self, marked: str) -> GenerationPrompt:
        """The tokens that this text has when a word follows it, which may differ from those it has at an end."""
        token_bytes = self._tokenizer.token_bytes
        word = self._tokenizer.sample_word
        ids = self.template.markup.encode(marked + word)
        taken = b""
        while ids and len(taken.lstrip(b" ")) < len(word.encode()):
            taken = token_bytes.piece(ids.pop()).bytes + taken
        if taken == word.encode() and ids and token_bytes.piece(ids[-1]).bytes == b" ":
            taken = token_bytes.piece(ids.pop()).bytes + taken
        if taken.removeprefix(b" ") != word.encode():  # the word merged with the text
            return self._backed_up(marked)
        return GenerationPrompt(marked, ids, owes_space=taken.startswith(b" "))

    def _render_extended(self, messages: list[Message], text: str, variables: Mapping[str, Any]) -> str:
        last = messages[-1] | {"content": messages[-1]["content"] + text}
        return self.template.render([*messages[:-1], last], variables, open_answer=False)

    def _opening_of_last(self, messages: list[Message], variables: Mapping[str, Any]) -> GenerationPrompt:
        """Where the last message's content ends. If it has none yet, that is where the template starts such a turn."""
        before, found, after = self._render_extended(messages, _SLOT, variables).rpartition(_SLOT)
        if messages[-1]["content"]:
            if not found:
                raise InputError("The chat template leaves out the last message, so it can't be continued.")
            return self._backed_up(before)._replace(closing=after)
        if not found or any(map(variables.get, THINKING)):  # then the turn starts with the thinking
            before = self.template.render(messages[:-1], variables, open_answer=True)
        return self._before_a_word(before)._replace(closing=after if found else "")

    @staticmethod
    def with_answer_turn(messages: list[Message]) -> list[Message]:
        """A last message of the assistant's is continued."""
        return messages if messages[-1]["role"] == "assistant" else [*messages, {"role": "assistant", "content": ""}]

    def opening_of_answer(self, messages: list[Message], settings: Settings) -> GenerationPrompt:
        """Where an answer is scored, constrained or inspected."""
        return self._opening_of_last(self.with_answer_turn(messages), self._variables(settings, think_by_default=False))

    def opening_of_turn(self, messages: list[Message], settings: Settings) -> GenerationPrompt:
        """Where the model is left to write freely, thinking included."""
        variables = self._variables(settings, think_by_default=True)
        messages = self.with_answer_turn(messages)
        if is_continued(messages):
            return self._opening_of_last(messages, variables)
        return self._backed_up(self.template.render(messages[:-1], variables, open_answer=True))

    @cached_property
    def answers_start_with_space(self) -> bool:
        with suppress(InputError):
            return self._before_a_word(self.template.frame.before_answer).owes_space
        return False

    def answers(
        self, messages: list[Message], texts: list[str], settings: Settings
    ) -> tuple[GenerationPrompt, list[Answer]]:
        """Each text as the rest of the last message."""
        variables = self._variables(settings, think_by_default=False)
        opening = self._opening_of_last(messages, variables)
        if messages[-1]["content"]:
            return opening, [self._apart(opening, text) for text in texts]
        tail = self._before_a_word(opening.marked[-_TAIL:])
        ids_at_an_end = self._backed_up(tail.marked).ids
        answers = []
        for text in texts:
            rendered = self._render_extended(messages, text, variables).removesuffix(opening.closing)
            if rendered.startswith(opening.marked):
                answers.append(self._joined(opening, tail, ids_at_an_end, rendered[len(opening.marked) :]))
            else:
                answers.append(self._elsewhere(opening, rendered, text))
        return opening, answers

    def _apart(self, opening: GenerationPrompt, text: str) -> Answer:
        text = f" {text}" if opening.owes_space else text
        return Answer(opening.ids, text, self.template.markup.encode_continuation(text))

    def _joined(
        self, opening: GenerationPrompt, tail: GenerationPrompt, ids_at_an_end: list[int], marked_answer: str
    ) -> Answer:
        """Tokenised with the end of the opening, which is enough to get the tokens of the whole rendering."""
        joint = self.template.markup.encode(tail.marked + marked_answer)
        kept = common_prefix_length(joint, tail.ids)
        start = max(kept, common_prefix_length(joint, ids_at_an_end))
        context = opening.ids
        if start != kept or kept != len(tail.ids):
            context = opening.ids[: len(opening.ids) - (len(tail.ids) - kept)] + joint[kept:start]
        text = unmarked(marked_answer)
        return Answer(context, f" {text}" if opening.marked.endswith(" ") else text, joint[start:])

    def _elsewhere(self, opening: GenerationPrompt, rendered: str, text: str) -> Answer:
        """The answer changed what comes before it, as one with its own reasoning does. It starts at the change."""
        shared = common_prefix_length(opening.marked, rendered)
        if shared == len(rendered):
            return self._apart(opening, text)  # the template doesn't write answers at all
        ids = self.template.markup.encode(rendered)
        start = common_prefix_length(ids, opening.ids)
        return Answer(ids[:start], unmarked(rendered[shared:]), ids[start:])

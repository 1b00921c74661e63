"""Encode a conversation as a prompt, and encode answers to it exactly as the chat template would."""

import logging
from collections.abc import Mapping
from contextlib import suppress
from functools import cached_property
from typing import Any, NamedTuple

from unembed.arrays import common_prefix_length
from unembed.chat.answer_format import AnswerFormat, ThinkingMarkers
from unembed.chat.markup import nonce, strip_marks
from unembed.chat.messages import Message, is_continued
from unembed.chat.probing import learn_thinking
from unembed.chat.reasoning import place_reasoning, separate_reasoning
from unembed.chat.template import THINKING_VARIABLES, ChatTemplate
from unembed.chat.tool_forms import ToolForm
from unembed.errors import InputError
from unembed.settings.call import Settings
from unembed.text.tokenizer import Tokenizer

log = logging.getLogger(__name__)
_SLOT = nonce()  # This stands in for an answer, to find its place in the rendered text.
_TAIL_CHARACTERS = 256  # Only this much text before an answer can affect its tokens.


class GenerationPrompt(NamedTuple):
    """A generation prompt is a rendered conversation, up to the point at which an answer starts."""

    marked: str
    ids: list[int]
    requires_space: bool  # The answer's first token must begin with a space that belongs to the prompt.
    suffix: str = ""  # The template writes this after the answer.

    @property
    def text(self) -> str:
        return strip_marks(self.marked)


class EncodedAnswer(NamedTuple):
    context: list[int]
    text: str  # This is the answer as the template renders it.
    ids: list[int]


def _with_thinking_switch(settings: Settings, think_by_default: bool) -> dict[str, Any]:
    """Return the template's variables, with thinking switched on or off unless that is left to the template."""
    variables = dict(settings.template_vars)
    if settings.think is not None:
        return variables | dict.fromkeys(THINKING_VARIABLES, settings.think)
    if settings.think_tokens is None and think_by_default:
        return variables
    return dict.fromkeys(THINKING_VARIABLES, bool(settings.think_tokens)) | variables


class ChatEncoder:
    def __init__(self, template_source: str, tokenizer: Tokenizer) -> None:
        self.template = ChatTemplate(template_source, tokenizer)
        self._tokenizer = tokenizer

    @cached_property
    def thinking(self) -> ThinkingMarkers | None:
        """Return the markers of the model's reasoning, or None if it has none."""
        return learn_thinking(self.template)

    @cached_property
    def tool_form(self) -> ToolForm:
        return ToolForm(self.template)

    def _render(self, messages: list[Message], variables: Mapping[str, Any], add_generation_prompt: bool) -> str:
        """Render a conversation with its reasoning, tools and calls put where the template wants them."""
        has_tools = bool(variables.get("tools")) or any("tool_calls" in message for message in messages)
        earlier = len(messages) if add_generation_prompt else len(messages) - 1
        if self.thinking:
            messages = [separate_reasoning(each, self.thinking) for each in messages[:earlier]] + messages[earlier:]

        def adapt(messages: list[Message], variables: dict[str, Any]) -> tuple[list[Message], dict[str, Any]]:
            messages = place_reasoning(messages, self.thinking) if self.thinking else messages
            return self.tool_form.adapt(messages, variables) if has_tools else (messages, variables)

        return self.template.render(messages, variables, add_generation_prompt, adapt, has_tools)

    def answer_format(
        self, messages: list[Message], prompt: GenerationPrompt, settings: Settings, think_by_default: bool
    ) -> AnswerFormat:
        """Return what may follow a prompt from `prompt_for_turn`, which thinks by default, or `prompt_for_answer`."""
        calls = self.tool_form.syntax if settings.tools else None
        if not (markers := self.thinking):
            return AnswerFormat(calls=calls)
        if is_continued(messages):
            text = messages[-1]["content"].lstrip()
            is_open, may_open = text.startswith(markers.opening) and markers.closing not in text, False
        else:
            text = prompt.text.rstrip()
            is_open = text.endswith((markers.opening + markers.after_opening).rstrip())
            is_asked = any(map(_with_thinking_switch(settings, think_by_default).get, THINKING_VARIABLES))
            may_open = (think_by_default or is_asked) and not text.endswith(markers.closing)
        return AnswerFormat(markers if is_open or may_open else None, is_open, calls)

    def _variables(self, settings: Settings, think_by_default: bool) -> dict[str, Any]:
        if settings.think is not None and not self.template.has_thinking_switch:
            log.warning("The model's chat template has no switch for thinking.")
        tools = {"tools": settings.tools} if settings.tools and settings.tool_choice != "none" else {}
        return _with_thinking_switch(settings, think_by_default) | tools

    def _without_final_space(self, marked: str) -> GenerationPrompt:
        """Encode the text without its final space, which models expect at the start of the next token."""
        return GenerationPrompt(marked, self.template.encode(marked.removesuffix(" ")), marked.endswith(" "))

    def _encode_before_word(self, marked: str) -> GenerationPrompt:
        """Encode the text as if a word followed it, which can give other tokens than at the end of a text."""
        token_bytes = self._tokenizer.token_bytes
        word = self._tokenizer.sample_word
        ids = self.template.encode(marked + word)
        popped = b""
        while ids and len(popped.lstrip(b" ")) < len(word.encode()):
            popped = token_bytes.piece(ids.pop()).bytes + popped
        if popped == word.encode() and ids and token_bytes.piece(ids[-1]).bytes == b" ":
            popped = token_bytes.piece(ids.pop()).bytes + popped
        if popped.removeprefix(b" ") != word.encode():  # The word merged with the text before it.
            return self._without_final_space(marked)
        return GenerationPrompt(marked, ids, popped.startswith(b" "))

    def _render_extended(self, messages: list[Message], text: str, variables: Mapping[str, Any]) -> str:
        """Render the conversation with `text` appended to its last message."""
        last = messages[-1] | {"content": messages[-1]["content"] + text}
        return self._render([*messages[:-1], last], variables, add_generation_prompt=False)

    def _prompt_at_end(self, messages: list[Message], variables: Mapping[str, Any]) -> GenerationPrompt:
        """Encode up to the end of the last message's content or, if that is empty, to where its turn starts."""
        before, found, after = self._render_extended(messages, _SLOT, variables).rpartition(_SLOT)
        if messages[-1]["content"]:
            if not found:
                raise InputError("The chat template leaves out the last message, so it can't be continued.")
            return self._without_final_space(before)._replace(suffix=after)
        if not found or any(map(variables.get, THINKING_VARIABLES)):  # Thinking comes before the content.
            before = self._render(messages[:-1], variables, add_generation_prompt=True)
        return self._encode_before_word(before)._replace(suffix=after if found else "")

    @staticmethod
    def with_answer_turn(messages: list[Message]) -> list[Message]:
        """Append an empty assistant message, unless the last message is already the assistant's."""
        if "tool_calls" in messages[-1]:
            raise InputError("The last message has tool calls, so add each result as a message with the role `tool`.")
        return messages if messages[-1]["role"] == "assistant" else [*messages, {"role": "assistant", "content": ""}]

    def prompt_for_answer(self, messages: list[Message], settings: Settings) -> GenerationPrompt:
        """Encode the prompt for an answer that is scored, constrained or inspected. Thinking is off by default."""
        return self._prompt_at_end(self.with_answer_turn(messages), self._variables(settings, think_by_default=False))

    def prompt_for_turn(self, messages: list[Message], settings: Settings) -> GenerationPrompt:
        """Encode the prompt for an unconstrained turn, in which the template decides whether the model thinks."""
        variables = self._variables(settings, think_by_default=True)
        messages = self.with_answer_turn(messages)
        if is_continued(messages):
            return self._prompt_at_end(messages, variables)
        return self._without_final_space(self._render(messages[:-1], variables, add_generation_prompt=True))

    @cached_property
    def answers_start_with_space(self) -> bool:
        with suppress(InputError):
            return self._encode_before_word(self.template.delimiters.before_answer).requires_space
        return False

    def encode_answers(
        self, messages: list[Message], texts: list[str], settings: Settings
    ) -> tuple[GenerationPrompt, list[EncodedAnswer]]:
        """Encode the conversation, and each of `texts` as the rest of its last message."""
        variables = self._variables(settings, think_by_default=False)
        prompt = self._prompt_at_end(messages, variables)
        if messages[-1]["content"]:
            return prompt, [self._encode_separately(prompt, text) for text in texts]
        tail = self._encode_before_word(prompt.marked[-_TAIL_CHARACTERS:])
        tail_ids_alone = self._without_final_space(tail.marked).ids
        answers = []
        for text in texts:
            rendered = self._render_extended(messages, text, variables).removesuffix(prompt.suffix)
            if rendered.startswith(prompt.marked):
                answers.append(self._encode_jointly(prompt, tail, tail_ids_alone, rendered[len(prompt.marked) :]))
            else:
                answers.append(self._encode_from_divergence(prompt, rendered, text))
        return prompt, answers

    def _encode_separately(self, prompt: GenerationPrompt, text: str) -> EncodedAnswer:
        text = f" {text}" if prompt.requires_space else text
        return EncodedAnswer(prompt.ids, text, self.template.encoder.encode_continuation(text))

    def _encode_jointly(
        self, prompt: GenerationPrompt, tail: GenerationPrompt, tail_ids_alone: list[int], marked_answer: str
    ) -> EncodedAnswer:
        """Encode an answer together with the prompt's tail, which gives the same tokens as the whole text would."""
        joint = self.template.encode(tail.marked + marked_answer)
        kept = common_prefix_length(joint, tail.ids)
        start = max(kept, common_prefix_length(joint, tail_ids_alone))
        context = prompt.ids
        if start != kept or kept != len(tail.ids):
            context = prompt.ids[: len(prompt.ids) - (len(tail.ids) - kept)] + joint[kept:start]
        text = strip_marks(marked_answer)
        return EncodedAnswer(context, f" {text}" if prompt.marked.endswith(" ") else text, joint[start:])

    def _encode_from_divergence(self, prompt: GenerationPrompt, rendered: str, text: str) -> EncodedAnswer:
        """Encode an answer that changes the text before it, as one with its own reasoning does, from that change."""
        shared = common_prefix_length(prompt.marked, rendered)
        if shared == len(rendered):
            return self._encode_separately(prompt, text)  # The template doesn't render answers at all.
        ids = self.template.encode(rendered)
        start = common_prefix_length(ids, prompt.ids)
        return EncodedAnswer(ids[:start], strip_marks(rendered[shared:]), ids[start:])

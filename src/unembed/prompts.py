"""Encode a prompt, which is a text, a list of token ids or a conversation.

Models expect a space at the start of a word's token, so a prompt's final space is healed. `The cat ` is encoded as `The
cat`, the next token must start with a space, as ` sat` does, and that space is stripped from the output, which is
`sat`. A template that writes `[/INST] answer` is handled in the same way. Where a space is likely but not certain, as
before an unconstrained answer, it is stripped but not required.
"""

import logging
from collections.abc import Mapping, Sequence
from functools import cached_property
from numbers import Integral
from typing import TYPE_CHECKING, Any, NamedTuple

from unembed.arrays import Ints
from unembed.chat.answer_format import AnswerFormat
from unembed.chat.messages import Message, character_count, conversation, is_continued, transcript
from unembed.checkpoint.files import TEMPLATES
from unembed.checkpoint.locate import Checkpoint
from unembed.errors import CheckpointError, InputError, PromptTooLong, SettingError
from unembed.settings.call import MAX_TEXT_CHARACTERS, Settings
from unembed.text.dropped_text import find_dropped_text
from unembed.text.tokenizer import Tokenizer

if TYPE_CHECKING:
    from unembed.chat.encoding import ChatEncoder

log = logging.getLogger(__name__)
type Prompt = str | Sequence[int] | Ints | Sequence[Mapping[str, Any]]
_MAX_CHARACTERS_PER_TOKEN = 32  # A prompt with more than this for each position is rejected untokenised.
_DOCUMENT_SEPARATORS = ("<|endoftext|>", "<|end_of_text|>", "<|begin_of_text|>", "<s>", "<bos>")


class EncodedPrompt(NamedTuple):
    """An encoded prompt has its ids, and the rules for the text that follows them."""

    text: str
    ids: list[int]
    end_ids: list[int]  # These tokens end generation.
    messages: Sequence[Message] = ()  # This is empty unless the prompt is a conversation.
    strips_space: bool = False  # A leading space belongs to the prompt, so it is stripped from the output.
    requires_space: bool = False  # The next token must start with a space.
    added_bos: str = ""  # This names a BOS token that is among the ids but not in the text.
    answer_format: AnswerFormat = AnswerFormat()

    @property
    def is_chat(self) -> bool:
        return bool(self.messages)


class IdPrompt(NamedTuple):
    """The caller gave this prompt as token ids."""

    ids: list[int]


def _check_length(length: int, what: str) -> None:
    if length > MAX_TEXT_CHARACTERS:
        raise InputError(f"The {what} has {length:,} characters, and the limit is {MAX_TEXT_CHARACTERS:,}. Split it.")


def check_text(text: object, what: str = "text") -> str:
    """Return `text` if it is a string within the size limit. `what` is its name in error messages."""
    if not isinstance(text, str):
        raise InputError(f"The {what} must be a string, not {type(text).__name__}.")
    _check_length(len(text), what)
    return text


class PromptEncoder:
    def __init__(self, checkpoint: Checkpoint, tokenizer: Tokenizer) -> None:
        self._checkpoint = checkpoint
        self.tokenizer = tokenizer

    def _load_chat(self) -> ChatEncoder | None:
        from unembed.chat.encoding import ChatEncoder
        from unembed.chat.template import read_template

        source = read_template(self._checkpoint, self.tokenizer)
        return ChatEncoder(source, self.tokenizer) if source else None

    @cached_property
    def chat(self) -> ChatEncoder:
        """Return the model's chat encoder, or raise an InputError if it has no chat template."""
        if not (self.tokenizer.config.get("chat_template") or self._checkpoint.tokenizer.gguf):
            self._checkpoint.tokenizer.fetch_missing(TEMPLATES)
        note = self.tokenizer.config.get("chat_template_note")
        if chat := self._load_chat():
            if note:
                log.warning("%s", note)
            return chat
        problem = f"{self._checkpoint.name} has no chat template. {note or ''}".rstrip()
        raise InputError(f"{problem} Use an instruction-tuned model, or give a plain prompt.")

    @property
    def has_chat_template(self) -> bool:
        location = self._checkpoint.tokenizer
        has_files = not location.gguf and any((location.folder / name).is_file() for name in TEMPLATES)
        return bool(has_files or self.tokenizer.config.get("chat_template"))

    @property
    def can_think(self) -> bool:
        """Return whether the model has markers for reasoning, so that its answers may have some."""
        return self.has_chat_template and self.chat.thinking is not None

    def _turn_delimiter_ids(self) -> list[int]:
        """Return the tokens between a question and its answer. As BOS, one would open a turn and not a document."""
        if not self.has_chat_template:
            return []
        try:
            chat = self._load_chat()
            return chat.template.added_ids(chat.template.delimiters.before_answer) if chat else []
        except CheckpointError:  # A broken template is no reason to reject plain text.
            return []

    @cached_property
    def start_ids(self) -> list[int]:
        """Return the ids that start a document: the BOS token or a document separator, if the model has either."""
        tokenizer = self.tokenizer
        if tokenizer.added_bos_ids:
            return tokenizer.added_bos_ids
        named = tokenizer.bos_ids + tokenizer.eos_ids
        separators = [token for token in map(tokenizer.inner.token_to_id, _DOCUMENT_SEPARATORS) if token is not None]
        delimiters = self._turn_delimiter_ids()
        if not delimiters:
            return named[:1]
        candidates = [*tokenizer.bos_ids, *separators, *tokenizer.eos_ids]
        return [token for token in candidates if token not in delimiters and token < tokenizer.size][:1] or named[:1]

    def parse(self, prompt: object, settings: Settings) -> str | IdPrompt | list[Message]:
        """Validate a prompt, and return it as a text, an IdPrompt or a list of messages."""
        if isinstance(prompt, str):
            check_text(prompt, "prompt")
            return conversation(prompt, settings.system) if settings.is_chat else prompt
        items = prompt.tolist() if hasattr(prompt, "tolist") else prompt
        if not isinstance(items, list | tuple) or not items:
            shown = "an empty list" if isinstance(items, list | tuple) else type(prompt).__name__
            raise InputError(f"A prompt must be a string, a list of messages or a list of token ids, not {shown}.")
        if not all(isinstance(item, Integral) and not isinstance(item, bool) for item in items):
            messages = conversation(items, settings.system if settings.is_chat else None)
            _check_length(character_count(messages), "conversation")
            return messages
        if settings.is_chat:
            raise SettingError("A prompt of token ids can't be combined with `chat`, `system` or `tools`.")
        vocab = self._checkpoint.spec.vocab
        if wrong := [token for token in items if not 0 <= token < vocab]:
            raise InputError(f"No token has the id {wrong[0]}: this model's ids run from 0 to {vocab - 1}.")
        return IdPrompt([int(token) for token in items])

    def with_bos(self, ids: list[int], bos: bool | None, default: list[int]) -> list[int]:
        """Prepend the BOS token if `bos` is true, or `default` if it is None, unless the ids have it."""
        start = default
        if bos:
            start = self.start_ids
            if not start:
                raise SettingError("This model has no BOS token, so `bos` can't add one.")
        if bos is False or ids[: len(start)] == start:
            return ids
        return start + ids

    def chat_with_bos(self, ids: list[int], bos: bool | None) -> list[int]:
        """Add or remove a conversation's BOS token as `bos` says. By default, the template decides."""
        if bos is False and ids[: len(self.start_ids)] == self.start_ids:
            return ids[len(self.start_ids) :]
        # A GGUF file's template may leave the BOS token to the tokenizer, since llama.cpp adds it to conversations too.
        return self.with_bos(ids, bos, default=self.tokenizer.added_bos_ids if self._checkpoint.tokenizer.gguf else [])

    def _added_names(self, text_ids: list[int], started: list[int]) -> str:
        return "".join(self.tokenizer.piece(token).text for token in started[: max(0, len(started) - len(text_ids))])

    def encode_text(self, text: str, bos: bool | None, heal_space: bool) -> EncodedPrompt:
        """Encode a plain text. `heal_space` moves a final space from the prompt to the next token."""
        tokenizer = self.tokenizer
        requires_space = heal_space and text.endswith(" ") and bool(tokenizer.token_bytes.space_ids)
        text_ids = tokenizer.encode(text[:-1] if requires_space else text)
        ids = self.with_bos(text_ids, bos, tokenizer.added_bos_ids if text_ids else self.start_ids)
        if not ids:
            raise InputError("The prompt is empty and there is no BOS token, so the model has nothing to read.")
        strips_space = requires_space or (not text and tokenizer.adds_space)
        if tokenizer.token_bytes.implies_spaces and text[-1:].isspace():
            strips_space = True
            requires_space = requires_space and not tokenizer.token_bytes.marks_word_ends
        return EncodedPrompt(
            text, ids, tokenizer.eos_ids, (), strips_space, requires_space, self._added_names(text_ids, ids)
        )

    def _encode_chat(self, messages: list[Message], settings: Settings, is_free: bool) -> EncodedPrompt:
        """Encode a conversation. `is_free` says that its answer is neither constrained nor inspected."""
        chat = self.chat
        prompt = (chat.prompt_for_turn if is_free else chat.prompt_for_answer)(messages, settings)
        end_ids = self.tokenizer.eos_ids + chat.template.end_ids
        if settings.tools and chat.tool_form.end_marker:
            end_ids += self.tokenizer.encode(chat.tool_form.end_marker)[-1:]
        ids = self.chat_with_bos(prompt.ids, settings.bos) or self.start_ids
        if not ids:
            raise InputError("The chat template writes nothing for these messages.")
        may_have_space = is_free and chat.answers_start_with_space and not is_continued(messages)
        return EncodedPrompt(
            prompt.text,
            ids,
            list(dict.fromkeys(end_ids)),
            messages,
            strips_space=prompt.requires_space or may_have_space,
            requires_space=prompt.requires_space and not self.tokenizer.token_bytes.implies_spaces,
            added_bos=self._added_names(prompt.ids, ids),
            answer_format=chat.answer_format(messages, prompt, settings, think_by_default=is_free),
        )

    def _encode(self, parsed: str | IdPrompt | list[Message], settings: Settings, inspecting: bool) -> EncodedPrompt:
        if isinstance(parsed, IdPrompt):
            text = self.tokenizer.token_bytes.bytes_of(parsed.ids).decode(errors="replace")
            ids = self.with_bos(parsed.ids, settings.bos, default=[])
            return EncodedPrompt(text, ids, self.tokenizer.eos_ids, added_bos=self._added_names(parsed.ids, ids))

        if isinstance(parsed, str):
            if settings.think is not None or settings.tools or settings.template_vars:
                log.warning("Thinking, tools and template variables do nothing for a plain prompt, only in a chat.")
            encoded = self.encode_text(parsed, settings.bos, heal_space=not inspecting)
        else:
            encoded = self._encode_chat(parsed, settings, is_free=not (inspecting or settings.constraints))
        if pieces := self.dropped_text(encoded):
            log.warning("The model won't see %s in the prompt: its tokenizer has no token for that.", pieces)
        return encoded

    def dropped_text(self, encoded: EncodedPrompt) -> str | None:
        """Return the pieces of the prompt that its tokenizer drops, quoted for a message, or else None."""
        text = encoded.text.removesuffix(" ") if encoded.requires_space else encoded.text
        start = self.tokenizer.added_bos_ids
        has_added_start = not encoded.is_chat and encoded.ids[: len(start)] == start
        return find_dropped_text(self.tokenizer, text, encoded.ids[len(start) :] if has_added_start else encoded.ids)

    def _encode_within_context(self, prompt: object, settings: Settings, inspecting: bool) -> EncodedPrompt:
        limit = self._checkpoint.spec.max_positions
        parsed = self.parse(prompt, settings)
        _ = settings.call_rules  # which rejects a `tool_choice` that the tools can't meet
        remedy = "Shorten it." if inspecting or settings.choice else "Shorten it, or use `slide` to read only its end."
        if settings.slide:
            return self._encode(parsed, settings, inspecting)
        if not isinstance(parsed, IdPrompt):
            characters = len(parsed) if isinstance(parsed, str) else character_count(parsed)
            characters += len(str(settings.tools)) if settings.tools else 0
            if characters > max(1 << 20, _MAX_CHARACTERS_PER_TOKEN * limit):
                raise PromptTooLong(
                    f"The prompt has {characters:,} characters, far beyond the context of {limit} tokens. {remedy}"
                )
        encoded = self._encode(parsed, settings, inspecting)
        if (count := len(encoded.ids)) > limit:
            raise PromptTooLong(f"The prompt has {count} tokens, but the model's context holds {limit}. {remedy}")
        return encoded

    def encode_for_generation(self, prompt: object, settings: Settings) -> EncodedPrompt:
        """Encode a prompt to generate from, and check that it fits the context."""
        return self._encode_within_context(prompt, settings, inspecting=False)

    def encode_for_inspection(self, prompt: object, settings: Settings) -> EncodedPrompt:
        """Encode a prompt to inspect. A text keeps its final space, and a conversation ends where its answer starts."""
        return self._encode_within_context(prompt, settings, inspecting=True)

    def encode_for_counting(self, prompt: object, settings: Settings) -> EncodedPrompt:
        """Encode a prompt as for inspection, but allow any length, and give an empty text no token of its own."""
        parsed = self.parse(prompt, settings)
        if parsed == "":
            return EncodedPrompt(
                "", self.with_bos([], settings.bos, self.tokenizer.added_bos_ids), self.tokenizer.eos_ids
            )
        return self._encode(parsed, settings, inspecting=True)

    def placeholder(self, settings: Settings) -> EncodedPrompt:
        """Return a placeholder prompt, on which settings can be checked before any real prompt has arrived."""
        if settings.is_chat:
            _ = self.chat.template.delimiters
        return EncodedPrompt("", self.with_bos([0], settings.bos, default=[]), self.tokenizer.eos_ids)

    def encode_continuation(self, prompt: EncodedPrompt, text: str, first: bool = True) -> list[int]:
        """Encode a text that comes after a prompt. `first` says that nothing comes between the two."""
        if first and prompt.is_chat and prompt.requires_space and not text.startswith(" "):
            text = f" {text}"
        ids = self.tokenizer.encode_continuation(check_text(text))
        pieces = find_dropped_text(self.tokenizer, text, ids)
        if pieces or (text and not ids):
            raise InputError(f"This model's tokenizer has no token for {pieces or repr(text)}.")
        return ids


def render_prompt(prompt: EncodedPrompt, markup: bool) -> str:
    """Return the text to show before the output. With `markup`, a conversation is shown as the model reads it."""
    if markup or not prompt.messages:
        return prompt.added_bos + prompt.text
    if prompt.messages[-1]["role"] == "assistant":
        return transcript(prompt.messages)
    return f"{transcript(prompt.messages)}\n\nassistant: "

"""How a plain prompt or a conversation becomes ids. `passages.py` builds on it for texts that are scored.

Models expect a space at the start of a word's token. So for `The cat `, the ids are those of `The cat`, and the prompt
*owes* a space: the next token has to start with one, as ` sat` does. That space is *hidden* from the text that is
written, which is `sat`. A template that writes `[/INST] answer` owes one in the same way. Where a space is likely but
needn't come, as before a free answer, it is only hidden.
"""

import logging
from collections.abc import Mapping, Sequence
from functools import cached_property
from numbers import Integral
from typing import TYPE_CHECKING, Any, NamedTuple

from unembed.arrays import Ints
from unembed.chat.messages import Message, conversation, is_continued, transcript
from unembed.checkpoint.files import TEMPLATES
from unembed.checkpoint.locate import Checkpoint
from unembed.errors import CheckpointError, InputError, PromptTooLong, SettingError
from unembed.settings.call import MAX_TEXT, Settings
from unembed.text.dropped_text import lost
from unembed.text.tokenizer import Tokenizer

if TYPE_CHECKING:
    from unembed.chat.encoding import ChatEncoder, GenerationPrompt

log = logging.getLogger(__name__)
type Prompt = str | Sequence[int] | Ints | Sequence[Mapping[str, Any]]
_SURELY_TOO_LONG = 32  # characters a token, on average
_DOCUMENT_SEPARATORS = ("<|endoftext|>", "<|end_of_text|>", "<|begin_of_text|>", "<s>", "<bos>")


class EncodedPrompt(NamedTuple):
    """A prompt, ready for what follows it to be written or inspected."""

    text: str
    ids: list[int]
    end_ids: list[int]  # the tokens that end what follows
    messages: Sequence[Message] = ()  # if it is a conversation
    hides_space: bool = False  # a space that starts what follows is the prompt's or the template's, and not the text's
    owes_space: bool = False  # and there has to be one
    added_start: str = ""  # the name of a start token that is among the ids, though the text doesn't have it

    @property
    def is_chat(self) -> bool:
        return bool(self.messages)


class IdPrompt(NamedTuple):
    """A prompt that was given as ids."""

    ids: list[int]


def check_text(text: object, what: str = "text") -> str:
    if not isinstance(text, str):
        raise InputError(f"The {what} must be a string, not {type(text).__name__}.")
    if len(text) > MAX_TEXT:
        raise InputError(f"The {what} has {len(text):,} characters, and the limit is {MAX_TEXT:,}. Split it.")
    return text


class PromptEncoder:
    def __init__(self, checkpoint: Checkpoint, tokenizer: Tokenizer) -> None:
        self._checkpoint = checkpoint
        self.tokenizer = tokenizer

    def _chat_if_any(self) -> ChatEncoder | None:
        from unembed.chat.encoding import ChatEncoder
        from unembed.chat.template import ChatTemplate, template_source

        source = template_source(self._checkpoint, self.tokenizer)
        return ChatEncoder(ChatTemplate(source, self.tokenizer), self.tokenizer) if source else None

    @cached_property
    def chat(self) -> ChatEncoder:
        if not self.tokenizer.config.get("chat_template"):
            self._checkpoint.tokenizer.fetch_missing(TEMPLATES)
        if chat := self._chat_if_any():
            return chat
        name = self._checkpoint.name
        raise InputError(f"{name} has no chat template. Use an instruction-tuned model, or give a plain prompt.")

    @property
    def has_chat_template(self) -> bool:
        has_files = any((self._checkpoint.tokenizer.folder / name).is_file() for name in TEMPLATES)
        return bool(has_files or self.tokenizer.config.get("chat_template"))

    def _turn_markers(self) -> list[int]:
        """The tokens between a question and its answer. As a start, one would open a turn rather than a document."""
        if not self.has_chat_template:
            return []
        try:
            chat = self._chat_if_any()
            return chat.template.added_ids(chat.template.frame.before_answer) if chat else []
        except CheckpointError:  # a broken template is no reason to refuse plain text
            return []

    @cached_property
    def start_ids(self) -> list[int]:
        """What precedes a document, if the model has a token for that."""
        tokenizer = self.tokenizer
        if tokenizer.added_start:
            return tokenizer.added_start
        named = tokenizer.bos_ids + tokenizer.eos_ids
        separators = [token for token in map(tokenizer.inner.token_to_id, _DOCUMENT_SEPARATORS) if token is not None]
        markers = self._turn_markers()
        if not markers:
            return named[:1]
        candidates = [*tokenizer.bos_ids, *separators, *tokenizer.eos_ids]
        return [token for token in candidates if token not in markers and token < tokenizer.size][:1] or named[:1]

    def understood(self, prompt: object, settings: Settings) -> str | IdPrompt | list[Message]:
        """Which of the three kinds a prompt is, checked."""
        if isinstance(prompt, str):
            check_text(prompt, "prompt")
            return conversation(prompt, settings.system) if settings.is_chat else prompt
        items = prompt.tolist() if hasattr(prompt, "tolist") else prompt
        if not isinstance(items, list | tuple) or not items:
            shown = "an empty list" if isinstance(items, list | tuple) else type(prompt).__name__
            raise InputError(f"A prompt must be a string, a list of messages or a list of token ids, not {shown}.")
        if not all(isinstance(item, Integral) and not isinstance(item, bool) for item in items):
            messages = conversation(items, settings.system if settings.is_chat else None)
            check_text("".join(message["content"] for message in messages), "conversation")
            return messages
        if settings.is_chat:
            raise SettingError("Token ids are read as they are, so they don't go with `chat` or `system`.")
        vocab = self._checkpoint.spec.vocab
        if wrong := [token for token in items if not 0 <= token < vocab]:
            raise InputError(f"No token has the id {wrong[0]}: this model's run from 0 to {vocab - 1}.")
        return IdPrompt([int(token) for token in items])

    def started(self, ids: list[int], bos: bool | None, by_default: list[int]) -> list[int]:
        """The ids with or without the start token. What was written as their start is never doubled."""
        start = by_default
        if bos:
            start = self.start_ids
            if not start:
                raise SettingError("This model has no start token, so `bos` can't force one.")
        if bos is False or ids[: len(start)] == start:
            return ids
        return start + ids

    def chat_started(self, ids: list[int], bos: bool | None) -> list[int]:
        """A template writes its own start token, if it wants one."""
        if bos is False and ids[: len(self.start_ids)] == self.start_ids:
            return ids[len(self.start_ids) :]
        return self.started(ids, bos, by_default=[])

    def _added(self, own: list[int], started: list[int]) -> str:
        return "".join(self.tokenizer.piece(token).text for token in started[: max(0, len(started) - len(own))])

    def plain(self, text: str, bos: bool | None, back_up: bool) -> EncodedPrompt:
        """With `back_up`, a final space is left out: models expect it at the start of the next word's token."""
        tokenizer = self.tokenizer
        owes_space = back_up and text.endswith(" ") and bool(tokenizer.token_bytes.space_ids)
        own = tokenizer.encode(text[:-1] if owes_space else text)
        ids = self.started(own, bos, tokenizer.added_start if own else self.start_ids)
        if not ids:
            raise InputError("The prompt is empty and there is no start token, so the model has nothing to read.")
        hides_space = owes_space or (not text and tokenizer.adds_space)
        if tokenizer.token_bytes.implies_spaces and text[-1:].isspace():
            hides_space = True
            owes_space = owes_space and not tokenizer.token_bytes.marks_word_ends
        return EncodedPrompt(text, ids, tokenizer.eos_ids, (), hides_space, owes_space, self._added(own, ids))

    def _from_opening(self, messages: list[Message], opening: GenerationPrompt, bos: bool | None) -> EncodedPrompt:
        end_ids = list(dict.fromkeys(self.tokenizer.eos_ids + self.chat.template.end_ids))
        ids = self.chat_started(opening.ids, bos) or self.start_ids
        if not ids:
            raise InputError("The chat template writes nothing for these messages.")
        owes_space = opening.owes_space and not self.tokenizer.token_bytes.implies_spaces
        added_start = self._added(opening.ids, ids)
        return EncodedPrompt(opening.text, ids, end_ids, messages, opening.owes_space, owes_space, added_start)

    def _encode(self, parsed: str | IdPrompt | list[Message], settings: Settings, inspecting: bool) -> EncodedPrompt:
        if isinstance(parsed, IdPrompt):
            text = self.tokenizer.token_bytes.bytes_of(parsed.ids).decode(errors="replace")
            ids = self.started(parsed.ids, settings.bos, by_default=[])
            return EncodedPrompt(text, ids, self.tokenizer.eos_ids, added_start=self._added(parsed.ids, ids))

        if isinstance(parsed, str):
            if settings.think is not None or settings.template_vars:
                log.warning("Thinking and template variables do nothing for a plain prompt, only in a chat.")
            encoded = self.plain(parsed, settings.bos, back_up=not inspecting)
        elif inspecting or settings.constraints:
            encoded = self._from_opening(parsed, self.chat.opening_of_answer(parsed, settings), settings.bos)
        else:
            encoded = self._from_opening(parsed, self.chat.opening_of_turn(parsed, settings), settings.bos)
            if self.chat.answers_start_with_space and not is_continued(parsed):
                encoded = encoded._replace(hides_space=True)
        if pieces := self.lost(encoded):
            log.warning("The model won't see %s in the prompt: its tokenizer has no token for that.", pieces)
        return encoded

    def lost(self, encoded: EncodedPrompt) -> str | None:
        text = encoded.text.removesuffix(" ") if encoded.owes_space else encoded.text
        start = self.tokenizer.added_start
        has_added_start = not encoded.is_chat and encoded.ids[: len(start)] == start
        return lost(self.tokenizer, text, encoded.ids[len(start) :] if has_added_start else encoded.ids)

    def _fitting(self, prompt: object, settings: Settings, inspecting: bool) -> EncodedPrompt:
        limit = self._checkpoint.spec.max_positions
        parsed = self.understood(prompt, settings)
        remedy = "Shorten it." if inspecting or settings.choice else "Shorten it, or use `slide` to read only its end."
        if settings.slide:
            return self._encode(parsed, settings, inspecting)
        if not isinstance(parsed, IdPrompt):
            characters = len(parsed) if isinstance(parsed, str) else sum(len(each["content"]) for each in parsed)
            if characters > max(1 << 20, _SURELY_TOO_LONG * limit):
                raise PromptTooLong(
                    f"The prompt has {characters:,} characters, far beyond the context of {limit} tokens. {remedy}"
                )
        encoded = self._encode(parsed, settings, inspecting)
        if (count := len(encoded.ids)) > limit:
            raise PromptTooLong(f"The prompt has {count} tokens, but the model's context holds {limit}. {remedy}")
        return encoded

    def to_continue(self, prompt: object, settings: Settings) -> EncodedPrompt:
        return self._fitting(prompt, settings, inspecting=False)

    def to_inspect(self, prompt: object, settings: Settings) -> EncodedPrompt:
        """A plain prompt is taken as it is, a final space included. A conversation ends where its answer starts."""
        return self._fitting(prompt, settings, inspecting=True)

    def to_count(self, prompt: object, settings: Settings) -> EncodedPrompt:
        """As for inspecting, but of any length, and an empty text needs no token to stand for it."""
        parsed = self.understood(prompt, settings)
        if parsed == "":
            return EncodedPrompt("", self.started([], settings.bos, self.tokenizer.added_start), self.tokenizer.eos_ids)
        return self._encode(parsed, settings, inspecting=True)

    def stand_in(self, settings: Settings) -> EncodedPrompt:
        """A prompt to try settings out on, before the real ones have come."""
        if settings.is_chat:
            _ = self.chat.template.frame
        return EncodedPrompt("", self.started([0], settings.bos, by_default=[]), self.tokenizer.eos_ids)

    def following(self, prompt: EncodedPrompt, text: str, first: bool = True) -> list[int]:
        """The tokens of a text that is asked about or typed after a prompt: straight after it, if `first`."""
        if first and prompt.is_chat and prompt.owes_space and not text.startswith(" "):
            text = f" {text}"
        ids = self.tokenizer.encode_continuation(check_text(text))
        pieces = lost(self.tokenizer, text, ids)
        if pieces or (text and not ids):
            raise InputError(f"This model's tokenizer has no token for {pieces or repr(text)}.")
        return ids


def shown_prompt(prompt: EncodedPrompt, markup: bool) -> str:
    """What goes before the text that the model writes."""
    if markup or not prompt.messages:
        return prompt.added_start + prompt.text
    if prompt.messages[-1]["role"] == "assistant":
        return transcript(prompt.messages)
    return f"{transcript(prompt.messages)}\n\nassistant: "

"""Tokenizes a text for scoring, as the context ids that are only read and the ids that are scored."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace

from unembed.chat.messages import Message
from unembed.errors import InputError
from unembed.prompts import IdPrompt, PromptEncoder, check_text
from unembed.settings.call import Settings
from unembed.text.dropped_text import find_dropped_text

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Passage:
    """The `ids` to score, after their `context`."""

    context: list[int]  # never empty
    ids: list[int]
    text: str
    byte_count: int  # of the part of the text that `ids` stand for
    start_token: str | None  # the BOS token's text, if the context begins with it
    window_start: list[int]  # the ids that every later window begins with
    unscored: int = 0  # the text's own first tokens, which are in the context

    @property
    def own_ids(self) -> list[int]:
        return self.context[len(self.context) - self.unscored :] + self.ids


class PassageEncoder:
    """Encodes texts to score, with the chat template and the BOS token that the `settings` ask for."""

    def __init__(self, prompts: PromptEncoder, settings: Settings) -> None:
        self._settings = settings
        self._prompts = prompts
        self._tokenizer = prompts.tokenizer

    def of_text(self, text: object, context: object) -> Passage:
        """Encode a text, token ids, or a conversation whose last message is the one to score."""
        if isinstance(text, str):
            return self._continuing([text], context, "the text", self._prompts.start_ids)[0]
        parsed = self._prompts.parse(text, self._settings)
        if isinstance(parsed, IdPrompt):
            return self._of_ids(parsed.ids, context)
        assert isinstance(parsed, list)
        if not is_empty(context):
            raise InputError("A conversation is its own context, so it can't be given another.")
        if len(parsed) < 2:
            raise InputError("To score `messages`, end them with the answer to score, or give choices.")
        return self._of_answers([*parsed[:-1], parsed[-1] | {"content": ""}], [parsed[-1]["content"]])[0]

    def of_choices(self, texts: Sequence[str], context: object) -> list[Passage]:
        """Encode choices. Their context is encoded like a prompt, so that they rank as they do in generation."""
        return self._continuing(texts, context, "a choice", start=[])

    def _continuing(self, texts: Sequence[str], context: object, what: str, start: list[int]) -> list[Passage]:
        """Encode texts after a context. `start` is the default BOS, with which a text's parts add up to its score."""
        if not all(map(check_text, texts)):
            raise InputError(f"There is nothing to score: {what} is empty.")
        parsed = self._prompts.parse("" if is_empty(context) else context, self._settings)
        if isinstance(parsed, list):
            return self._of_answers(self._prompts.chat.with_answer_turn(parsed), list(texts))
        if parsed == "":
            if len(texts) > 1 and not self._bos_ids:
                raise InputError("With no BOS token, choices need a context to follow.")
            return [self._of_document(text) for text in texts]
        before, requires_space = self._context(parsed)
        before = self._prompts.with_bos(before, self._settings.bos, start if isinstance(parsed, str) else [])
        if requires_space and all(text.startswith(" ") for text in texts):
            log.warning("The context ends in a space and the text starts with one, so two spaces are scored.")
        passages = []
        for text in texts:
            spaced = f" {text}" if requires_space else text
            passage = self._passage(before, self._tokenizer.encode_continuation(spaced), spaced)
            passages.append(replace(passage, text=text))
        return passages

    @property
    def _bos_ids(self) -> list[int]:
        return self._prompts.with_bos([], self._settings.bos, self._prompts.start_ids)

    def _context(self, context: str | IdPrompt) -> tuple[list[int], bool]:
        """Tokenize a context apart from the text, and say whether a space that ends it must move to the text."""
        if isinstance(context, IdPrompt):
            return self._prompts.with_bos(context.ids, self._settings.bos, default=[]), False
        encoded = self._prompts.encode_text(context, self._settings.bos, heal_space=True)
        _reject_dropped_text(self._prompts.dropped_text(encoded), "context")
        return encoded.ids, encoded.requires_space

    def _of_document(self, text: str) -> Passage:
        ids = self._tokenizer.encode(text)
        _reject_dropped_text(find_dropped_text(self._tokenizer, text, ids), "text")
        return self._from_the_start(ids, text, text.encode())

    def _of_ids(self, ids: list[int], context: object) -> Passage:
        data = self._tokenizer.token_bytes.bytes_of(ids)
        text = data.decode(errors="replace")
        if is_empty(context):
            return self._from_the_start(ids, text, data)
        parsed = self._prompts.parse(context, self._settings)
        start = []
        if isinstance(parsed, list):
            before = self._prompts.encode_for_inspection(context, self._settings).ids
        elif isinstance(parsed, str):
            before = self._prompts.encode_text(parsed, self._settings.bos, heal_space=False).ids
            start = self._prompts.start_ids
        else:
            before = parsed.ids
        return self._build(self._prompts.with_bos(before, self._settings.bos, start), ids, text, len(data))

    def _from_the_start(self, ids: list[int], text: str, data: bytes) -> Passage:
        """Put BOS before a text with no context. Without BOS, nothing predicts the first token, so it is unscored."""
        start = self._bos_ids
        unscored = len(start) if ids[: len(start)] == start and len(ids) > len(start) else 0
        if not start:
            unscored = 1
            if len(ids) == 1:
                raise InputError("There is nothing to score: with no BOS token, the first token is only context.")
        if not unscored:
            return self._build(start, ids, text, len(data))
        skipped = self._tokenizer.token_bytes.bytes_of(ids[:unscored])
        size = len(data) - len(skipped if data.startswith(b" ") else skipped.removeprefix(b" "))
        return replace(self._build(ids[:unscored], ids[unscored:], text, size), unscored=unscored)

    def _of_answers(self, messages: list[Message], texts: list[str]) -> list[Passage]:
        opening, answers = self._prompts.chat.encode_answers(messages, texts, self._settings)
        _reject_dropped_text(
            find_dropped_text(self._tokenizer, opening.text.removesuffix(" "), opening.ids), "conversation"
        )
        usual = self._prompts.chat_with_bos(opening.ids, self._settings.bos)  # one list, however many choices there are
        passages = []
        for given, (context, text, ids) in zip(texts, answers, strict=True):
            context = usual if context is opening.ids else self._prompts.chat_with_bos(context, self._settings.bos)
            passages.append(replace(self._passage(context or self._bos_ids, ids, text), text=given))
        return passages

    def _passage(self, context: list[int], ids: list[int], text: str) -> Passage:
        _reject_dropped_text(find_dropped_text(self._tokenizer, text, ids), "text")
        return self._build(context, ids, text, len(text.encode()))

    def _build(self, context: list[int], ids: list[int], text: str, text_size: int) -> Passage:
        """Build a Passage. Bytes that a normaliser drops, or that a tokenizer adds, don't count in bits per byte."""
        if not ids or not context:
            raise InputError("There is nothing to score: the text has no tokens, or none before it.")
        size = max(1, min(text_size, len(self._tokenizer.token_bytes.bytes_of(ids, context[-1]))))
        tokenizer = self._tokenizer
        known_starts = tokenizer.bos_ids + tokenizer.eos_ids + tokenizer.added_bos_ids
        start = self._prompts.start_ids if context[0] in tokenizer.special_ids or context[0] in known_starts else []
        if not start or context[: len(start)] != start:
            return Passage(context, ids, text, size, start_token=None, window_start=[])
        name = "".join(tokenizer.inner.id_to_token(token) or "" for token in start)
        return Passage(context, ids, text, size, name, start if self._settings.bos or tokenizer.added_bos_ids else [])


def is_empty(context: object) -> bool:
    return context is None or (isinstance(context, str | list | tuple) and not context)


def shown_context(context: object, settings: Settings) -> str:
    """Return the text that views show before the scored tokens."""
    if not isinstance(context, str):
        return ""
    return f"{context}\n" if settings.is_chat else context


def _reject_dropped_text(pieces: str | None, what: str) -> None:
    if pieces:
        raise InputError(
            f"The {what} can't be scored as it is: this model's tokenizer has no token for {pieces}. "
            "Remove or replace that."
        )

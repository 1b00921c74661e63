"""Keeps generated text within a list of choices, a regular expression or a JSON schema, using llguidance."""

import json
import re
from functools import lru_cache

import numpy as np
from llguidance import LLMatcher, LLTokenizer, regex_to_lark

from unembed.arrays import Mask
from unembed.backends.pages import common_length
from unembed.decoding.settings import Settings
from unembed.errors import InputError, UnembedError
from unembed.text.tokenizer import Tokenizer

# One line with the usual spaces. Given free white space, small models write little else.
_JSON_STYLE = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}


def _first_lines(message: str) -> str:
    """llguidance's complaint, without its pointers into a grammar that the user never wrote."""
    lines = [line.strip() for line in re.sub(r"^at \d+\(\d+\): ", "", message).split("<state>")[0].splitlines()]
    return " ".join(line for line in lines if any(map(str.isalpha, line)) and not line.partition(" |")[0].isdigit())[
        :300
    ]


def _literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", "\\u007f")  # the grammar's lexer refuses a bare DEL


@lru_cache(64)
def _checked(grammar: str, what: str) -> str:
    if problem := LLMatcher.validate_grammar(grammar):
        raise InputError(f"The {what} can't be used: {_first_lines(problem)}")
    return grammar


def grammar(settings: Settings, owes_space: bool = False) -> str:
    """The constraint in llguidance's terms. A bad one is refused here."""
    if settings.choice:
        what, rule = "list of choices", " | ".join(_literal(text) for text in settings.choice)
    elif settings.regex is not None:
        what, rule = "regular expression", f"/{regex_to_lark(settings.regex)}/" if settings.regex else '""'
    else:
        what, rule = "JSON schema", "%json " + json.dumps({**(settings.json_schema or {}), "x-guidance": _JSON_STYLE})
    space = '" " ' if owes_space else ""
    try:
        return _checked(LLMatcher.grammar_from_lark(f"start: {space}text\ntext: {rule}\n"), what)
    except UnicodeError as error:
        raise InputError(f"The {what} is not valid UTF-8.") from error


def vocabulary(tokenizer: Tokenizer) -> LLTokenizer:
    if not tokenizer.eos_ids:
        raise InputError("A constraint needs a model with an EOS token, and this one names none.")
    try:
        return LLTokenizer(tokenizer.inner.to_str(), eos_token=tokenizer.eos_ids)
    except ValueError as error:
        raise InputError(f"Constraints don't work with this tokenizer ({error}).") from error


class Constraint:
    """Answers for any continuation, rolling back as needed, so drafts can look ahead with it."""

    def __init__(self, grammar: str, vocabulary: LLTokenizer, size: int) -> None:
        self._matcher, self._size = LLMatcher(vocabulary, grammar, log_level=0), size
        self._consumed: list[int] = []
        self._masks: list[Mask | None] = []  # after each of the last few starts of `_consumed`, the longest last
        self._check(InputError)

    def _check(self, kind: type[UnembedError] = UnembedError) -> None:
        if self._matcher.is_error():
            raise kind(f"The constraint can't be met: {_first_lines(self._matcher.get_error())}")

    def allowed(self, generated: list[int]) -> Mask | None:
        """The tokens that may follow, or None if the text is complete and nothing can."""
        shared = common_length(self._consumed, generated)
        back = len(self._consumed) - shared
        if shared == len(generated) and back < len(self._masks):
            return self._masks[-1 - back]
        if back:
            self._matcher.rollback(back)
        self._masks = self._masks[: max(0, len(self._masks) - back)][-32:] if len(generated) == shared + 1 else []
        self._matcher.consume_tokens(generated[shared:])
        self._consumed = list(generated)
        self._check()
        mask = None
        if not self._matcher.is_stopped():
            bits = np.frombuffer(self._matcher.compute_bitmask(), np.uint8)
            mask = np.unpackbits(bits, count=self._size, bitorder="little").view(bool)
            self._check()
        self._masks.append(mask)
        return mask

"""Keeps generated text within a list of choices, a regular expression or a JSON schema, using llguidance."""

import json
import re
from collections import deque
from functools import lru_cache

import numpy as np
from llguidance import LLMatcher, LLTokenizer, regex_to_lark

from unembed.arrays import Mask
from unembed.backends.pages import common_length
from unembed.decoding.settings import Settings
from unembed.decoding.speculation import MAX_GUESSES
from unembed.errors import InputError, UnembedError
from unembed.text.tokenizer import Tokenizer

# One line with the usual spaces. Given free white space, small models write little else.
_JSON_STYLE = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
_STATES_KEPT = 2 * MAX_GUESSES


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


def _rule(settings: Settings) -> str:
    if settings.choice:
        return " | ".join(map(_literal, settings.choice))
    if settings.regex is not None:
        return f"/{regex_to_lark(settings.regex)}/" if settings.regex else '""'
    return "%json " + json.dumps({**(settings.json_schema or {}), "x-guidance": _JSON_STYLE})


def grammar(settings: Settings, owes_space: bool = False) -> str:
    """The constraint in llguidance's terms. A bad one is refused here."""
    what = "list of choices" if settings.choice else "JSON schema" if settings.regex is None else "regular expression"
    space = '" " ' if owes_space else ""
    try:
        return _checked(LLMatcher.grammar_from_lark(f"start: {space}text\ntext: {_rule(settings)}\n"), what)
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
    """Answers for the text so far, and for a draft's guesses beyond it.

    It goes back by keeping copies of the matcher, since after llguidance's own rollback a mask can be stale.
    """

    def __init__(self, grammar: str, vocabulary: LLTokenizer, size: int) -> None:
        self._size = size
        self._consumed: list[int] = []
        # The matcher and its mask after each of the last few starts of `_consumed`, the longest last.
        self._states = deque([self._state(LLMatcher(vocabulary, grammar, log_level=0), InputError)], _STATES_KEPT)

    def _state(self, matcher: LLMatcher, failure: type[UnembedError]) -> tuple[LLMatcher, Mask | None]:
        bits = None if matcher.is_stopped() else np.frombuffer(matcher.compute_bitmask(), np.uint8)
        if matcher.is_error():
            raise failure(f"The constraint can't be met: {_first_lines(matcher.get_error())}")
        return matcher, None if bits is None else np.unpackbits(bits, count=self._size, bitorder="little").view(bool)

    def allowed(self, generated: list[int]) -> Mask | None:
        """The tokens that may follow, or None if the text is complete and nothing can."""
        shared = common_length(self._consumed, generated)
        while shared < len(generated) and shared < len(self._consumed):
            self._consumed.pop()
            self._states.pop()
        for token in generated[shared:]:
            matcher = self._states[-1][0].deep_copy()
            matcher.consume_token(token)
            self._states.append(self._state(matcher, UnembedError))
            self._consumed.append(token)
        return self._states[len(generated) - len(self._consumed) - 1][1]

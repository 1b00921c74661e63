"""Constrained decoding to a regular expression, a JSON schema or a Lark grammar, using llguidance."""

import json
import re
import weakref
from collections import deque
from functools import lru_cache
from typing import NamedTuple

import numpy as np
from llguidance import LLMatcher, LLParserLimits, LLTokenizer, TokenizerWrapper, regex_to_lark

from unembed.arrays import Mask, common_prefix_length
from unembed.decoding.constraints.base import tokenizer_lru_cache
from unembed.decoding.constraints.schema_libraries import Schema
from unembed.decoding.constraints.schemas import MAX_ALTERNATIVES, enforceable
from unembed.errors import InputError, UnembedError
from unembed.prompts import EncodedPrompt
from unembed.settings.call import Settings
from unembed.text.tokenizer import Tokenizer

# JSON is kept to one line with the usual spaces. Given free white space, small models generate little else.
_JSON_STYLE = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
# This limits \d to ASCII. A model that doesn't want a digit would otherwise escape into other scripts' digits.
_ASCII_DIGITS = "d"
_MAX_ROLLBACK_TOKENS = 32  # Speculation never rolls back this many tokens.
_LIMITS = LLParserLimits(
    max_items_in_row=5 * MAX_ALTERNATIVES,
    step_max_items=100 * MAX_ALTERNATIVES,
    initial_lexer_fuel=50_000_000,
    step_lexer_fuel=20_000_000,
    verbose_errors=False,
)
_TOO_COMPLEX = re.compile("too (big|large|many|complex|expensive)|fuel|max is|limit", re.IGNORECASE)
# This matches a Lark string, comment or pattern, or a token's name such as <|end|>.
_LARK_PART = re.compile(r'"(?:\\.|[^"\\])*"|//.*|#.*|/(?P<pattern>(?:\\.|[^/\\])+)/|(?P<name><[^<>\s\[]+>)')
_KINDS = {"regex": "regular expression", "json_schema": "JSON schema", "grammar": "grammar"}


def _explain_error(message: str) -> str:
    """Reword an error from llguidance, without its pointers into a grammar that the user never wrote."""
    lines = [line.strip() for line in re.sub(r"^at \d+\(\d+\): ", "", message).splitlines()]
    words = " ".join(line for line in lines if any(map(str.isalpha, line)) and not line.partition(" |")[0].isdigit())
    words = words.replace("<non-verbose/>", "").strip()
    if words.startswith("NoExtension"):
        return "none of this model's tokens can spell what has to come next."
    if _TOO_COMPLEX.search(words):
        return (
            f"it is too complex. The limit is about {MAX_ALTERNATIVES:,} alternatives at one place: "
            "require more of the properties, lower the counts, or split the job."
        )
    if "coerce_one_of" in words:
        return 'its "oneOf" has alternatives that could overlap. Use "anyOf", or tell them apart by a required "const".'
    if "registry" in words:
        return 'a "$ref" points outside it, and other files are never read. Copy that schema under "$defs".'
    if unknown := re.search(r"Unknown format: (\S+)", words):
        return f'the format {unknown[1]!r} can\'t be enforced. Leave it out, or describe it with a "pattern".'
    return words[:300]


def _has_only_words(tokenizer: Tokenizer) -> bool:
    """Return whether every token is a whole word, so that none can continue a word that another has begun."""
    return tokenizer.token_bytes.implies_spaces and len(tokenizer.token_bytes.space_ids) == tokenizer.size


class _TokenizerAdapter:
    """The tokenizer as llguidance wants it. Two made-up tokens follow the real ones: the end of text, and a space."""

    bos_token_id = None

    def __init__(self, tokenizer: Tokenizer, end_ids: tuple[int, ...]) -> None:
        self._tokenizer: Tokenizer = weakref.proxy(tokenizer)  # This object is cached for as long as that lives.
        self._end_ids = end_ids
        self.eos_token_id = tokenizer.size
        self.tokens = [*tokenizer.token_bytes.table, b"<end>", b" " if _has_only_words(tokenizer) else b""]
        # llguidance takes a leading 0xFF, which is in no valid text, as its own sign of a special token.
        unusable = [token for token, data in enumerate(self.tokens) if not data or data.startswith(b"\xff")]
        self.special_token_ids = [*end_ids, *unusable, self.eos_token_id]
        for token in self.special_token_ids:
            self.tokens[token] = b"<[%d]>" % token

    def __call__(self, data: bytes) -> list[int]:
        """Tokenize text that the grammar forces, or as much of its start as can be tokenized."""
        text = data.decode(errors="ignore")
        while (ids := self._tokenizer.encode_exactly(text, self._end_ids)) is None:
            text = text[: len(text) // 2]
        return ids


@tokenizer_lru_cache(4)
def _vocabulary(tokenizer: Tokenizer, end_ids: tuple[int, ...]) -> LLTokenizer:
    return LLTokenizer(TokenizerWrapper(_TokenizerAdapter(tokenizer, end_ids)))


@tokenizer_lru_cache(8)
def _compiled(tokenizer: Tokenizer, end_ids: tuple[int, ...], source: str) -> LLMatcher:
    """Compile a grammar once, for every sample, row and request that uses it to copy."""
    return LLMatcher(_vocabulary(tokenizer, end_ids), source, log_level=0, limits=_LIMITS)


def json_rule(schema: Schema) -> str:
    """Return the Lark expression for JSON that follows a schema from `enforceable`."""
    return "%json " + json.dumps(schema | {"x-guidance": _JSON_STYLE}, ensure_ascii=False)


def grammar_problem(lark: str) -> str | None:
    """Return why a grammar can't be compiled, or None if it can."""
    is_error, messages = LLMatcher.validate_grammar_with_warnings(lark, limits=_LIMITS)
    return _explain_error(messages[0]) if is_error else None


@lru_cache(64)
def _json_rule(schema: str) -> str:
    return json_rule(enforceable(json.loads(schema)))


def _lark(settings: Settings, tokenizer: Tokenizer) -> str:
    """Express the settings' constraint as a grammar in llguidance's dialect of Lark."""
    if settings.regex is not None:
        return f"start: /{regex_to_lark(settings.regex, _ASCII_DIGITS)}/" if settings.regex else 'start: ""'
    if settings.json_schema is not None:
        try:
            schema = json.dumps(settings.json_schema, allow_nan=False)
        except (TypeError, ValueError, RecursionError) as error:
            raise InputError(f"The JSON schema must be plain JSON ({error}).") from error
        return f"start: {_json_rule(schema)}"

    def translated(match: re.Match[str]) -> str:
        if match["pattern"] and "\n" not in match["pattern"]:
            return f"/{regex_to_lark(match['pattern'], _ASCII_DIGITS)}/"
        token = tokenizer.inner.token_to_id(match["name"]) if match["name"] else None
        return match[0] if token is None else f"<[{token}]>"

    return _LARK_PART.sub(translated, settings.grammar or "")


class _State(NamedTuple):
    matcher: LLMatcher
    allowed: Mask | None


class GrammarConstraint:
    """The Constraint for a text that follows the grammar `lark`. Error messages call the grammar `kind`.

    To roll back, it keeps copies of the matcher, because a mask can be stale after llguidance's own rollback.
    """

    def __init__(self, lark: str, kind: str, prompt: EncodedPrompt, tokenizer: Tokenizer) -> None:
        self._kind = kind
        self._tokenizer = tokenizer
        self._end_ids = prompt.end_ids
        if tokenizer.token_bytes.marks_word_ends:
            raise InputError(f"A {self._kind} can't be used with a tokenizer that marks the ends of words.")
        # A special token spells its name like any other, but only where the constraint asks for that name.
        unescaped = lark.replace("\\", "")
        self._unnamed_specials = [
            token
            for token in tokenizer.special_ids
            if token < tokenizer.size and tokenizer.piece(token).text.strip() not in unescaped
            if f"<[{token}]>" not in lark
        ]

        space = ""
        if prompt.requires_space:
            space = '" "'
        elif (prompt.strips_space or tokenizer.token_bytes.implies_spaces) and not self._takes_a_space_first(lark):
            space = '" "?'
        self.strips_space = bool(space)
        self._first = self._start(lark, space)
        self._consumed: list[int] = []
        self._states = deque([self._first], _MAX_ROLLBACK_TOKENS)  # There is one for each recent token of `_consumed`.

    @classmethod
    def of(cls, settings: Settings, prompt: EncodedPrompt, tokenizer: Tokenizer) -> GrammarConstraint:
        """Return the constraint for the setting `regex`, `json_schema` or `grammar`."""
        kind = _KINDS[settings.constraints[0]]
        try:
            lark = _lark(settings, tokenizer)
            lark.encode()
        except UnicodeError as error:
            raise InputError(f"The {kind} is not valid UTF-8.") from error
        return cls(lark, kind, prompt, tokenizer)

    def _takes_a_space_first(self, lark: str) -> bool:
        try:
            allowed = self._start(lark, space="").allowed
        except InputError:  # Every token may begin with a space, where the text mustn't.
            return False
        return allowed is None or bool(allowed[self._tokenizer.token_bytes.space_ids].any())

    def _start(self, lark: str, space: str) -> _State:
        """Return the first state of a grammar that has the Lark expression `space` in front."""
        # With whole words for tokens, text that is forced so far may have no tokens until more of it is chosen.
        options = '%llguidance {"no_forcing": true}\n' if self._tokenizer.token_bytes.implies_spaces else ""
        grammars = [{"name": "text", "lark_grammar": lark}]
        if space or options:
            grammars.insert(0, {"lark_grammar": f"{options}start: {space} @text"})
        source = json.dumps({"grammars": grammars}, ensure_ascii=False)
        matcher = _compiled(self._tokenizer, tuple(self._end_ids), source).deep_copy()
        state = self._state(matcher)
        if matcher.is_error():
            raise InputError(f"The {self._kind} can't be used: {_explain_error(matcher.get_error())}")
        return state

    def _state(self, matcher: LLMatcher) -> _State:
        if matcher.is_stopped():
            return _State(matcher, None)
        size = self._tokenizer.size
        bits = np.unpackbits(np.frombuffer(matcher.compute_bitmask(), np.uint8), count=size + 1, bitorder="little")
        allowed = bits[:size].view(bool)
        specials = allowed[self._unnamed_specials]
        if specials.any() and np.count_nonzero(allowed) > np.count_nonzero(specials):
            allowed[self._unnamed_specials] = False
        if _has_only_words(self._tokenizer):
            for token in allowed.nonzero()[0].tolist():
                allowed[token] = any(matcher.validate_tokens([token, then]) == 2 for then in (size + 1, size))
        may_end = bool(bits[size])
        if may_end and not allowed.any():
            return _State(matcher, None)
        allowed[self._end_ids] |= may_end
        return _State(matcher, allowed)

    def allowed(self, generated: list[int]) -> Mask | None:
        shared = common_prefix_length(self._consumed, generated)
        back = len(self._consumed) - shared
        if back >= len(self._states):
            self._consumed = []
            self._states = deque([self._first], _MAX_ROLLBACK_TOKENS)
            shared = back = 0
        if shared == len(generated):
            return self._states[-1 - back].allowed
        for _ in range(back):
            self._consumed.pop()
            self._states.pop()
        for token in generated[shared:]:
            matcher = self._states[-1].matcher.deep_copy()
            matcher.consume_token(token)
            state = self._state(matcher)
            if matcher.is_error():
                raise UnembedError(f"The {self._kind} can't be met: {_explain_error(matcher.get_error())}")
            self._states.append(state)
            self._consumed.append(token)
        return self._states[-1].allowed

"""Escapes untrusted text, so that it can't control a terminal or run as a spreadsheet formula."""

import re
from collections.abc import Iterable
from typing import TextIO

from unembed.systems import system

# Controls other than tab and newline, the marks that reorder or break lines, and what XML forbids.
_CONTROL_CHARACTERS = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff\ufffe\uffff]")
# What starts as a formula does, but can't run as one: a number, a phone number, bare punctuation or a handle.
_NOT_A_FORMULA = re.compile(r"[-+][\d\s.,/()$€£¥-]*([eE][-+]?\d+)?\s*%?|(?!=)[\W_]*|@\w[^(|=+*&]*")
_WHITE_SPACE = str.maketrans({" ": "␣", "\n": "↵", "\t": "⇥"})


def _escaped(character: str) -> str:
    return character.encode("unicode_escape").decode()


def escape_controls(text: str) -> str:
    """Escape control characters, except tabs and newlines."""
    return _CONTROL_CHARACTERS.sub(lambda match: _escaped(match[0]), text)


def write_text(stream: TextIO, text: str) -> None:
    """Write text with its control characters escaped for a terminal, but exactly for a pipe."""
    stream.write(escape_controls(text) if system.is_terminal(stream) else text)
    stream.flush()


def one_line(text: str) -> str:
    """Escape every character that isn't printable, including newlines."""
    return text if text.isprintable() else "".join(c if c.isprintable() else _escaped(c) for c in text)


def reversible(text: str) -> str:
    """Escape text to one line that bash's `printf %b` decodes exactly. A surrogate-escaped byte becomes \\xNN."""

    def escaped(character: str) -> str:
        code = ord(character)
        if 0xDC80 <= code <= 0xDCFF:
            return f"\\x{code - 0xDC00:02x}"
        return f"\\u{code:04x}" if 0x80 <= code <= 0xFF else _escaped(character)

    text = text.replace("\\", "\\\\")
    return text if text.isprintable() else "".join(c if c.isprintable() else escaped(c) for c in text)


def visible(token: str) -> str:
    """Show a token's white space as symbols, and escape what isn't printable."""
    return one_line(token.translate(_WHITE_SPACE))


def continues_character(token: str) -> bool:
    """Return whether a token starts with a later byte of a character, which its text spells out as \\xNN."""
    return re.match(r"\\x[89ab][0-9a-f]", token) is not None


def join_tokens(tokens: Iterable[str]) -> str:
    """Join the texts of tokens, and put together the characters whose bytes they share."""
    return re.sub(
        r"(\\x[89a-f][0-9a-f])+",
        lambda run: bytes.fromhex(run[0].replace("\\x", "")).decode(errors="backslashreplace"),
        "".join(tokens),
    )


def spreadsheet_cell(text: str) -> str:
    """Put an apostrophe before text that a spreadsheet would run as a formula."""
    bare = text.replace("\0", "").strip()
    is_formula = bare.startswith(("=", "+", "-", "@", "＝", "＋", "－", "＠")) and not _NOT_A_FORMULA.fullmatch(bare)
    return f"'{text}" if is_formula else text

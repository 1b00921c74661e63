"""Keeps text from users and models from acting on a terminal, a page or a spreadsheet."""

import re
from typing import TextIO

from unembed.systems import system

# Controls other than tab and newline, the marks that reorder or break lines, and what XML forbids.
_ACTIVE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff\ufffe\uffff]")
# What starts as a formula does, but can't run as one: a number, a phone number, bare punctuation or a handle.
_HARMLESS = re.compile(r"[-+][\d\s.,/()$€£¥-]*([eE][-+]?\d+)?\s*%?|(?!=)[\W_]*|@\w[^(|=+*&]*")
_WHITE_SPACE = str.maketrans({" ": "␣", "\n": "↵", "\t": "⇥"})


def _spelled(character: str) -> str:
    return character.encode("unicode_escape").decode()


def inert(text: str) -> str:
    """Running text, with control characters spelled out."""
    return _ACTIVE.sub(lambda match: _spelled(match[0]), text)


def write_text(stream: TextIO, text: str) -> None:
    """A pipe gets the exact text."""
    stream.write(inert(text) if system.is_terminal(stream) else text)
    stream.flush()


def one_line(text: str) -> str:
    """Every character that can't be seen, but the space, spelled out."""
    return text if text.isprintable() else "".join(c if c.isprintable() else _spelled(c) for c in text)


def reversible(text: str) -> str:
    """One line that decodes back exactly, as by bash's `printf %b`. A stray byte, as a surrogate, is \\xNN."""

    def spelled(character: str) -> str:
        code = ord(character)
        if 0xDC80 <= code <= 0xDCFF:
            return f"\\x{code - 0xDC00:02x}"
        return f"\\u{code:04x}" if 0x80 <= code <= 0xFF else _spelled(character)

    text = text.replace("\\", "\\\\")
    return text if text.isprintable() else "".join(c if c.isprintable() else spelled(c) for c in text)


def visible(token: str) -> str:
    """A token with its white space shown."""
    return one_line(token.translate(_WHITE_SPACE))


def spreadsheet_cell(text: str) -> str:
    """With a quote mark before what a spreadsheet would run as a formula."""
    bare = text.replace("\0", "").strip()
    is_formula = bare.startswith(("=", "+", "-", "@", "＝", "＋", "－", "＠")) and not _HARMLESS.fullmatch(bare)
    return f"'{text}" if is_formula else text


def label(choice: str) -> str:
    """A choice as a table holds it: without the outer spaces that only serve to continue a prompt."""
    return choice.strip() or choice

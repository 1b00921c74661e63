"""Find markers such as <tool_call> in generated tokens, and steer tokens into and out of them.

A marker can be one token or several, so it is always found by its bytes.
"""

from bisect import bisect_left
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from unembed.arrays import Mask, common_prefix_length
from unembed.decoding.constraints.base import ANY_TOKEN, Constraint, accepts, tokenizer_lru_cache
from unembed.errors import InputError
from unembed.text.tokenizer import Tokenizer


class TokenText:
    """This class keeps the bytes of a list of tokens, which grows and is rolled back."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._tokens: list[int] = []
        self._data = bytearray()
        self.offsets = [0]  # Each token starts at one of these, and the last token ends at the last.

    def update(self, tokens: list[int]) -> bytearray:
        """Move to these tokens, and return their bytes."""
        shared = common_prefix_length(self._tokens, tokens)
        del self._tokens[shared:], self._data[self.offsets[shared] :], self.offsets[shared + 1 :]
        for token in tokens[shared:]:
            self._tokens.append(token)
            self._data += self._tokenizer.piece(token).bytes
            self.offsets.append(len(self._data))
        return self._data

    def count(self, length: int) -> int:
        """Return how many tokens it takes to cover the first `length` bytes."""
        return bisect_left(self.offsets, length)


@tokenizer_lru_cache(256)
def spell(tokenizer: Tokenizer, data: bytes) -> list[int]:
    """Return the usual tokens for some of a template's text, which may start or end within a character."""
    text = data.decode(errors="replace")
    ids = tokenizer.encode_exactly(text, ()) if text.encode() == data else tokenizer.token_bytes.search(data, ())
    if not ids:
        raise InputError(f"This model's tokens can't spell the marker {text!r}.")
    return ids


def only(tokenizer: Tokenizer, tokens: Iterable[int]) -> Mask:
    """Return the mask that allows just these tokens."""
    mask = np.zeros(tokenizer.size, bool)
    mask[list(tokens)] = True
    return mask


@tokenizer_lru_cache(64)
def _overshooting(tokenizer: Tokenizer, rest: bytes, allowed: bytes) -> list[int]:
    table = tokenizer.token_bytes.table
    return [token for token, data in enumerate(table) if data.startswith(rest) and not allowed.startswith(data)]


class Marker(NamedTuple):
    """Once `trigger` has been generated, the rest of `text`, which starts with it, must follow.

    If `text` is empty, the trigger must never be generated.
    """

    trigger: bytes
    text: bytes

    def guard(self, mask: Mask, data: bytearray, tokenizer: Tokenizer) -> Mask:
        """Remove from a mask the tokens that would complete the trigger after `data` in a way that isn't allowed."""
        trigger, text = self
        if text and trigger[0] not in data[-len(trigger) :]:
            return mask
        for done in range(1 if text else 0, len(trigger)):
            if data.endswith(trigger[:done]):
                mask = np.ones(tokenizer.size, bool) if mask is ANY_TOKEN else mask.copy()
                mask[_overshooting(tokenizer, trigger[done:], text[done:])] = False
        return mask


def marker_or_text(
    markers: list[Marker], text: Constraint, generated: list[int], data: bytearray, tokenizer: Tokenizer
) -> Mask | None:
    """Return what may follow where a text must either start with one of the markers, or obey the constraint `text`.

    `data` is the bytes of `generated`, which haven't completed a marker.
    """
    head = data.lstrip()
    possible = [marker for marker in markers if marker.trigger.startswith(head)]
    if not possible or (data and not head):
        return text.allowed(generated)
    mask = text.allowed(generated) if accepts(text, generated) else only(tokenizer, ())
    if mask is None:
        return None
    if mask is not ANY_TOKEN:
        mask = mask | only(tokenizer, (spell(tokenizer, marker.text[len(head) :])[0] for marker in possible))
    for marker in possible:
        mask = marker.guard(mask, head, tokenizer)
    return mask

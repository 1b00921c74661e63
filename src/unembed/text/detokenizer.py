"""Decode a stream of token bytes to text incrementally."""

import codecs
from collections.abc import Sequence


class Detokenizer:
    """A detokenizer holds back an incomplete character, and any text that may be the start of a stop string."""

    def __init__(self, stops: Sequence[str] = ()) -> None:
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self._stops = stops
        self._pending = ""
        self.stopped = False

    def push(self, data: bytes, final: bool = False) -> str:
        """Add a token's bytes, and return the text that is safe to emit. With `final`, nothing is held back."""
        text = self._pending + self._decoder.decode(data, final)
        if not self._stops:
            return text
        if offsets := [offset for stop in self._stops if (offset := text.find(stop)) >= 0]:
            self._pending = ""
            self.stopped = True
            return text[: min(offsets)]
        starts = (i for i in range(len(text)) if any(stop.startswith(text[i:]) for stop in self._stops))
        certain = next(starts, len(text)) if not final else len(text)
        self._pending = text[certain:]
        return text[:certain]

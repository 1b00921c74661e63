"""Token bytes to text, piece by piece."""

import codecs
from collections.abc import Sequence


class Detokenizer:
    """Holds back a split character, and anything that may turn out to be the start of a stop string."""

    def __init__(self, stops: Sequence[str] = ()) -> None:
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self._stops = stops
        self._held = ""
        self.stopped = False

    def push(self, data: bytes, final: bool = False) -> str:
        """The text that is now certain. With `final`, that is all of it."""
        text = self._held + self._decoder.decode(data, final)
        if not self._stops:
            return text
        if places := [place for stop in self._stops if (place := text.find(stop)) >= 0]:
            self._held = ""
            self.stopped = True
            return text[: min(places)]
        starts = (i for i in range(len(text)) if any(stop.startswith(text[i:]) for stop in self._stops))
        certain = next(starts, len(text)) if not final else len(text)
        self._held = text[certain:]
        return text[:certain]

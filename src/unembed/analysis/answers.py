"""Which of some choices a benchmark's `answer` stands for."""

import re
from collections.abc import Sequence
from numbers import Integral

from unembed.errors import InputError


def _loosely(text: str) -> str:
    return text.strip().casefold()


def _index(written: str) -> int | None:
    if re.fullmatch(r"[0-9]{1,6}(\.0)?", written):  # as pandas exports a column with gaps
        return int(float(written))
    return ord(written) - ord("A") if re.fullmatch("[A-Z]", written) else None


def right_choice(answer: object, choices: Sequence[str]) -> str:
    """The answer is a choice's text, or else its number from 0 or its letter from A."""
    written = str(answer)
    if written in choices and isinstance(answer, str):
        return written
    index = _index(written.strip())
    by_place = choices[index] if index is not None and index < len(choices) else None
    by_text = list(dict.fromkeys(choice for choice in choices if _loosely(choice) == _loosely(written)))
    if isinstance(answer, Integral) and by_place is not None and by_text not in ([], [by_place]):
        raise InputError(
            f"The answer {written} could be the choice {by_text[0]!r}, or number {written} from 0, which is "
            f"{by_place!r}. Write the choice's text, in quotes."
        )
    if len(by_text) == 1:
        return by_text[0]
    if by_text or by_place is None:
        raise InputError(
            f"The answer {written[:40]!r} is not one of the choices. Give a choice's text, its number from 0 "
            "or its letter from A."
        )
    return by_place

"""Which of some choices a benchmark's `answer` stands for."""

import re
from collections.abc import Sequence

from unembed.errors import InputError


def _loosely(text: str) -> str:
    return text.strip().casefold()


def _index(written: str) -> int | None:
    if re.fullmatch(r"[0-9]{1,6}(\.0)?", written):  # as pandas exports a column with gaps
        return int(float(written))
    return ord(written) - ord("A") if re.fullmatch("[A-Z]", written) else None


def right_choice(answer: object, choices: Sequence[str], digits_may_count: bool = False) -> str:
    """The answer is a choice's text, or else its number from 0 or its letter from A.

    A number could be either. So could a text of digits if `digits_may_count`, and otherwise that is the choice's text.
    """
    if len(choices) < 2:
        raise InputError(f"An answer needs at least two choices, and there is only {choices[0][:60]!r}.")
    written = str(answer).removesuffix(".0") if isinstance(answer, float) else str(answer)
    may_count = written.strip().isdigit() and (digits_may_count or not isinstance(answer, str))
    if written in choices and not may_count:
        return written
    index = _index(written.strip())
    by_place = choices[index] if index is not None and index < len(choices) else None
    by_text = list(dict.fromkeys(choice for choice in choices if _loosely(choice) == _loosely(written)))
    if may_count and by_place is not None and by_text not in ([], [by_place]):
        raise InputError(
            f"The answer {written} could be the choice {by_text[0]!r}, or number {written} from 0, which is "
            f"{by_place!r}. Give its letter from A, or in JSON its text in quotes."
        )
    if len(by_text) == 1:
        return by_text[0]
    if by_text or by_place is None:
        raise InputError(
            f"The answer {written[:40]!r} is not one of the choices. Give a choice's text, its number from 0 "
            "or its letter from A."
        )
    return by_place

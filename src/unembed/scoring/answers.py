"""Finds the choice that a benchmark's `answer` refers to."""

import re
from collections.abc import Sequence

from unembed.errors import InputError


def _normalized(text: str) -> str:
    return text.strip().casefold()


def _index(label: str) -> int | None:
    if re.fullmatch(r"[0-9]{1,6}(\.0)?", label):  # as pandas exports a column with gaps
        return int(float(label))
    return ord(label) - ord("A") if re.fullmatch("[A-Z]", label) else None


def right_choice(answer: object, choices: Sequence[str], digits_may_be_index: bool = False) -> str:
    """Return the choice that `answer` names: by its text, or else by its index from 0 or its letter from A.

    A number is an error if it is one choice's text and another's index. A string of digits is taken as text, unless
    `digits_may_be_index` says that it came from a table, which can't tell strings from numbers.
    """
    if len(choices) < 2:
        raise InputError(f"An answer needs at least two choices, and there is only {choices[0][:60]!r}.")
    label = str(answer).removesuffix(".0") if isinstance(answer, float) else str(answer)
    may_be_index = label.strip().isdigit() and (digits_may_be_index or not isinstance(answer, str))
    if label in choices and not may_be_index:
        return label
    index = _index(label.strip())
    by_index = choices[index] if index is not None and index < len(choices) else None
    by_text = list(dict.fromkeys(choice for choice in choices if _normalized(choice) == _normalized(label)))
    if may_be_index and by_index is not None and by_text not in ([], [by_index]):
        raise InputError(
            f"The answer {label} could be the choice {by_text[0]!r}, or number {label} from 0, which is "
            f"{by_index!r}. Give its letter from A, or in JSON its text in quotes."
        )
    if len(by_text) == 1:
        return by_text[0]
    if by_text or by_index is None:
        raise InputError(
            f"The answer {label[:40]!r} is not one of the choices. Give a choice's text, its number from 0 "
            "or its letter from A."
        )
    return by_index

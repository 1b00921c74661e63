"""For models that carry a state along: where snapshots of it are worth taking, and a cache of them."""

from collections import OrderedDict

from unembed.backends.edits import Edit
from unembed.backends.pages import PAGE_TOKENS, KVSequence, RecurrentState


def landmarks(length: int) -> set[int]:
    """Page ends that thin out away from the end, so that going back some way replays at most a few times as far."""
    steps = [PAGE_TOKENS << power for power in range((length // PAGE_TOKENS).bit_length())]
    return {length // step * step - back for step in steps for back in (0, step)} - {0}


class StateCache:
    """The least recently used go first."""

    def __init__(self, size: int) -> None:
        self._size = size
        self._by_age: OrderedDict[tuple[tuple[Edit, ...], tuple[int, ...]], RecurrentState] = OrderedDict()

    def store(self, sequence: KVSequence) -> None:
        for length, snapshot in (sequence.snapshots or {}).items():
            key = sequence.edits, tuple(sequence.tokens[:length])
            self._by_age[key] = snapshot
            self._by_age.move_to_end(key)

    def find(self, sequence: KVSequence) -> dict[int, RecurrentState]:
        """The latest that lies on this sequence, if any does, by its length."""
        tokens = tuple(sequence.tokens)
        keys = [key for key in self._by_age if key[0] == sequence.edits and key[1] == tokens[: len(key[1])]]
        if not keys:
            return {}
        key = max(keys, key=lambda key: len(key[1]))
        self._by_age.move_to_end(key)
        return {len(key[1]): self._by_age[key]}

    def trim(self) -> None:
        while len(self._by_age) > self._size:
            self._by_age.popitem(last=False)

    def clear(self) -> None:
        self._by_age = OrderedDict()

"""Guesses the next few tokens with the back end's draft model, for the exact model to check in one pass."""

from unembed.backends.base import Backend
from unembed.decoding.row import Row


class Speculator:
    def __init__(self, backend: Backend) -> None:
        self._backend = backend

    def propose(self, row: Row) -> list[int]:
        return []

    def learn(self, row: Row, guesses: list[int], drawn: list[int], seconds: float) -> None:
        pass

"""Keeps recent responses in memory, so that a later request can continue from one."""

import json
from collections import OrderedDict
from typing import NamedTuple

from unembed.server.choices import Json
from unembed.server.errors import ApiError

MAX_RESPONSES = 1000
MAX_BYTES = 64 << 20


class StoredResponse(NamedTuple):
    input: list[Json]  # the whole conversation before the response, so that it needs no other entry
    response: Json


class ResponseStore:
    """Drops the least recently used response first. Only the event loop's thread may use it.

    Entries are kept as JSON, whose length is the memory that they take.
    """

    def __init__(self, max_responses: int = MAX_RESPONSES, max_bytes: int = MAX_BYTES) -> None:
        self._max_responses = max_responses
        self._max_bytes = max_bytes
        self._entries = OrderedDict[str, str]()
        self._bytes = 0

    def __contains__(self, response_id: str) -> bool:
        return response_id in self._entries

    def put(self, stored: StoredResponse) -> None:
        entry = json.dumps(stored)
        if len(entry) > self._max_bytes:
            return
        self._entries[stored.response["id"]] = entry
        self._bytes += len(entry)
        while len(self._entries) > self._max_responses or self._bytes > self._max_bytes:
            self.delete(next(iter(self._entries)))

    def _check_stored(self, response_id: str, param: str | None = None) -> None:
        if response_id not in self:
            why = "Only the most recently used are kept, until the server stops, and none whose `store` was false."
            code = "previous_response_not_found" if param == "previous_response_id" else None
            raise ApiError(f"No response {response_id[:60]!r} is stored. {why}", param, 404, code)

    def get(self, response_id: str, param: str | None = None) -> StoredResponse:
        """Return a response, or raise an error that blames the request's parameter `param`."""
        self._check_stored(response_id, param)
        self._entries.move_to_end(response_id)
        return StoredResponse(*json.loads(self._entries[response_id]))

    def delete(self, response_id: str) -> None:
        self._check_stored(response_id)
        self._bytes -= len(self._entries.pop(response_id))

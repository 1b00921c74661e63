"""Drops connections that make no progress, which Uvicorn would keep for ever."""

from typing import Any

from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

CLIENT_TIMEOUT_SECONDS = 60  # for a client to send its headers, to send its body, or to read some of the response
# The system reports progress only when much of its buffer is free. A large one would hide a slow reader's.
SEND_BUFFER_BYTES = 1 << 16


class TimeoutProtocol(HttpToolsProtocol):
    def connection_made(self, transport: Any) -> None:
        super().connection_made(transport)
        self._last_progress = self.loop.time()
        self._unsent = 0
        self._watch()

    def on_response_complete(self) -> None:
        self._last_progress = self.loop.time()
        super().on_response_complete()

    def connection_lost(self, exc: Exception | None) -> None:
        self._next_check.cancel()
        super().connection_lost(exc)

    def _watch(self) -> None:
        unsent = self.transport.get_write_buffer_size()
        is_our_turn = self.cycle is not None and not self.cycle.response_complete and not unsent
        if is_our_turn or unsent != self._unsent:
            self._last_progress = self.loop.time()
        self._unsent = unsent
        if self.loop.time() - self._last_progress >= CLIENT_TIMEOUT_SECONDS:
            self.transport.abort()
        self._next_check = self.loop.call_later(CLIENT_TIMEOUT_SECONDS / 60, self._watch)

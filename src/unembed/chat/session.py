"""Keep a conversation on disk, as a JSON list of messages."""

import json
import logging
import os
from pathlib import Path

from unembed.chat.messages import Message, conversation
from unembed.errors import InputError, UnembedError
from unembed.systems.atomic_write import replace_file, saving_in

log = logging.getLogger(__name__)
_MAX_SESSION_BYTES = 64 << 20


class SessionFile:
    """A session rejects an existing file that isn't a conversation, so that saving can't destroy other data."""

    def __init__(self, path: Path) -> None:
        self.path = path
        folder = path.resolve().parent
        if not os.access(folder, os.W_OK) or (path.exists() and not (path.is_file() and os.access(path, os.W_OK))):
            raise InputError(f"Can't keep a session in {path}: it must be a file that can be written.")
        with saving_in(folder):
            self._last_seen = self._read()
        try:
            messages = json.loads(self._last_seen) if self._last_seen.strip() else []
            if not isinstance(messages, list) or len(self._last_seen) > _MAX_SESSION_BYTES:
                raise ValueError(f"it must be a JSON list of at most {_MAX_SESSION_BYTES >> 20} MiB")
            if messages:
                conversation(messages, system=None)
        except (ValueError, RecursionError) as error:
            raise InputError(f"{path} is not a session ({error}). Repair it, or choose another name.") from error
        self.messages: list[Message] = messages

    def _read(self) -> bytes:
        if not self.path.exists():
            return b""
        with self.path.open("rb") as file:
            return file.read(_MAX_SESSION_BYTES + 1)

    def save(self, messages: list[Message]) -> None:
        """Write the messages atomically. If another program has changed the file, move to a new one beside it."""
        data = (json.dumps(messages, ensure_ascii=False, indent=1) + "\n").encode(errors="backslashreplace")
        path = self.path
        try:
            with saving_in(path.resolve().parent):
                if self._read() not in (self._last_seen, b""):
                    path = path.with_stem(f"{path.stem}-{os.urandom(3).hex()}")
                replace_file(path, data, new_mode=0o600)
        except OSError as error:
            raise UnembedError(f"Can't save {path} ({error.strerror}). The next turn will try again.") from error
        if path != self.path:
            log.warning("Something else has changed %s, so this conversation is now kept in %s.", self.path, path)
        self.path = path
        self._last_seen = data

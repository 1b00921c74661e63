"""A conversation on disk: a JSON list of messages."""

import json
import logging
import os
from pathlib import Path

from unembed.chat.messages import Message, conversation
from unembed.errors import InputError, UnembedError
from unembed.systems.atomic_write import real_path, replace_file, saving_in

log = logging.getLogger(__name__)
MAX_BYTES = 64 << 20


class SessionFile:
    """It refuses a file that isn't a conversation, so that saving can't destroy one."""

    def __init__(self, path: Path) -> None:
        self.path = path
        folder = real_path(path).parent
        if not os.access(folder, os.W_OK) or (path.exists() and not (path.is_file() and os.access(path, os.W_OK))):
            raise InputError(f"Can't keep a session in {path}: it must be a file that can be written.")
        with saving_in(folder):
            self._known = self._read()
        try:
            listed = json.loads(self._known) if self._known.strip() else []
            if not isinstance(listed, list) or len(self._known) > MAX_BYTES:
                raise ValueError(f"it must be a JSON list of at most {MAX_BYTES >> 20} MiB")
            if listed:
                conversation(listed, system=None)
        except (ValueError, RecursionError) as error:
            raise InputError(f"{path} is not a session ({error}). Repair it, or choose another name.") from error
        self.messages: list[Message] = listed

    def _read(self) -> bytes:
        if not self.path.exists():
            return b""
        with self.path.open("rb") as file:
            return file.read(MAX_BYTES + 1)

    def save(self, messages: list[Message]) -> None:
        data = (json.dumps(messages, ensure_ascii=False, indent=1) + "\n").encode(errors="backslashreplace")
        path = self.path
        try:
            with saving_in(real_path(path).parent):
                if self._read() not in (self._known, b""):
                    path = path.with_stem(f"{path.stem}-{os.urandom(3).hex()}")
                replace_file(path, data, new_mode=0o600)
        except OSError as error:
            raise UnembedError(f"Can't save {path} ({error.strerror}). The next turn will try again.") from error
        if path != self.path:
            log.warning("Something else has changed %s, so this conversation is now kept in %s.", self.path, path)
        self.path = path
        self._known = data

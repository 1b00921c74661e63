"""Detect damage to packed weights, which would otherwise give wrong results without any error.

The checksum reads the whole file, which is too slow for every start. So a marker beside each entry records the file's
state when it last passed, and a file that is new or has changed since is verified before it is used, except by the run
that wrote it. An unchanged file can still rot on disk, so once a day this module runs as a program and verifies it. A
thread would end too soon, with the command that started it.
"""

import os
import sys
import time
from contextlib import suppress
from pathlib import Path

import xxhash

from unembed.backends import cache
from unembed.systems import system

_SECONDS_BETWEEN_CHECKS = 24 * 3600


def mark_verified(path: Path) -> None:
    with suppress(OSError):  # without the marker, the entry is only verified more often
        with path.open("r+b") as file:
            os.fsync(file.fileno())  # or after a power cut, the marker could vouch for data that was lost
        cache.verified_marker(path).write_text(ascii(cache.file_state(path)))


def verify(entry: cache.Entry) -> bool:
    """Return whether an entry's data matches its checksum. A damaged entry is deleted, so that it is rebuilt."""
    if xxhash.xxh3_64_intdigest(memoryview(entry.data)[: entry.manifest["size"]]) == entry.manifest["checksum"]:
        return True
    with suppress(OSError):
        if entry.path.stat().st_ino == entry.inode:  # or else a newer copy has replaced it
            cache.discard(entry.path)
    return False


def is_usable(entry: cache.Entry) -> bool:
    """Verify an entry now if its file has changed, or in the background if a day has passed."""
    marker = cache.verified_marker(entry.path)
    with suppress(OSError):
        if marker.read_text() == ascii(cache.file_state(entry.path)):
            if time.time() - marker.stat().st_mtime > _SECONDS_BETWEEN_CHECKS:
                from subprocess import DEVNULL

                from unembed.systems.subprocesses import start_python

                marker.touch()
                arguments = "-m", __name__, str(entry.path)
                start_python(*arguments, stdin=DEVNULL, stdout=DEVNULL, stderr=DEVNULL, **system.DETACHED)
            return True
    if is_intact := verify(entry):
        mark_verified(entry.path)
    return is_intact


if __name__ == "__main__":
    system.lower_own_priority()
    if opened := cache.read(Path(sys.argv[1])):
        verify(opened)

"""Notices damage to packed weights, which are too large to check at every start.

A note beside each entry has the file's state when it was last found whole. A file that has been touched since is
checked before it is used. One that hasn't can still rot, so about once a day this module, as a program, checks it
in the background.
"""

import sys
import time
from contextlib import suppress
from pathlib import Path

from unembed.backends import cache
from unembed.systems import system

_SECONDS_BETWEEN_CHECKS = 24 * 3600


def _state(path: Path) -> str:
    return ascii(cache.file_state(path))


def vouch_for(path: Path) -> None:
    with suppress(OSError):  # without the note, the entry is only checked more often
        cache.note_of(path).write_text(_state(path))


def check(entry: cache.Entry) -> bool:
    """Read an entry through. A damaged one is deleted, so that the next run rebuilds it."""
    if entry.is_whole():
        return True
    with suppress(OSError):
        if entry.path.stat().st_ino == entry.inode:  # and not a newer copy
            cache.discard(entry.path)
    return False


def is_sound(entry: cache.Entry) -> bool:
    """Whether an entry may be used."""
    note = cache.note_of(entry.path)
    with suppress(OSError):
        if note.read_text() == _state(entry.path):
            if time.time() - note.stat().st_mtime > _SECONDS_BETWEEN_CHECKS:
                note.touch()
                _check_in_background(entry.path)
            return True
    if not check(entry):
        return False
    vouch_for(entry.path)
    return True


def _check_in_background(path: Path) -> None:
    from subprocess import DEVNULL

    from unembed.systems.subprocesses import start_python

    start_python("-m", __name__, str(path), stdin=DEVNULL, stdout=DEVNULL, stderr=DEVNULL, **system.APART)


if __name__ == "__main__":
    system.lower_own_priority()
    if opened := cache.read(Path(sys.argv[1])):
        check(opened)

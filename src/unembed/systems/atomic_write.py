"""Replace a file atomically, so that a failure or a kill leaves either the old content or the new."""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path

from unembed.systems import system

_LOCK_SECONDS = 30  # far longer than a save takes, so whatever holds a folder that long is some other program


@contextmanager
def saving_in(folder: Path) -> Iterator[None]:
    """Lock a folder against our other saves, and delete any partial files that a killed process left in it."""
    with system.lock_folder(folder, _LOCK_SECONDS) as is_locked:
        for leftover in folder.glob(".unembed-*.part") if is_locked else ():
            with suppress(OSError):  # it may be another user's
                leftover.unlink()
        yield


def replace_file(path: Path, data: bytes, new_mode: int = 0o666) -> None:
    """Replace a file's content, keeping its mode and following symbolic links. Call this within `saving_in`."""
    target = path.resolve()
    unfinished = target.with_name(f".unembed-{os.urandom(6).hex()}.part")
    try:
        with open(unfinished, "xb", opener=partial(os.open, mode=new_mode)) as file:
            if target.exists():
                shutil.copymode(target, unfinished)
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        system.rename(unfinished, target)
    except OSError as error:
        error.filename = str(path)
        raise
    finally:
        unfinished.unlink(missing_ok=True)

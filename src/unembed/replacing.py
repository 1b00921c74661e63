"""Replacing a file so that a failure or a kill leaves either the old content or the new."""

import os
import shutil
from functools import partial
from pathlib import Path

from unembed.systems import system


def replace_file(path: Path, data: bytes, new_mode: int = 0o666) -> None:
    """It keeps the mode of a file that is there, and goes through symbolic links."""
    target = Path(os.path.realpath(path))
    unfinished = target.with_name(f".unembed-{os.urandom(6).hex()}.part")
    try:
        with open(unfinished, "xb", opener=partial(os.open, mode=new_mode)) as file:
            if target.exists():
                shutil.copymode(target, unfinished)
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        system.rename(unfinished, target)
    finally:
        unfinished.unlink(missing_ok=True)

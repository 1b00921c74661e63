"""The cache on disk, which holds compiled kernels and prepared copies of models.

An entry is one file: its data, a JSON manifest, then the manifest's length and checksum. An entry appears atomically,
by a rename, and is valid only while its stamp matches what it was made from. A `.part` file is an entry that is being
written or deleted, and the next run removes it unless that entry's lock is held.
"""

import json
import mmap
import os
import struct
import time
import zlib
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from hashlib import sha256
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple, Self

import platformdirs
import xxhash

from unembed.errors import KernelsUnavailable
from unembed.systems import system

# Raise it with any change to what a prepared copy holds, or to how that is read. tests/backends/test_preparation.py
# notices when a file that could need this has changed.
VERSION = 5
_MAX_IDLE_SECONDS = 30 * 24 * 3600
_MAX_PENDING_WRITES = 8
_TRAILER = struct.Struct("<QI")  # the length and the checksum of the manifest
_PACKAGE = Path(__file__).parents[1]
_ENTRY_GLOB = "*-" + "[0-9a-f]" * 16


def digest(*values: object) -> str:
    return sha256(repr(values).encode()).hexdigest()[:16]


def source_stamp(*patterns: str) -> str:
    """Return a hash of the package's source files that match these globs."""
    files = [path for pattern in patterns for path in sorted(_PACKAGE.glob(pattern))]
    return sha256(b"".join(path.read_bytes() for path in files)).hexdigest()


def file_state(path: Path) -> tuple[object, ...]:
    """Return a value that changes whenever the file is written or replaced."""
    status = path.stat()
    return str(path), status.st_size, status.st_mtime_ns, system.change_time(path), status.st_ino


def location() -> Path:
    base = os.environ.get("UNEMBED_CACHE") or platformdirs.user_cache_dir("unembed", appauthor=False)
    return Path(base).expanduser().absolute() / f"prepared-{system.user()}"


def private_folder() -> Path:
    """Create the cache's folder. The cache holds machine code, so a folder that others can write to is rejected."""
    folder = location()
    folder.parent.mkdir(parents=True, exist_ok=True)
    with suppress(FileExistsError):
        system.make_private_folder(folder)
    if not system.is_private(folder):
        raise KernelsUnavailable(f"Others can write to {folder}. Remove it, or set UNEMBED_CACHE to a private folder.")
    return folder


@contextmanager
def writing() -> Iterator[None]:
    """Report a failure to use the cache as KernelsUnavailable, since the kernels can't run without it."""
    try:
        yield
    except OSError as error:
        raise KernelsUnavailable(
            f"Can't write to the cache {location()} ({error.strerror}). Set UNEMBED_CACHE to a folder with room."
        ) from error


class Entry(NamedTuple):
    """A cache entry, mapped into memory."""

    path: Path
    inode: int
    manifest: dict[str, Any]
    data: mmap.mmap

    @property
    def weights(self) -> list[Path]:
        """The weight files that a prepared copy was made from. Other entries have none."""
        return [Path(name) for name in self.manifest.get("weights", ())]

    def checked_part(self, name: str) -> bytes:
        """Return data that was written by `write_checked`, whose checksum `read` has verified."""
        offset, size, _ = self.manifest["checked"][name]
        return self.data[offset : offset + size]


def read(path: Path, stamp: str | None = None) -> Entry | None:
    """Map an entry, or return None if it is missing, is damaged or lacks the given `stamp`."""
    try:
        with system.open_to_map(path) as file:
            inode = os.fstat(file.fileno()).st_ino
            data = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        length, checksum = _TRAILER.unpack(data[-_TRAILER.size :])
    except FileNotFoundError, ValueError, struct.error:
        return None
    start = len(data) - _TRAILER.size - length
    if start < 0 or not 0 < length < 1 << 26 or zlib.crc32(data[start : start + length]) != checksum:
        return None
    manifest = json.loads(data[start : start + length])
    if manifest["size"] != start or stamp not in (None, manifest["stamp"]):
        return None
    # Damaged machine code or programs could crash the process, so they are checked at every start.
    if any(zlib.crc32(data[offset : offset + size]) != crc for offset, size, crc in manifest["checked"].values()):
        return None
    return Entry(path, inode, manifest, data)


class EntryWriter:
    """An entry that is being written. Whatever is added to `manifest` is stored with it.

    A thread hashes and writes the data while the caller makes more. Leaving the `with` block waits for it.
    """

    def __init__(self, file: BinaryIO) -> None:
        from concurrent.futures import Future, ThreadPoolExecutor

        self._file = file
        self._hash = xxhash.xxh3_64()
        self._thread = ThreadPoolExecutor(1)
        self._pending: deque[Future[None]] = deque()
        self.manifest: dict[str, Any] = {"checked": {}, "size": 0}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._thread.shutdown()
        self._wait(0)
        self.manifest["checksum"] = self._hash.intdigest()

    def _wait(self, writes_left: int) -> None:
        while len(self._pending) > writes_left:
            self._pending.popleft().result()

    def _append(self, *parts: bytes | memoryview) -> None:
        for part in parts:
            self._hash.update(part)
            self._file.write(part)

    def write(self, data: bytes | memoryview, is_aligned: bool = True) -> int:
        """Append data, which mustn't change later, by default at the start of a cache line. Return its offset."""
        padding = bytes(-self.manifest["size"] % 64 * is_aligned)
        offset: int = self.manifest["size"] + len(padding)
        self.manifest["size"] = offset + len(data)
        self._pending.append(self._thread.submit(self._append, padding, data))
        self._wait(_MAX_PENDING_WRITES)
        return offset

    def write_checked(self, name: str, data: bytes | memoryview) -> None:
        """Append named data whose checksum is verified whenever the entry is read."""
        self.manifest["checked"][name] = (self.write(data), len(data), zlib.crc32(data))


def _new_part(path: Path) -> Path:
    return path.with_suffix(f".{os.urandom(4).hex()}.part")


def _parts(path: Path) -> list[Path]:
    return list(path.parent.glob(f"{path.name}.*part"))


def verified_marker(path: Path) -> Path:
    """Return the file that records when an entry's data last passed its checksum (see cpu/integrity.py)."""
    return path.with_suffix(".whole")


def discard(path: Path) -> None:
    """Rename an entry aside and then delete it, since Windows can't replace or delete a file that is mapped."""
    with suppress(FileNotFoundError):
        aside = _new_part(path)
        system.rename(path, aside)
        with suppress(PermissionError):
            aside.unlink()


@contextmanager
def create(path: Path, stamp: str) -> Iterator[EntryWriter]:
    """Write an entry. The caller or its parent process must hold the entry's lock.

    This doesn't wait for the disk. If the power fails before all is stored, the checksums tell a later run.
    """
    unfinished = _new_part(path)  # a new name, since the worker of a run that was killed may still be writing
    with open(unfinished, "wb", opener=partial(os.open, mode=0o600)) as file:
        with EntryWriter(file) as writer:
            yield writer
        manifest = json.dumps(writer.manifest | {"version": VERSION, "stamp": stamp}).encode()
        file.write(manifest + _TRAILER.pack(len(manifest), zlib.crc32(manifest)))
    if unfinished.exists():  # or else a later writer has taken over, and its entry must stay
        discard(path)
    system.rename(unfinished, path)


def _delete_parts(path: Path) -> None:
    for part in _parts(path):
        with suppress(PermissionError):  # it is still in use
            part.unlink(missing_ok=True)


@contextmanager
def locked(path: Path) -> Iterator[None]:
    """Become the only writer of an entry. The system frees the lock when its holder ends, however that ends."""
    from filelock import lock_descriptor, unlock_descriptor

    with path.with_suffix(".lock").open("a") as file:
        lock_descriptor(file.fileno())
        try:
            _delete_parts(path)
            yield
        finally:
            _delete_parts(path)
            unlock_descriptor(file.fileno())  # closing wouldn't free it, if another thread has forked meanwhile


def entries() -> list[Path]:
    """List every entry, finished or not."""
    folder = location()
    files = *folder.glob(_ENTRY_GLOB), *folder.glob(f"{_ENTRY_GLOB}.*part")
    return sorted({folder / file.name.partition(".")[0] for file in files})


def size_on_disk(path: Path) -> int:
    return sum(file.stat().st_size for file in (path, *_parts(path)) if file.exists())


def remove(path: Path) -> int:
    """Delete an entry, and return the bytes freed."""
    size = size_on_disk(path)
    with locked(path):
        discard(path)
        verified_marker(path).unlink(missing_ok=True)
    return size - size_on_disk(path)


def readable_entries() -> Iterator[Entry]:
    return filter(None, map(read, entries()))


def _is_obsolete(entry: Entry) -> bool:
    """Return whether an entry's weights are gone, or it belongs to another version and has long been unused."""
    if not all(weights.exists() for weights in entry.weights):
        return True
    last_used = max(file.stat().st_mtime for file in (entry.path, verified_marker(entry.path)) if file.exists())
    return entry.manifest.get("version") != VERSION and time.time() - last_used > _MAX_IDLE_SECONDS


def remove_obsolete() -> None:
    """Delete the copies of models whose weights are gone, and what other versions no longer use."""
    for path in entries():
        with suppress(OSError):  # weights that can't be looked at may still be there
            entry = read(path)
            is_obsolete = entry is not None and _is_obsolete(entry)
            del entry  # Windows can't delete a file that is mapped
            if is_obsolete:
                remove(path)


def remove_leftovers() -> None:
    """Delete the unfinished entries of runs that were killed. One whose lock is held is still being written."""
    for part in location().glob(f"{_ENTRY_GLOB}.*part"):
        from filelock import lock_descriptor

        path = part.with_name(part.name.partition(".")[0])
        with suppress(OSError), path.with_suffix(".lock").open("a") as file:
            if lock_descriptor(file.fileno(), blocking=False):
                _delete_parts(path)

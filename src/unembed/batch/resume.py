"""Writes a batch's output file, with a journal beside it from which a killed run can be resumed.

The journal, `.NAME.resume`, is a line of JSON with its version, the seed and the run's settings. Then comes an
entry for each row, written just before the row's result: see `_ENTRY`. So the results themselves can be in any format.
"""

import json
import logging
import os
import struct
import zlib
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from enum import IntFlag
from hashlib import blake2b
from itertools import chain, count
from pathlib import Path
from typing import TYPE_CHECKING, Any, BinaryIO

from unembed.batch.files import naming_in_errors, open_new
from unembed.batch.tables import Dialect
from unembed.errors import InputError

if TYPE_CHECKING:
    from unembed.batch.inputs import LocatedRow

log = logging.getLogger(__name__)
VERSION = 2
_ENTRY = struct.Struct("<8sQIB")  # An entry is the row's digest, its result's length and CRC-32, and its RowFlags.
_JSON_ROW_START = b'{"row": '


class RowFlags(IntFlag):
    """Facts about a row's result. The journal keeps them, so that a resumed run's totals include the earlier rows."""

    FAILED = 1
    ANSWERED = 2
    CORRECT = 4
    INTERVENED = 8
    CORRECT_BEFORE = 16  # The answer was correct without the interventions.


def _digest(row: object) -> bytes:
    return blake2b(json.dumps(row, default=str).encode(), digest_size=8).digest()


def _open_locked(journal: Path, results: Path) -> BinaryIO:
    """Open and lock the journal. On Windows, a lock on the results themselves would keep their readers out."""
    from filelock import lock_descriptor

    file = open(journal, "r+b", opener=lambda name, flags: os.open(name, flags | os.O_CREAT, 0o600))  # noqa: SIM115
    if not lock_descriptor(file.fileno(), blocking=False):
        raise InputError(f"Another run is writing {results}.")
    return file


def _is_partial_json(data: bytes) -> bool:
    """Return whether this is a partly written JSON row, which can't be completed, as a rerun's timings differ."""
    with suppress(ValueError):
        json.loads(data)
        return False
    return data.startswith(_JSON_ROW_START) and b"\n" not in data


class ResumableFile:
    """Appends results to a new file or, with `resume`, to one that an earlier run of the same batch started.

    A recipe is all that decides the results, apart from the rows. `recipes` has one for each version of the journal.
    """

    def __init__(self, path: Path, recipes: dict[int, dict[str, Any]], resume: bool) -> None:
        self._path = path
        if path.exists() and not path.is_file():
            raise InputError(f"A batch's output must be a regular file, which {path} is not. Redirect stdout instead.")
        journal = path.with_name(f".{path.name}.resume")
        self._recipes = {  # They go through JSON so that they compare equal to what a journal holds.
            version: {name: value for name, value in recipe.items() if value is not None}
            for version, recipe in json.loads(json.dumps(recipes, default=str)).items()
        }
        self.is_resumed = resume and path.is_file() and path.stat().st_size > 0
        self.version = VERSION
        self._dialect: Dialect | None = None
        self.rows_done = 0
        self.flag_counts = Counter[RowFlags]()  # These count the rows that an earlier run finished.
        self._tail = b""  # These bytes follow the last whole result, and must be the start of the next one.
        if self.is_resumed and not journal.is_file():
            raise self._cannot_resume(f"its journal, {journal.name}, is not beside it")
        self._file = path.open("r+b") if self.is_resumed else open_new(path, "To finish it, add `resume`.")
        self._journal = _open_locked(journal, path)
        if self.is_resumed:
            self._read_header()
        else:
            self.seed: int = recipes[VERSION].get("seed", int.from_bytes(os.urandom(4)))
            self._write_header()

    def _cannot_resume(self, why: str) -> InputError:
        return InputError(f"Can't resume {self._path}: {why}. Choose another name, or remove it.")

    def _write_header(self) -> None:
        header = {
            "version": VERSION,
            "seed": self.seed,
            "dialect": self._dialect,
            "recipe": self._recipes[str(VERSION)],
        }
        self._journal.seek(0)
        self._journal.truncate()
        self._append(self._journal, json.dumps(header).encode() + b"\n")

    def _read_header(self) -> None:
        try:
            header = json.loads(self._journal.readline())
            self.version, self.seed, earlier = header["version"], int(header["seed"]), dict(header["recipe"])
            self._dialect = Dialect(*header.get("dialect") or ())
        except (ValueError, KeyError, TypeError) as error:
            raise self._cannot_resume("its journal is damaged") from error
        if str(self.version) not in self._recipes:
            raise self._cannot_resume("it was made by a later version of unembed")
        earlier["seed"] = self.seed
        recipe = {"seed": self.seed} | self._recipes[str(self.version)]
        if changed := sorted(name for name in {*earlier, *recipe} if earlier.get(name) != recipe.get(name)):
            raise self._cannot_resume(f"it was made with another {' and '.join(changed)}")

    def settle_dialect(self, dialect: Dialect) -> Dialect:
        """Record a table's dialect before its first row, and return it. A resumed table keeps the one that it had."""
        if not self.is_resumed or self._dialect is None:
            self._dialect = dialect
            self._write_header()
        return self._dialect

    def start_again(self) -> None:
        """Move the results so far to another file, and start this one from the first row."""
        names = (self._path.with_stem(f"{self._path.stem}-old{number or ''}") for number in count())
        aside = next(name for name in names if not name.exists())
        self._file.close()
        self._path.rename(aside)
        self._file = open_new(self._path)
        self.is_resumed, self.version = False, VERSION
        self._write_header()
        log.warning("This version gives different results, so all rows run again. The old ones are in %s.", aside)

    def skip_finished(self, rows: Iterator[LocatedRow]) -> Iterator[LocatedRow]:
        """Check the finished results against the rows and the journal, and return the rows that remain."""
        if not self.is_resumed:
            return rows
        located = next(rows, None)
        while len(entry := self._journal.read(_ENTRY.size)) == _ENTRY.size:
            digest, size, checksum, flags = _ENTRY.unpack(entry)
            if located is None or digest != _digest(located.row):
                raise self._cannot_resume(f"it was made from other input, from row {self.rows_done} on")
            result = self._file.read(size)
            if len(result) < size:
                self._file.seek(-len(result), os.SEEK_CUR)
                break
            if zlib.crc32(result) != checksum:
                raise self._cannot_resume(f"it has been edited, at row {self.rows_done}")
            self.rows_done += 1
            self.flag_counts.update(RowFlags(flags))
            located = next(rows, None)
        self._journal.seek(-len(entry), os.SEEK_CUR)
        self._tail = self._file.read()  # After a power cut, the journal can lag behind by several rows.
        if located is None and self._tail:
            raise self._cannot_resume("it has been added to")
        if _is_partial_json(self._tail):
            self._file.seek(-len(self._tail), os.SEEK_CUR)
            self._file.truncate()
            self._tail = b""
        return rows if located is None else chain([located], rows)

    def _append(self, file: BinaryIO, data: bytes) -> None:
        with naming_in_errors(file.name):
            try:
                file.write(data)
                file.flush()
            except OSError:
                with suppress(OSError):
                    file.close()  # Otherwise Python would retry the write when it frees the file.
                raise

    def write(self, row: object, result: bytes, flags: RowFlags) -> None:
        written, self._tail = self._tail[: len(result)], self._tail[len(result) :]
        if not result.startswith(written):
            raise self._cannot_resume(f"it has been edited or added to, at row {self.rows_done}")
        if self.is_resumed:
            self._journal.truncate()  # Truncating this late leaves the journal whole if resuming is rejected.
        self._append(self._journal, _ENTRY.pack(_digest(row), len(result), zlib.crc32(result), flags))
        self._append(self._file, result[len(written) :])
        self.rows_done += 1

    def finish(self) -> None:
        if self._tail:
            raise self._cannot_resume("it has been added to")

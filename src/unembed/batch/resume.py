"""A batch's output file, and the journal beside it that lets a killed run be finished.

The journal, `.NAME.resume`, is a line of JSON with its version, the seed and the run's settings. Then comes an
entry for each row, written just before the row's result: see `_ENTRY`. So the results themselves can be in any format.
"""

import json
import os
import struct
import zlib
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from hashlib import blake2b
from itertools import chain, count
from pathlib import Path
from typing import Any, BinaryIO

from unembed.batch.inputs import LocatedRow
from unembed.batch.tables import Dialect
from unembed.cli.batch_output import Marks
from unembed.cli.output import naming_in_errors, open_new
from unembed.cli.stderr import tell
from unembed.errors import InputError

VERSION = 2
_ENTRY = struct.Struct("<8sQIB")  # a digest of the row; its result's length and CRC-32; its Marks
_JSON_ROW_START = b'{"row": '


def _digest(row: object) -> bytes:
    return blake2b(json.dumps(row, default=str).encode(), digest_size=8).digest()


def _open_locked(journal: Path, results: Path) -> BinaryIO:
    """On Windows, a lock on the results themselves would keep their readers out."""
    from filelock import lock_descriptor

    file = open(journal, "r+b", opener=lambda name, flags: os.open(name, flags | os.O_CREAT, 0o600))  # noqa: SIM115
    if not lock_descriptor(file.fileno(), blocking=False):
        raise InputError(f"Another run is writing {results}.")
    return file


def _is_torn_json(data: bytes) -> bool:
    """Such a row can't be compared with the same row made again, whose timings differ."""
    with suppress(ValueError):
        json.loads(data)
        return False
    return data.startswith(_JSON_ROW_START) and b"\n" not in data


class ResumableFile:
    def __init__(self, path: Path, recipe: dict[str, Any], recipe_of_version_1: dict[str, Any], resume: bool) -> None:
        """A recipe is all that decides the results, other than the rows."""
        self._path = path
        if path.exists() and not path.is_file():
            raise InputError(f"With --batch, -o needs a file, which {path} is not. Redirect stdout instead.")
        journal = path.with_name(f".{path.name}.resume")
        self._recipes = json.loads(json.dumps({1: recipe_of_version_1, VERSION: recipe}, default=str))
        self.is_resumed = resume and path.is_file() and path.stat().st_size > 0
        self.version = VERSION
        self._dialect: Dialect | None = None  # of a table, once it has begun
        self.rows_done = 0
        self.marks = Counter[Marks]()  # of the rows that were done earlier
        self._torn = b""  # what follows the last whole result, and has to be the start of the next
        if self.is_resumed and not journal.is_file():
            raise self._refusal(f"its journal, {journal.name}, is not beside it")
        self._file = path.open("r+b") if self.is_resumed else open_new(path, "To finish it, add --resume.")
        self._journal = _open_locked(journal, path)
        if self.is_resumed:
            self._read_header()
        else:
            self.seed: int = recipe.get("seed", int.from_bytes(os.urandom(4)))
            self._write_header()

    def _refusal(self, why: str) -> InputError:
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
            raise self._refusal("its journal is damaged") from error
        if str(self.version) not in self._recipes:
            raise self._refusal("it was made by a later version of unembed")
        earlier["seed"] = self.seed
        recipe = {"seed": self.seed} | self._recipes[str(self.version)]
        if changed := sorted(name for name in {*earlier, *recipe} if earlier.get(name) != recipe.get(name)):
            raise self._refusal(f"it was made with another {' and '.join(changed)}")

    def settle(self, dialect: Dialect) -> Dialect:
        """Before the first row is written. A resumed table keeps the dialect that it began in."""
        if not self.is_resumed or self._dialect is None:
            self._dialect = dialect
            self._write_header()
        return self._dialect

    def start_again(self) -> None:
        """The results so far move to a file beside this one, so that nothing is lost."""
        names = (self._path.with_stem(f"{self._path.stem}-old{number or ''}") for number in count())
        aside = next(name for name in names if not name.exists())
        self._file.close()
        self._path.rename(aside)
        self._file = open_new(self._path)
        self.is_resumed, self.version = False, VERSION
        self._write_header()
        tell(f"This version writes other results, so every row is run again. The earlier ones are now in {aside}.")

    def unfinished(self, rows: Iterator[LocatedRow]) -> Iterator[LocatedRow]:
        """The rows after those whose results are whole."""
        if not self.is_resumed:
            return rows
        placed = next(rows, None)
        while len(entry := self._journal.read(_ENTRY.size)) == _ENTRY.size:
            digest, size, checksum, marks = _ENTRY.unpack(entry)
            if placed is None or digest != _digest(placed.row):
                raise self._refusal(f"it was made from other input, from row {self.rows_done} on")
            result = self._file.read(size)
            if len(result) < size:
                self._file.seek(-len(result), os.SEEK_CUR)
                break
            if zlib.crc32(result) != checksum:
                raise self._refusal(f"it has been edited, at row {self.rows_done}")
            self.rows_done += 1
            self.marks.update(Marks(marks))
            placed = next(rows, None)
        self._journal.seek(-len(entry), os.SEEK_CUR)
        self._torn = self._file.read()  # after a power cut, the journal can lag behind by several rows
        if placed is None and self._torn:
            raise self._refusal("it has been added to")
        if _is_torn_json(self._torn):
            self._file.seek(-len(self._torn), os.SEEK_CUR)
            self._file.truncate()
            self._torn = b""
        return rows if placed is None else chain([placed], rows)

    def _append(self, file: BinaryIO, data: bytes) -> None:
        with naming_in_errors(file.name):
            try:
                file.write(data)
                file.flush()
            except OSError:
                with suppress(OSError):
                    file.close()  # or Python would try the write again when it frees the file
                raise

    def write(self, row: object, result: bytes, marks: Marks) -> None:
        written, self._torn = self._torn[: len(result)], self._torn[len(result) :]
        if not result.startswith(written):
            raise self._refusal(f"it has been edited or added to, at row {self.rows_done}")
        if self.is_resumed:
            self._journal.truncate()  # only now, so that a refusal leaves it whole
        self._append(self._journal, _ENTRY.pack(_digest(row), len(result), zlib.crc32(result), marks))
        self._append(self._file, result[len(written) :])
        self.rows_done += 1

    def finish(self) -> None:
        if self._torn:
            raise self._refusal("it has been added to")

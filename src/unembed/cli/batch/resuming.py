"""A batch's output file, and the journal beside it that lets a killed run be finished.

The journal, `.NAME.resume`, is a line of JSON with its version, the seed and the run's settings. Then comes an
entry for each row, written just before the row's result: see `_ENTRY`. So the results themselves can be in any format.
"""

import json
import os
import struct
import zlib
from collections.abc import Iterator
from hashlib import blake2b
from itertools import chain, islice
from pathlib import Path
from typing import Any, BinaryIO

from unembed.cli.batch.inputs import Placed
from unembed.cli.output_file import open_new
from unembed.errors import InputError

VERSION = 1
_ENTRY = struct.Struct("<8sQI?")  # a digest of the row; its result's length and CRC-32; whether it failed


def _digest(row: object) -> bytes:
    return blake2b(json.dumps(row, default=str).encode(), digest_size=8).digest()


def _open_locked(journal: Path, results: Path) -> BinaryIO:
    """On Windows, a lock on the results themselves would keep their readers out."""
    from filelock import lock_descriptor

    file = open(journal, "r+b", opener=lambda name, flags: os.open(name, flags | os.O_CREAT, 0o600))  # noqa: SIM115
    if not lock_descriptor(file.fileno(), blocking=False):
        raise InputError(f"Another run is writing {results}.")
    return file


class ResumableFile:
    def __init__(self, path: Path, recipe: dict[str, Any], resume: bool) -> None:
        """`recipe` is all that decides the results, other than the rows."""
        self._path = path
        if path.exists() and not path.is_file():
            raise InputError(f"With --batch, -o needs a file, which {path} is not. Redirect stdout instead.")
        journal = path.with_name(f".{path.name}.resume")
        recipe = json.loads(json.dumps(recipe, default=str))
        self.is_resumed = resume and path.is_file() and path.stat().st_size > 0
        self.rows_done = 0
        self.any_failed = False
        if self.is_resumed and not journal.is_file():
            raise self._refusal(f"its journal, {journal.name}, is not beside it")
        self._file = path.open("r+b") if self.is_resumed else open_new(path, "To finish it, add --resume.")
        self._journal = _open_locked(journal, path)
        if self.is_resumed:
            seed = self._check_header(recipe)
        else:
            seed = recipe.get("seed", int.from_bytes(os.urandom(4)))
            self._journal.truncate()
            self._journal.write(json.dumps({"version": VERSION, "seed": seed, "recipe": recipe}).encode() + b"\n")
            self._journal.flush()
        self.seed: int = seed

    def _refusal(self, why: str) -> InputError:
        return InputError(f"Can't resume {self._path}: {why}. Choose another name, or remove it.")

    def _check_header(self, recipe: dict[str, Any]) -> int:
        try:
            header = json.loads(self._journal.readline())
            version, seed, earlier = header["version"], int(header["seed"]), dict(header["recipe"])
        except (ValueError, KeyError, TypeError) as error:
            raise self._refusal("its journal is damaged") from error
        if version != VERSION:
            raise self._refusal("it was made by a later version of unembed")
        earlier["seed"] = seed
        recipe = {"seed": seed} | recipe
        if changed := sorted(name for name in {*earlier, *recipe} if earlier.get(name) != recipe.get(name)):
            raise self._refusal(f"it was made with another {' and '.join(changed)}")
        return seed

    def unfinished(self, rows: Iterator[Placed]) -> Iterator[Placed]:
        """The rows after those whose results are whole. A result that was torn is dropped."""
        if not self.is_resumed:
            return rows
        torn: list[Placed] = []
        while len(entry := self._journal.read(_ENTRY.size)) == _ENTRY.size:
            digest, size, checksum, failed = _ENTRY.unpack(entry)
            placed = next(rows, None)
            if placed is None or digest != _digest(placed.row):
                raise self._refusal(f"it was made from other input, from row {self.rows_done} on")
            result = self._file.read(size)
            if len(result) < size:
                self._file.seek(-len(result), os.SEEK_CUR)
                torn.append(placed)
                break
            if zlib.crc32(result) != checksum:
                raise self._refusal(f"it has been edited, at row {self.rows_done}")
            self.rows_done += 1
            self.any_failed |= failed
        end = self._file.tell()
        if not torn and (rest := self._file.read(1 << 24)):
            torn.extend(islice(rows, 1))  # after a power cut, the journal can lag behind the results
            if b"\n" in rest or not torn:
                raise self._refusal("it has been added to")
        self._file.seek(end)
        self._file.truncate()
        self._journal.seek(-len(entry), os.SEEK_CUR)
        self._journal.truncate()
        return chain(torn, rows)

    def write(self, row: object, result: bytes, failed: bool) -> None:
        self._journal.write(_ENTRY.pack(_digest(row), len(result), zlib.crc32(result), failed))
        self._journal.flush()
        self._file.write(result)
        self._file.flush()

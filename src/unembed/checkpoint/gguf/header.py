"""Parse a GGUF file's header: its metadata, and the records that say where its tensors lie.

The `gguf` package's reader makes an array object for every token, which takes many seconds for a large vocabulary.
"""

import mmap
import struct
from collections.abc import Iterator, Sequence
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

import numpy as np

from unembed.checkpoint.config import check_not_lfs_pointer
from unembed.errors import CheckpointError

# The largest published vocabularies take about 16 MiB, in 1.3 million tokens, merges, scores and types.
MAX_HEADER_BYTES = 128 << 20
MAX_ARRAY_ITEMS = 1 << 22  # This is for all of a file's arrays together.
MAX_ENTRIES = 1 << 15  # A file may have this many metadata keys, and this many tensors.
FLOAT_TYPE_IDS = (0, 1, 30)  # These are F32, F16 and BF16.
# Passing a large vocabulary's strings one by one would add a quarter or more to a short run, so they go in windows.
_WINDOW_BYTES = 1 << 17
_STEP = 1 << 10  # Where a window yields fewer strings than this, this many are passed one by one.
_MAX_DIMENSIONS = 4
_MAX_NAME_BYTES = 256  # The format allows a tensor's name 64.
_MAX_FLOATS = 4096
_NUMBER_FORMATS = {0: "B", 1: "b", 2: "H", 3: "h", 4: "I", 5: "i", 6: "f", 7: "?", 10: "Q", 11: "q", 12: "d"}
_STRING, _ARRAY = 8, 9
_read_length = struct.Struct("<Q").unpack_from


class StringArray(Sequence[str]):
    """An array of strings is decoded only when an item is first used. `data` has each string after its length."""

    def __init__(self, data: bytes, length: int) -> None:
        self.data = data
        self._length = length

    @cached_property
    def _items(self) -> list[str]:
        data, end, items = self.data, 0, []
        for _ in range(self._length):
            start = end + 8
            end = start + _read_length(data, end)[0]
            items.append(data[start:end].decode(errors="replace"))
        return items

    def __len__(self) -> int:
        return self._length

    def __iter__(self) -> Iterator[str]:
        return iter(self._items)

    def __getitem__(self, index: Any) -> Any:
        return self._items[index]


class TensorRecord(NamedTuple):
    name: str
    file: Path
    shape: tuple[int, ...]  # This is in NumPy's order, with the length of a row last.
    type_id: int
    offset: int  # This counts from the start of the file.


class Header(NamedTuple):
    """In `metadata`, an array of numbers is a list, and an array of strings is a StringArray."""

    metadata: dict[str, Any]
    tensors: dict[str, TensorRecord]


def raise_damaged(path: Path, problem: str) -> NoReturn:
    raise CheckpointError(f"{path} is truncated or damaged: {problem}. Fetch or convert it again.")


def _leading_short_strings(window: bytes, most: int) -> tuple[int, int]:
    """Return how many strings of under 256 bytes lie at the start of a window, up to `most`, and their size.

    Such a string's length is a byte that isn't zero, followed by zeros. This finds all of those at once, and keeps them
    for as long as each is where the string before it ends.
    """
    data = np.frombuffer(window + bytes(8), np.uint8)
    starts = np.flatnonzero((data[:-8] != 0) & (data[1:-7] == 0))[:most]
    lengths = np.ndarray(len(window), "<u8", data, strides=1)[starts]
    bounds = np.append(0, starts + 8 + data[starts])
    count = int(np.append((starts == bounds[:-1]) & (lengths < 256) & (bounds[1:] <= len(window)), False).argmin())
    return count, int(bounds[count])


class _Parser:
    def __init__(self, path: Path, data: mmap.mmap) -> None:
        self._path = path
        self._data = data
        self._position = 0
        self._items_left = MAX_ARRAY_ITEMS

    def _skip(self, size: int) -> int:
        """Move past `size` bytes, and return the position of the first."""
        start, self._position = self._position, self._position + size
        if self._position > len(self._data):
            raise_damaged(self._path, "its header runs past the end of the file")
        if self._position > MAX_HEADER_BYTES:
            raise_damaged(self._path, f"its header is over the limit of {MAX_HEADER_BYTES >> 20} MiB")
        return start

    def _numbers(self, format: str, count: int = 1) -> tuple[Any, ...]:
        return struct.unpack_from(f"<{count}{format}", self._data, self._skip(count * struct.calcsize(f"<{format}")))

    def _count(self, what: str, limit: int, format: str = "Q") -> int:
        count: int = self._numbers(format)[0]
        if count > limit:
            raise_damaged(self._path, f"its header claims {count:,} {what}, where the limit is {limit:,}")
        return count

    def _string(self, length: int | None = None) -> str:
        start = self._skip(self._numbers("Q")[0] if length is None else length)
        return self._data[start : self._position].decode(errors="replace")

    def _strings(self, count: int) -> StringArray:
        data, end, left = self._data, self._position, count
        try:
            while left:
                passed, size = _leading_short_strings(data[end : end + _WINDOW_BYTES], left) if left > _STEP else (0, 0)
                end, left = end + size, left - passed
                if passed < _STEP:
                    for _ in range(step := min(left, _STEP)):
                        end += 8 + _read_length(data, end)[0]
                    left -= step
        except struct.error, OverflowError:
            end = len(data) + 1
        return StringArray(data[self._skip(end - self._position) : end], count)

    def _number_format(self, type_id: int) -> str:
        return _NUMBER_FORMATS.get(type_id) or raise_damaged(self._path, f"a value has the unknown type {type_id}")

    def _value(self) -> Any:
        [type_id] = self._numbers("I")
        if type_id == _STRING:
            return self._string()
        if type_id != _ARRAY:
            return self._numbers(self._number_format(type_id))[0]
        [type_id] = self._numbers("I")
        count = self._count("items in an array", self._items_left)
        self._items_left -= count
        return self._strings(count) if type_id == _STRING else list(self._numbers(self._number_format(type_id), count))

    def _record(self) -> TensorRecord:
        name = self._string(self._count("bytes in a tensor's name", _MAX_NAME_BYTES))
        shape = self._numbers("Q", self._count("dimensions in a tensor", _MAX_DIMENSIONS, "I"))[::-1]
        return TensorRecord(name, self._path, shape or (1,), *self._numbers("I"), *self._numbers("Q"))

    def header(self) -> Header:
        _magic, version = self._numbers("I", 2)
        if version not in (2, 3):
            kind = f"version {version}" if version & 0xFFFF else "big-endian"
            raise CheckpointError(f"{self._path} is a {kind} GGUF file. Only little-endian versions 2 and 3 are read.")
        tensor_count, key_count = self._count("tensors", MAX_ENTRIES), self._count("metadata keys", MAX_ENTRIES)
        metadata = {self._string(): self._value() for _ in range(key_count)}
        records = [self._record() for _ in range(tensor_count)]
        alignment = metadata.get("general.alignment", 32)
        if type(alignment) is not int or alignment < 1 or alignment.bit_count() != 1:
            raise_damaged(self._path, "`general.alignment` is not a power of two")
        start = self._position + -self._position % alignment
        tensors = {record.name: record._replace(offset=start + record.offset) for record in records}
        if len(metadata) < key_count or len(tensors) < tensor_count:
            raise_damaged(self._path, "its header has two keys or two tensors of the same name")
        if any(record.offset >= len(self._data) for record in tensors.values()):
            raise_damaged(self._path, "its tensors run past the end of the file")
        return Header(metadata, tensors)


@lru_cache(maxsize=8)
def _parse(path: Path, *_version: int) -> Header:
    check_not_lfs_pointer(path)
    with path.open("rb") as file:
        if file.read(4) != b"GGUF":
            raise CheckpointError(f"{path} is not a GGUF file: it doesn't start as one does. Fetch it again.")
        with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
            return _Parser(path, data).header()


def read_header(path: Path) -> Header:
    """Return a file's header, which is parsed again only if the file has changed. Callers must not change it."""
    status = path.stat()
    return _parse(path, status.st_ino, status.st_size, status.st_mtime_ns)


def read_metadata(path: Path) -> dict[str, Any]:
    return read_header(path).metadata


def read_float32(record: TensorRecord) -> list[float]:
    """Return the values of a short float32 vector, such as RoPE's factors."""
    if record.type_id != 0 or len(record.shape) != 1 or record.shape[0] > _MAX_FLOATS:
        raise_damaged(record.file, f"`{record.name}` is not a short vector of float32")
    with record.file.open("rb") as file:
        file.seek(record.offset)
        data = file.read(4 * record.shape[0])
    if len(data) < 4 * record.shape[0]:
        raise_damaged(record.file, f"`{record.name}` runs past the end of the file")
    return list(struct.unpack(f"<{record.shape[0]}f", data))

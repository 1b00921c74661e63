"""Keeps what a large tokenizer needs for a quick start in the cache, beside the prepared models."""

from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import tokenizers

from unembed.checkpoint.locate import Checkpoint
from unembed.errors import UnembedError
from unembed.text.token_bytes import Inner, TokenBytes
from unembed.text.tokenizer_files import read_tokenizer

LARGE = 4_000_000  # bytes of tokenizer.json, from which loading it would be a good part of a short run


def _size(inner: Inner, rows: int) -> int:
    """How many of the embedding's rows are real tokens. Any above only pad it."""
    return next((count for count in range(rows, 0, -1) if inner.id_to_token(count - 1) is not None), 0)


def _from_cache(path: Path, load: Callable[[], tokenizers.Tokenizer], about: tuple[Any, ...], rows: int) -> TokenBytes:
    from unembed.backends import cache
    from unembed.text.partial_tokenizer import PartialTokenizer, joined, parted, take_apart

    code = cache.source_stamp(
        *(f"text/{name}.py" for name in ("partial_tokenizer", "tokenizer_cache", "token_bytes", "tokenizer_files"))
    )
    stamp = cache.digest(cache.file_state(path), about, rows, tokenizers.__version__, code)
    place = cache.private_folder() / f"tokenizer-{cache.digest(str(path), rows, cache.VERSION)}"
    entry = cache.read(place, stamp)
    if entry and entry.manifest["checked"]:
        inner = PartialTokenizer(entry.checked_part, load)
        return TokenBytes(inner, _size(inner, rows), known_table=lambda: parted(entry.checked_part("table")))

    whole = load()
    spelling = TokenBytes(whole, _size(whole, rows))
    if entry is None:
        with cache.locked(place), cache.create(place, stamp) as writer:
            writer.manifest["weights"] = [str(path)]  # so that it goes when that does
            if parts := take_apart(whole):
                for name, data in (parts | {"table": joined(spelling.table)}).items():
                    writer.write_checked(name, data)
    return spelling


def open_token_bytes(checkpoint: Checkpoint, config: dict[str, Any]) -> TokenBytes:
    path = checkpoint.tokenizer.folder / "tokenizer.json"
    load = partial(read_tokenizer, checkpoint, config)
    if path.is_file() and path.stat().st_size >= LARGE:
        with suppress(OSError, UnembedError):  # without a cache, it only starts more slowly
            return _from_cache(path, load, (config, checkpoint.spec.llama_tokenizer), checkpoint.spec.vocab)
    whole = load()
    return TokenBytes(whole, _size(whole, checkpoint.spec.vocab))

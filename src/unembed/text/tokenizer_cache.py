"""Keeps what a large tokenizer needs for a quick start in the cache, beside the prepared models."""

import marshal
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import tokenizers

from unembed.checkpoint.locate import Checkpoint
from unembed.errors import UnembedError
from unembed.text.token_bytes import TokenBytes
from unembed.text.tokenizer_files import read_tokenizer

LARGE = 4_000_000  # bytes of tokenizer.json, from which loading it would be a good part of a short run


def _from_cache(path: Path, load: Callable[[], tokenizers.Tokenizer], about: tuple[Any, ...], rows: int) -> TokenBytes:
    from unembed.backends import cache
    from unembed.text.partial_tokenizer import PartialTokenizer, take_apart

    code = cache.source_stamp("text/*token*.py")
    stamp = cache.digest(cache.file_state(path), about, rows, tokenizers.__version__, marshal.version, code)
    place = cache.private_folder() / f"tokenizer-{cache.digest(str(path), rows, cache.VERSION)}"
    entry = cache.read(place, stamp)
    if entry and entry.manifest["checked"]:
        inner = PartialTokenizer(marshal.loads(entry.checked_part("parts")), load)
        return TokenBytes(inner, rows, known_table=lambda: marshal.loads(entry.checked_part("table")))

    whole = load()
    spelling = TokenBytes(whole, rows)
    if entry is None:
        with cache.locked(place), cache.create(place, stamp) as writer:
            writer.manifest["weights"] = [str(path)]  # so that it goes when that does
            if parts := take_apart(whole):
                writer.write_checked("parts", marshal.dumps(parts))
                writer.write_checked("table", marshal.dumps(spelling.table))
    return spelling


def open_token_bytes(checkpoint: Checkpoint, config: dict[str, Any]) -> TokenBytes:
    path = checkpoint.tokenizer.folder / "tokenizer.json"
    load = partial(read_tokenizer, checkpoint, config)
    if path.is_file() and path.stat().st_size >= LARGE:
        with suppress(OSError, UnembedError):  # without a cache, it only starts more slowly
            return _from_cache(path, load, (config, checkpoint.spec.llama_tokenizer), checkpoint.spec.vocab)
    return TokenBytes(load(), checkpoint.spec.vocab)

"""Cache the PartialTokenizer data and token bytes of a large tokenizer, or of a GGUF file's, on disk."""

import marshal
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import tokenizers

from unembed.checkpoint.locate import Checkpoint
from unembed.errors import KernelsUnavailable
from unembed.text.token_bytes import TokenBytes
from unembed.text.tokenizer_files import read_tokenizer

MIN_CACHED_BYTES = 4_000_000  # A smaller tokenizer.json loads quickly enough as it is.


def _from_cache(path: Path, rows: int, load: Callable[[], tokenizers.Tokenizer], settings: object) -> TokenBytes:
    """Load the tokenizer that `load` makes from the file at `path`. `settings` is whatever else it depends on."""
    from unembed.backends import cache
    from unembed.text.partial_tokenizer import PartialTokenizer, split_tokenizer

    code = cache.source_stamp("text/*token*.py", "text/gguf_splitting.py"), tokenizers.__version__, marshal.version
    stamp = cache.digest(cache.file_state(path), settings, rows, code)
    entry_path = cache.private_folder() / f"tokenizer-{cache.digest(str(path), rows, cache.VERSION)}"
    entry = cache.read(entry_path, stamp)
    if entry and entry.manifest["checked"]:
        inner = PartialTokenizer(marshal.loads(entry.checked_part("parts")), load)
        return TokenBytes(inner, rows, load_table=lambda: marshal.loads(entry.checked_part("table")))

    whole = load()
    token_bytes = TokenBytes(whole, rows)
    if entry is None:
        with cache.locked(entry_path), cache.create(entry_path, stamp) as writer:
            writer.manifest["weights"] = [str(path)]  # The entry is removed once this file is gone.
            if parts := split_tokenizer(whole):
                writer.write_checked("parts", marshal.dumps(parts))
                writer.write_checked("table", marshal.dumps(token_bytes.table))
    return token_bytes


def load_cached(path: Path, rows: int, load: Callable[[], tokenizers.Tokenizer], settings: object = None) -> TokenBytes:
    with suppress(OSError, KernelsUnavailable):  # Without the cache, the tokenizer only starts more slowly.
        return _from_cache(path, rows, load, settings)
    return TokenBytes(load(), rows)


def load_token_bytes(checkpoint: Checkpoint, config: dict[str, Any]) -> TokenBytes:
    """Load a checkpoint's tokenizer files, from the cache if they are large. `config` is its tokenizer_config.json."""
    path = checkpoint.tokenizer.folder / "tokenizer.json"
    load = partial(read_tokenizer, checkpoint, config)
    if path.is_file() and path.stat().st_size >= MIN_CACHED_BYTES:
        return load_cached(path, checkpoint.spec.vocab, load, (config, checkpoint.spec.llama_tokenizer))
    return TokenBytes(load(), checkpoint.spec.vocab)

"""Cache a large tokenizer's PartialTokenizer data and token bytes on disk, beside the prepared models."""

import marshal
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import tokenizers

from unembed.checkpoint.locate import Checkpoint
from unembed.errors import UnembedError
from unembed.text.token_bytes import TokenBytes
from unembed.text.tokenizer_files import read_tokenizer

MIN_CACHED_BYTES = 4_000_000  # A smaller tokenizer.json loads quickly enough as it is.


def _from_cache(path: Path, checkpoint: Checkpoint, config: dict[str, Any]) -> TokenBytes:
    from unembed.backends import cache
    from unembed.text.partial_tokenizer import PartialTokenizer, split_tokenizer

    load = partial(read_tokenizer, checkpoint, config)
    rows = checkpoint.spec.vocab
    code = cache.source_stamp("text/*token*.py"), tokenizers.__version__, marshal.version
    stamp = cache.digest(cache.file_state(path), config, checkpoint.spec.llama_tokenizer, rows, code)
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


def load_token_bytes(checkpoint: Checkpoint, config: dict[str, Any]) -> TokenBytes:
    """Load a checkpoint's tokenizer, from the cache if it is large. `config` is its tokenizer_config.json."""
    path = checkpoint.tokenizer.folder / "tokenizer.json"
    if path.is_file() and path.stat().st_size >= MIN_CACHED_BYTES:
        with suppress(OSError, UnembedError):  # Without the cache, the tokenizer only starts more slowly.
            return _from_cache(path, checkpoint, config)
    return TokenBytes(read_tokenizer(checkpoint, config), checkpoint.spec.vocab)

"""Finding and opening the smaller model that drafts for a model. The default one never stops a run."""

import logging
from dataclasses import dataclass, replace

from unembed.backends.base import Backend
from unembed.backends.choose import open_backend
from unembed.checkpoint.catalog import default_draft
from unembed.checkpoint.locate import Checkpoint, locate
from unembed.errors import SettingError, UnembedError
from unembed.settings.runtime import NO_DRAFT, Runtime
from unembed.text.tokenizer import Tokenizer

log = logging.getLogger(__name__)
_SAMPLED_TOKENS = 200  # This many of two vocabularies' tokens are compared.
_MIN_AGREEMENT = 0.9  # Models of one family may differ in their special tokens.


@dataclass(frozen=True)
class DraftModel:
    checkpoint: Checkpoint
    tokenizer: Tokenizer

    def has_vocabulary_of(self, tokenizer: Tokenizer) -> bool:
        ids = range(0, tokenizer.size, max(1, tokenizer.size // _SAMPLED_TOKENS))
        agreeing = sum(tokenizer.piece(token).bytes == self.tokenizer.piece(token).bytes for token in ids)
        return agreeing >= _MIN_AGREEMENT * len(ids) and self.checkpoint.spec.vocab >= tokenizer.size

    def is_prepared(self) -> bool:
        from unembed.backends.cpu.prepare import has_self_draft

        return has_self_draft(self.checkpoint)

    def open(self, runtime: Runtime, beside: Backend) -> Backend | None:
        """Open the draft on the threads of the model's backend, or warn and return None."""
        own_runtime = replace(runtime, backend="kernels", quantize="none")
        try:
            backend = open_backend(self.checkpoint, own_runtime, self.tokenizer.encode_sample)
        except UnembedError as error:
            _warn(self.checkpoint.name, error)
            return None
        backend.share_threads(beside)
        return backend


def _warn(name: str, error: UnembedError) -> None:
    log.warning("Going on without the draft model %s, which only adds speed. %s", name, error)


def _find(name: str, model: Checkpoint, tokenizer: Tokenizer) -> DraftModel:
    checkpoint = locate(name)
    draft = DraftModel(checkpoint, Tokenizer(checkpoint))
    if not draft.has_vocabulary_of(tokenizer):
        raise SettingError(f"The `draft` {name} has another vocabulary than {model.name}. Use a model of its family.")
    return draft


def find_draft(model: Checkpoint, tokenizer: Tokenizer, runtime: Runtime) -> DraftModel | None:
    """Find the draft that `runtime` names or else the model's default, fetching it if need be."""
    if runtime.draft == NO_DRAFT or runtime.device != "cpu" or runtime.backend == "torch":
        return None
    if runtime.draft is not None:
        return _find(runtime.draft, model, tokenizer)
    if name := default_draft(model.name):
        try:
            return _find(name, model, tokenizer)
        except UnembedError as error:
            _warn(name, error)
    return None

"""The parts of a model that all calls share: its checkpoint, tokenizer and engine."""

import os
import threading
from collections.abc import Iterator
from functools import cached_property
from itertools import chain
from typing import TYPE_CHECKING, NamedTuple

from unembed.backends.base import Backend
from unembed.backends.choose import open_backend
from unembed.backends.edits import Edit
from unembed.checkpoint.catalog import default_model
from unembed.checkpoint.locate import locate
from unembed.decoding.generation import TextGenerator
from unembed.decoding.logits_processor import LogitsProcessor
from unembed.decoding.speculative.drafts import Draft, SelfDraft, SeparateDraft
from unembed.decoding.speculative.speculator import Speculator
from unembed.draft_models import DraftModel, find_draft
from unembed.engine.engine import Engine
from unembed.engine.requests import Work, edited
from unembed.interventions.intervener import Intervener
from unembed.prompts import PromptEncoder
from unembed.results.base import Origin
from unembed.results.generation import Generation
from unembed.settings.call import SEED_COUNT, Settings
from unembed.settings.defaults import Defaults
from unembed.settings.runtime import Runtime
from unembed.systems.resources import usable_cores
from unembed.text.tokenizer import Tokenizer

if TYPE_CHECKING:
    from unembed.backends.gradients import Gradients

_LARGE_MODEL_BYTES = 10**9  # A smaller model's draft takes only seconds to prepare.


class LoadedModel:
    """A checkpoint and its tokenizer. The weights are loaded when the engine is first needed.

    `is_brief` is for a command that makes one call. A large model then doesn't wait for a draft that wasn't asked for.
    """

    def __init__(
        self, name: str | os.PathLike[str] | None = None, runtime: Runtime | None = None, *, is_brief: bool = False
    ) -> None:
        self.runtime = runtime or Runtime()
        adapter = self.runtime.adapter
        if name is None:  # an adapter then names its own base model
            name, adapter = adapter or default_model(), None
        self.checkpoint = locate(name, adapter, self.runtime.tokenizer)
        self.name = self.checkpoint.name
        self.tokenizer = Tokenizer(self.checkpoint)
        self.prompts = PromptEncoder(self.checkpoint, self.tokenizer)
        self.max_positions = self.checkpoint.spec.max_positions
        source = "generation_config.json" if self.checkpoint.config else "sampling defaults"
        self.defaults = Defaults(self.checkpoint.generation_config, self.tokenizer.size, self.max_positions, source)
        self.origin = Origin(self.name, self.runtime.quantize)
        self._skips_draft = is_brief and self.runtime.draft is None and self.checkpoint.size > _LARGE_MODEL_BYTES
        self.went_without_draft = False  # This is set if a text was generated without a draft that could be prepared.
        # Each process has its own lock, since a forked child could inherit one that is held.
        self._load_locks: dict[int, threading.Lock] = {}

    @cached_property
    def _draft_model(self) -> DraftModel | None:
        return find_draft(self.checkpoint, self.tokenizer, self.runtime)

    @cached_property
    def engine(self) -> Engine:
        with self._load_locks.setdefault(os.getpid(), threading.Lock()):
            if "engine" not in vars(self):  # another thread may have loaded it meanwhile
                draft, encode = self._draft_model, self.tokenizer.encode_sample
                self_draft, with_blocks = (
                    not (draft or self._skips_draft),
                    bool(draft and draft.checkpoint.is_quantized),
                )
                backend = open_backend(self.checkpoint, self.runtime, encode, self_draft, with_blocks)
                self.engine = Engine(backend, self.runtime.prefix_cache)
        return self.engine

    @property
    def backend(self) -> Backend:
        return self.engine.backend

    @cached_property
    def speculator(self) -> Speculator | None:
        """The speculative decoding that all texts share. A draft model is loaded when this is first needed."""
        backend = self.backend
        if not backend.is_batch_invariant:  # verifying several tokens at once would then change their logits
            return None
        with self._load_locks.setdefault(os.getpid(), threading.Lock()):
            if "speculator" not in vars(self):
                self.speculator = Speculator(self._open_draft(backend))
        return self.speculator

    def _open_draft(self, backend: Backend) -> Draft | None:
        if draft := self._draft_model:
            self.went_without_draft = self._skips_draft and not draft.is_prepared()
            if not self.went_without_draft and (smaller := draft.open(self.runtime, backend)):
                return SeparateDraft(smaller)
        elif self._skips_draft:
            self.went_without_draft = not (backend.has_draft or self.checkpoint.is_quantized)
        return SelfDraft(backend) if backend.has_draft else None

    @cached_property
    def intervener(self) -> Intervener:
        prompts = self.prompts  # Holding the model itself would keep its weights after it is deleted.
        return Intervener(self.engine, lambda prompt, settings: prompts.encode_for_inspection(prompt, settings).ids)

    @cached_property
    def gradients(self) -> Gradients:
        from unembed.backends.gradients import Gradients

        return Gradients(self.backend, self.checkpoint, self.runtime.threads or usable_cores())

    def logits_processor(self, prompt: object, settings: Settings) -> LogitsProcessor:
        """Tokenize a prompt, and return what applies the sampling settings and any constraint after it."""
        return LogitsProcessor(self.prompts.encode_for_generation(prompt, settings), settings, self.tokenizer)

    def check_shared_settings(self, settings: Settings) -> None:
        """Reject a bad setting that all rows of a batch share, so that it fails the call once, and not every row."""
        LogitsProcessor(self.prompts.placeholder(settings), settings, self.tokenizer)
        self.intervener.edits(settings, length=None)

    def generation_requests(
        self, prompt: object, settings: Settings, count: int = 1, *, seed: int | None = None, verbatim: bool = False
    ) -> Iterator[GenerationRequest]:
        """Check a prompt now, and yield `count` requests to continue it, whose seeds count up from `seed`.

        Every call that generates starts here, and so does the server, which submits the requests' work to the engine
        itself. With `verbatim`, a final space stays in the prompt and isn't moved into the first generated token.
        """
        encode = self.prompts.encode_for_inspection if verbatim else self.prompts.encode_for_generation
        encoded = encode(prompt, settings)
        processors = (LogitsProcessor(encoded, settings, self.tokenizer) for _ in range(count))
        first = next(processors)  # which rejects a bad constraint before the weights are loaded
        edits = self.intervener.edits(settings, len(encoded.ids))
        speculator = self.speculator if settings.speculate else None
        first_seed = settings.seed_or_random() if seed is None else seed
        return (
            GenerationRequest(self, processor, edits, (first_seed + index) % SEED_COUNT, speculator)
            for index, processor in enumerate(chain([first], processors))
        )


class GenerationRequest(NamedTuple):
    """One text to generate, with its prompt tokenized and its settings checked."""

    model: LoadedModel
    processor: LogitsProcessor
    edits: tuple[Edit, ...]
    seed: int
    speculator: Speculator | None

    def generate(self, streaming: bool = False) -> Work[Generation]:
        """Return the engine's work for the text. With `streaming`, the work emits a Step for each token."""
        model = self.model
        generator = TextGenerator(self.processor, self.seed, model.max_positions, model.origin)
        return edited(generator.work(model.engine.clock, self.speculator, streaming), self.edits)

"""The Python API. Each method turns its arguments into work for the engine, and imports only what that needs."""

import os
from typing import TYPE_CHECKING, Any, Unpack

from unembed.api.generating import GeneratingMethods
from unembed.api.inspecting import InspectingMethods
from unembed.api.keywords import LoadKeywords, PromptKeywords, expand_keywords
from unembed.api.scoring import ScoringMethods
from unembed.errors import InputError
from unembed.prompts import Prompt
from unembed.settings.runtime import RUNTIME, Runtime

if TYPE_CHECKING:
    from unembed.results.vocabulary import Tokenization


class Model(GeneratingMethods, InspectingMethods, ScoringMethods):
    """A language model, as `unembed.load` returns it. Calls from several threads are batched together.

    A prompt, a context or a text is a string, a list of token ids, or a list of {"role", "content"} messages.
    """

    @expand_keywords
    def tokenize(self, prompt: Prompt, **settings: Unpack[PromptKeywords]) -> "Tokenization":
        """Return the tokens that the model would read for a prompt, or the text of a list of ids."""
        from unembed.api.tokenization import tokenization

        return tokenization(self.prompts, self.name, prompt, settings)


@expand_keywords
def load(name: str | os.PathLike[str] | None = None, **settings: Unpack[LoadKeywords]) -> Model:
    """Load a model, downloading it if necessary. `name` is an alias, a Hub id, a folder or a name in checkpoints/."""
    if unknown := [setting for setting in settings if setting not in RUNTIME]:
        raise InputError(f"No setting {unknown[0]!r}. A model is loaded with {', '.join(RUNTIME)}.")
    given: dict[str, Any] = dict(settings)
    model = Model(name, Runtime(**given))
    _ = model.engine
    return model

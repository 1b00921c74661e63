"""A text as the tokens that a model reads."""

from typing import Any

from unembed.checkpoint.catalog import default_model
from unembed.checkpoint.files import Parts
from unembed.checkpoint.locate import Name, locate
from unembed.prompts import Prompt, PromptEncoder
from unembed.results.vocabulary import Tokenization
from unembed.settings.call import TOKENIZING, Settings, checked
from unembed.text.tokenizer import Tokenizer


def tokenization(prompts: PromptEncoder, model_name: str, prompt: object, settings: dict[str, Any]) -> Tokenization:
    encoded = prompts.to_count(prompt, Settings(**checked(settings, TOKENIZING)))
    pieces = [prompts.tokenizer.piece(token) for token in encoded.ids]
    tokens = [piece.text for piece in pieces]
    return Tokenization(model_name, encoded.text, encoded.ids, tokens, [piece.bytes for piece in pieces])


def tokenize(
    prompt: Prompt,
    model: Name | None = None,
    *,
    adapter: Name | None = None,
    tokenizer: Name | None = None,
    **settings: Any,
) -> Tokenization:
    """The tokens that a model would read, or the text of some ids. Its weights are neither fetched nor loaded."""
    checkpoint = locate(default_model() if model is None else model, adapter, tokenizer, Parts.CONFIG | Parts.TOKENIZER)
    return tokenization(PromptEncoder(checkpoint, Tokenizer(checkpoint)), checkpoint.name, prompt, settings)

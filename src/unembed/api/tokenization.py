"""Tokenizes a prompt as a model would read it."""

from collections.abc import Mapping
from typing import Any, Unpack

from unembed.api.keywords import PromptKeywords, expand_keywords
from unembed.checkpoint.catalog import default_model
from unembed.checkpoint.files import Parts
from unembed.checkpoint.locate import Name, locate
from unembed.prompts import Prompt, PromptEncoder
from unembed.results.vocabulary import Tokenization
from unembed.settings.call import TOKENIZING, Settings, checked
from unembed.text.tokenizer import Tokenizer


def tokenization(prompts: PromptEncoder, model_name: str, prompt: object, settings: Mapping[str, Any]) -> Tokenization:
    encoded = prompts.encode_for_counting(prompt, Settings(**checked(settings, TOKENIZING)))
    pieces = [prompts.tokenizer.piece(token) for token in encoded.ids]
    tokens = [piece.text for piece in pieces]
    return Tokenization(model_name, encoded.text, encoded.ids, tokens, [piece.bytes for piece in pieces])


@expand_keywords
def tokenize(
    prompt: Prompt,
    model: Name | None = None,
    *,
    adapter: Name | None = None,
    tokenizer: Name | None = None,
    **settings: Unpack[PromptKeywords],
) -> Tokenization:
    """Return the tokens that `model` would read, or the text of a list of ids, without fetching its weights."""
    checkpoint = locate(default_model() if model is None else model, adapter, tokenizer, Parts.CONFIG | Parts.TOKENIZER)
    return tokenization(PromptEncoder(checkpoint, Tokenizer(checkpoint)), checkpoint.name, prompt, settings)

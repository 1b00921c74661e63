"""The results of inspecting a prompt."""

from dataclasses import dataclass, field
from typing import Any

from unembed.arrays import Floats
from unembed.results.base import OPTIONAL, Record, Result
from unembed.results.candidates import Prediction
from unembed.results.interpretability import Attention, AttentionShare, Effect, Explanation, HeadShare, TargetLogit


@dataclass(slots=True)
class Named(Record):
    """Text that was asked about. Each piece is predicted after the ones before it."""

    text: str
    logprob: float
    prob: float
    pieces: list[Prediction]
    prob_before: float | None = field(default=None, metadata=OPTIONAL)


@dataclass(slots=True)
class LayerView(Record):
    layer: int | None  # the block, from 0, or None for the embedding
    entropy: float
    top_logprobs: list[Prediction]
    named: list[Prediction]  # the first piece of each named text


@dataclass(slots=True)
class Position(Record):
    """What the model expects after the prompt's token at this position."""

    position: int
    entropy: float
    top_logprobs: list[Prediction]
    next: Prediction | None  # the prompt's own next token
    named: list[Prediction]
    layers: list[LayerView] | None = field(default=None, metadata=OPTIONAL)
    displaced: list[Prediction] | None = field(default=None, metadata=OPTIONAL)  # from the top, by interventions


@dataclass(slots=True)
class Patching(Record):
    """The prompt that a sweep takes its values from."""

    prompt_ids: list[int]
    prompt_tokens: list[str]
    logit: float  # the followed one, after this prompt


@dataclass(slots=True, repr=False)
class Inspection(Result):
    model: str
    quantize: str
    prompt_ids: list[int]
    prompt_tokens: list[str]
    vocab_size: int
    positions: list[Position]
    named: list[Named]
    hidden: Floats = field(repr=False, compare=False)  # (positions, width)
    explanation: Explanation | None = field(default=None, metadata=OPTIONAL)
    sampler: dict[str, Any] | None = field(default=None, metadata=OPTIONAL)  # the settings behind `sample_prob`
    followed: TargetLogit | None = field(default=None, metadata=OPTIONAL)
    logit_difference: float | None = field(default=None, metadata=OPTIONAL)
    logit_difference_before: float | None = field(default=None, metadata=OPTIONAL)
    heads: list[HeadShare] | None = field(default=None, metadata=OPTIONAL)
    attention_shares: list[AttentionShare] | None = field(default=None, metadata=OPTIONAL)
    attention: list[Attention] | None = field(default=None, metadata=OPTIONAL)
    sweep: list[Effect] | None = field(default=None, metadata=OPTIONAL)
    patch_from: Patching | None = field(default=None, metadata=OPTIONAL)
    interventions: list[str] | None = field(default=None, metadata=OPTIONAL)
    row: int | None = field(default=None, compare=False, metadata=OPTIONAL)  # of a batch, from 0
    fields: dict[str, Any] | None = field(default=None, compare=False, metadata=OPTIONAL)  # that row's other keys

    # Each (positions, layers + 1, width): the stream after the embedding and each block, raw and then normed.
    residual: Floats | None = field(default=None, repr=False, compare=False)
    layer_hidden: Floats | None = field(default=None, repr=False, compare=False)
    logits: Floats | None = field(default=None, repr=False, compare=False)  # (positions, vocabulary)
    sites: dict[str, Floats] = field(default_factory=dict, repr=False, compare=False)  # each (positions, its width)

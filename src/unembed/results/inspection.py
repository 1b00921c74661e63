"""The results of inspecting a prompt."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from unembed.arrays import Floats
from unembed.results.base import Cells, FormatToken, Record, Result, Tables, cells, columns
from unembed.results.candidates import Contender, Prediction
from unembed.results.interpretability import (
    Attention,
    AttentionShare,
    Effect,
    Explanation,
    HeadShare,
    Routing,
    TargetLogit,
    Why,
)
from unembed.results.tool_calls import CallChance


@dataclass(slots=True)
class Named(Record):
    """A text given in `tokens` or `versus`. Each of its pieces is predicted after the ones before it."""

    text: str
    logprob: float
    prob: float
    pieces: list[Prediction]
    prob_before: float | None = None


@dataclass(slots=True)
class LayerView(Record):
    """The logit lens at one depth: what the model would predict if it ended after this block."""

    layer: int | None  # the block, from 0, or None for the embedding
    entropy: float
    top_logprobs: list[Prediction]
    named: list[Prediction]  # the first piece of each named text


@dataclass(slots=True)
class Position(Record):
    """What the model predicts after the prompt's token at this position."""

    position: int
    entropy: float
    top_logprobs: list[Prediction]
    next: Prediction | None  # the prompt's own next token
    named: list[Prediction]
    layers: list[LayerView] | None = None
    displaced: list[Prediction] | None = None  # the tokens that interventions pushed out of the top
    kept: dict[str, int] | None = None  # how many tokens are left after each of the sampler's filters, in order
    draw: list[Contender] | None = None  # the token that the `seed` draws, and then its runners-up

    def table(self, format_token: FormatToken) -> Iterator[Cells]:
        if self.layers is None:
            actual = [self.next] if self.next else []
            yield from _candidate_rows(self, format_token, next=actual, displaced=self.displaced or [])
        for view in self.layers or ():
            yield from ({"layer": view.layer} | row for row in _candidate_rows(view, format_token))


def _candidate_rows(
    view: LayerView | Position, format_token: FormatToken, **others: list[Prediction]
) -> Iterator[Cells]:
    total = 0.0
    for each in view.top_logprobs:
        total += each.prob
        yield each.cells(format_token) | {"cumulative": total, "kind": "top"}
    for kind, predictions in (others | {"named": view.named}).items():
        yield from (each.cells(format_token) | {"cumulative": None, "kind": kind} for each in predictions)


@dataclass(slots=True)
class Patching(Record):
    """The prompt that activation patching takes its values from."""

    prompt_ids: list[int]
    prompt_tokens: list[str]
    logit: float  # the target logit after this prompt
    prob: float  # of the target token


@dataclass(slots=True)
class Noise(Record):
    """The noise that corrupts the prompt's embeddings in causal tracing, and what it does to the prediction."""

    positions: list[int]
    std: float  # the standard deviation
    samples: int
    seed: int
    logit: float  # the target logit's mean over the samples
    prob: float  # the geometric mean of the target token's probability


@dataclass(slots=True, repr=False)
class Inspection(Result):
    """The next-token distribution after a prompt, and any analyses of it, as `Model.inspect` returns them.

    `positions[-1].top_logprobs` has the likeliest next tokens. The other fields are None unless they were asked for:

    - `positions[i].layers` is the logit lens, and `residual` is the residual stream (`layers=True`).
    - `explanation` and `heads` are the direct logit attribution by block and by head (`explain=True`, `heads=True`).
    - `attention` has attention patterns (`attention=`), and `sites` has activations (`sites=`).
    - `experts` has the routing in a mixture of experts (`experts=True`).
    - `sweep` has the effect of ablation, or of activation patching, at each site (`sweep=`, `patch_from=`).
    - `why` has the prompt tokens, heads and neurons that the prediction depends on most (`why=True`).
    - `tool_call` has how likely the answer is to start with a call of each tool (`tools=`).

    `followed` is the target logit that attribution and sweeps measure. `rows(kind)` gives the table "candidates",
    "parts", "heads", "attention", "experts", "sweep" or "why".
    """

    model: str
    quantize: str
    prompt_ids: list[int]
    prompt_tokens: list[str]
    vocab_size: int
    positions: list[Position]
    named: list[Named]
    hidden: Floats = field(repr=False, compare=False)  # (positions, width)
    explanation: Explanation | None = None
    sampler: dict[str, Any] | None = None  # the settings behind `sample_prob`
    followed: TargetLogit | None = None
    logit_difference: float | None = None
    logit_difference_before: float | None = None
    heads: list[HeadShare] | None = None
    attention_shares: list[AttentionShare] | None = None
    attention: list[Attention] | None = None
    experts: list[Routing] | None = None
    expert_count: int | None = None  # in each block that has experts
    sweep: list[Effect] | None = None
    sweep_kind: str | None = None
    patch_from: Patching | None = None
    noise: Noise | None = None
    to: list[str] | None = None  # the receivers of path patching
    mean_from: int | None = None  # the number of prompts whose mean is what ablation puts in
    why: Why | None = None
    tool_call: CallChance | None = None
    interventions: list[str] | None = None
    row: int | None = field(default=None, compare=False)  # its input row in a batch, from 0
    fields: dict[str, Any] | None = field(default=None, compare=False)  # that row's other keys

    # Both are (positions, layers + 1, width): the residual stream after the embedding and each block, raw and normed.
    residual: Floats | None = field(default=None, repr=False, compare=False)
    layer_hidden: Floats | None = field(default=None, repr=False, compare=False)
    logits: Floats | None = field(default=None, repr=False, compare=False)  # (positions, vocabulary)
    sites: dict[str, Floats] = field(default_factory=dict, repr=False, compare=False)  # each (positions, its width)

    @property
    def sweep_method(self) -> str:
        """The name of the sweep's kind of experiment, for a title."""
        if self.to:
            return "Path patching"
        if self.noise:
            return "Causal tracing"
        return "Activation patching" if self.patch_from else "Ablation sweep"

    def _tables(self, format_token: FormatToken) -> Tables:
        tables: Tables = {}
        if self.sweep is not None:
            tables["sweep"] = (effect.cells() for effect in self.sweep)
        if self.why is not None:
            tables["why"] = self.why.table(format_token)
        if self.heads is not None:
            tables["heads"] = (head.to_dict() for head in self.heads)
        if self.attention is not None:
            tables["attention"] = (row for head in self.attention for row in head.table())
        if self.experts is not None:
            tables["experts"] = (row for routing in self.experts for row in routing.table())
        if self.explanation is not None:
            tables["parts"] = self.explanation.table(format_token)
        overall = cells(self, "logit_difference", "logit_difference_before")
        overall |= {"call_prob": self.tool_call.prob} if self.tool_call else {}
        tables["candidates"] = (
            {"position": each.position} | row | overall for each in self.positions for row in each.table(format_token)
        )
        if self.tool_call is not None:
            tables["tools"] = (tool.to_dict() for tool in self.tool_call.tools)
        return tables

    def arrays(self) -> dict[str, Any]:
        arrays = cells(self, "prompt_ids", "hidden", "logits", "residual", "layer_hidden")
        arrays |= {f"site.{name}": values for name, values in self.sites.items()}
        arrays |= {f"attention.{each.layer}.{each.head}": each.pattern for each in self.attention or ()}
        arrays |= columns(self.heads, heads="logit") if self.heads else {}
        return arrays | (columns(self.sweep, sweep="change") if self.sweep else {})

"""The parts of an inspection that hold direct logit attribution, attention patterns, routing and sweeps."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import ClassVar

from unembed.arrays import Floats
from unembed.results.base import Cells, FormatToken, Record, cells, token_cells
from unembed.results.candidates import Candidate


@dataclass(slots=True)
class TargetLogit(Record):
    """The number that attribution and sweeps measure: a token's logit, or its logit difference with `versus`."""

    id: int
    token: str
    versus_id: int | None = None
    versus: str | None = None

    def value(self, logits: Floats) -> float:
        if self.versus_id is None:
            return float(logits[self.id])
        return float(logits[self.id]) - float(logits[self.versus_id])

    def effect(self, effect: Effect) -> float:
        """Return the change to go by. A lone token's logit also moves with a shift that all logits share."""
        return effect.logprob_change if self.versus_id is None else effect.change


@dataclass(slots=True)
class Part(Record):
    """One component's direct contribution to the target logit. Without `versus`, the average token's is subtracted."""

    name: str
    layer: int | None  # from 0, or None for a part outside the blocks
    block: int | None  # the same as `layer`
    logit: float


@dataclass(slots=True)
class Attribution(Record):
    """The direct logit attribution of one token: `parts` add up to `logit`."""

    id: int
    token: str
    logit: float
    parts: list[Part]
    versus: str | None = None  # If it is set, `logit` is the logit difference with this token.


@dataclass(slots=True)
class Product(Candidate):
    """A token's logit and probability, as arithmetic.

    logit = |h| × `embedding_norm` × `cosine`, before any bias, scale or soft cap, and prob = `exp` / `exp_sum`.
    """

    DERIVED: ClassVar[tuple[str, ...]] = ("prob",)

    rank: int
    embedding_norm: float
    cosine: float
    logit: float
    exp: float  # e ** (logit - max_logit)
    embedding: list[float]  # the token's row of the output embedding
    bias: float | None = None  # the output head's bias, which is added to the product


@dataclass(slots=True)
class Explanation(Record):
    """The arithmetic from the final hidden state to the next token's probability, from `inspect(explain=True)`.

    `hidden` is that state, h. `products` show each likely token's logit as the dot product of h with its row of the
    output embedding, and `attributions` split the target logit among the embedding and each block's attention and MLP.
    """

    hidden: list[float]
    hidden_norm: float
    projection_shape: tuple[int, int]
    tied: bool
    max_logit: float
    exp_sum: float
    products: list[Product]
    input_token: Product
    input_rank_before_blocks: int
    attributions: list[Attribution]
    logit_scale: float | None = None  # multiplies the product and its bias
    logit_cap: float | None = None  # is applied last, as cap × tanh(logit / cap)

    def table(self, format_token: FormatToken) -> Iterator[Cells]:
        tokens = {product.id: token_cells(product, format_token) for product in self.products}
        for each in self.attributions:
            for part in each.parts:
                yield tokens[each.id] | {
                    "part": part.name,
                    "layer": part.layer,
                    "logit": part.logit,
                    "block": part.block,
                }


@dataclass(slots=True)
class HeadShare(Record):
    """One attention head's direct contribution to the target logit."""

    layer: int  # the block, from 0
    head: int
    logit: float


@dataclass(slots=True)
class AttentionShare(Record):
    """One block's attention's direct contribution to the target logit: its heads' contributions plus `rest`."""

    layer: int
    rest: float  # the output projection's bias, and any steering or rounding
    logit: float


@dataclass(slots=True)
class Attention(Record):
    """One head's attention pattern, and its mean weight on three kinds of key where a query has one."""

    layer: int  # the block, from 0
    head: int
    pattern: Floats = field(compare=False)  # (query position, key position)
    previous_token: float | None
    duplicate_token: float | None  # on earlier copies of the query's token
    induction: float | None  # on the tokens that came after those copies

    def table(self) -> Iterator[Cells]:
        for query, weights in enumerate(self.pattern):
            for key, weight in enumerate(weights[: query + 1].tolist()):
                yield {"layer": self.layer, "head": self.head, "query": query, "key": key, "weight": weight}


@dataclass(slots=True)
class Routing(Record):
    """The experts that one block runs for one token, and the weights of their outputs, with the largest first."""

    layer: int  # the block, from 0
    position: int
    ids: list[int]
    weights: list[float]

    def table(self) -> Iterator[Cells]:
        for expert, weight in zip(self.ids, self.weights, strict=True):
            yield {"layer": self.layer, "position": self.position, "expert": expert, "weight": weight}


@dataclass(slots=True)
class Effect(Record):
    """What ablating or patching one site does to the target logit."""

    site: str
    layer: int | None  # the block, from 0, or None for the embedding
    head: int | None
    change: float  # in the target logit
    logprob_change: float  # of the target token, which ignores a shift that all logits share
    neuron: int | None = None
    position: int | None = None  # is None if the site was changed at every position
    recovered: float | None = None  # `change`, as a share of the way to the run that the values were patched from

    def cells(self) -> Cells:
        # A head is written as L8H10, since a spreadsheet would read 8.10 as the number 8.1.
        site = self.site if self.head is None else f"L{self.layer}H{self.head}"
        row = {"site": site} | cells(self, "change", "logprob_change") | {"layer": self.layer, "head": self.head}
        return row | cells(self, "neuron", "position", "recovered")


@dataclass(slots=True, kw_only=True)
class Cause(Effect):
    """What ablating one site does, with the prediction that the model then makes."""

    prob: float  # of the target token
    top: Candidate  # the likeliest token


@dataclass(slots=True)
class Together(Record):
    """The prediction that the model makes with several sites ablated at once."""

    sites: list[str]
    prob: float  # of the target token
    top: Candidate  # the likeliest token


@dataclass(slots=True)
class Why(Record):
    """What the prediction depends on, from `inspect(why=True)`.

    `tokens` has every token of the prompt, in order. `heads` and `neurons` have those whose ablation costs the target
    most, with the costliest first, and `together` has the run without all of those heads and neurons.
    """

    prob: float  # of the target token, with nothing ablated
    tokens: list[Cause]
    heads: list[Cause]
    neurons: list[Cause]
    together: Together | None

    def table(self, format_token: FormatToken) -> Iterator[Cells]:
        for each in (*self.tokens, *self.heads, *self.neurons):
            place = {"neuron": each.neuron, "position": each.position}
            top = {"top_token": format_token(each.top.token, each.top.bytes), "top_prob": each.top.prob}
            yield each.cells() | place | {"prob": each.prob} | top

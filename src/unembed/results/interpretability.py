"""The parts of an inspection that say why a token has its logit."""

from dataclasses import dataclass, field
from typing import ClassVar

from unembed.arrays import Floats
from unembed.results.base import OPTIONAL, Record
from unembed.results.candidates import Candidate


@dataclass(slots=True)
class TargetLogit(Record):
    id: int
    token: str
    versus_id: int | None = field(default=None, metadata=OPTIONAL)
    versus: str | None = field(default=None, metadata=OPTIONAL)

    def value(self, logits: Floats) -> float:
        if self.versus_id is None:
            return float(logits[self.id])
        return float(logits[self.id]) - float(logits[self.versus_id])


@dataclass(slots=True)
class Part(Record):
    """What something adds to the followed logit, beyond what it adds to the average token's."""

    name: str
    layer: int | None  # from 0, or None for a part outside the blocks
    block: int | None  # the same
    logit: float


@dataclass(slots=True)
class Attribution(Record):
    id: int
    token: str
    logit: float
    parts: list[Part]
    versus: str | None = field(default=None, metadata=OPTIONAL)  # then the logit is the lead over this token's


@dataclass(slots=True)
class Product(Candidate):
    """logit = |h| × |e| × cosine, unless the model goes on from that, and prob = exp / the explanation's exp_sum."""

    DERIVED: ClassVar[tuple[str, ...]] = ("prob",)

    rank: int
    embedding_norm: float
    cosine: float
    logit: float
    exp: float  # e ** (logit - max_logit)
    bias: float | None = field(default=None, metadata=OPTIONAL)  # the head's, which is added to the product


@dataclass(slots=True)
class Explanation(Record):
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
    logit_scale: float | None = field(default=None, metadata=OPTIONAL)  # then multiplies it
    logit_cap: float | None = field(default=None, metadata=OPTIONAL)  # and last, logit = cap × tanh(that / cap)


@dataclass(slots=True)
class HeadShare(Record):
    layer: int  # the block, from 0
    head: int
    logit: float


@dataclass(slots=True)
class AttentionShare(Record):
    """A block's heads and its `rest` add up to its `logit`."""

    layer: int
    rest: float  # the output projection's bias, and any steering or rounding
    logit: float


@dataclass(slots=True)
class Attention(Record):
    """The three scores are mean weights, over the positions that have such a token to look at."""

    layer: int  # the block, from 0
    head: int
    pattern: Floats = field(compare=False)  # a row for each position, of its weights for all positions
    previous_token: float | None
    duplicate_token: float | None  # earlier copies of the position's own token
    induction: float | None  # the tokens that followed those


@dataclass(slots=True)
class Effect(Record):
    site: str
    layer: int
    head: int | None
    change: float  # in the followed logit
    logprob_change: float  # of the followed token, which a shift common to all logits leaves alone

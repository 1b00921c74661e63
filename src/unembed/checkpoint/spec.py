"""A Spec describes a model's architecture in terms that are the same for every family."""

from dataclasses import dataclass, field
from typing import Literal

type ActivationName = Literal["silu", "gelu", "gelu_tanh", "relu", "sigmoid"]
# A quirk is a way in which a stored tensor differs from the decoder's parameter.
type Quirk = Literal[
    "transposed",
    "minus_one",  # A norm's weight is stored less one.
    "qkv_by_head",  # The rows are q, k and v of the first head, then of the second, and so on.
    "gate_by_head",  # The rows of the queries and of their gates alternate in the same way.
    "one_per_head",  # A head has one row, which stands for each of its dimensions.
    "after_two",  # The first two rows are never used.
]
OUTSIDE_BLOCKS = ("embed", "positions", "layer_embed", "layer_project", "layer_norm", "norm", "head")


@dataclass(frozen=True)
class TensorLayout:
    """A layout says how a family's checkpoints name and store the decoder's parameters.

    `names` maps a module or parameter of the decoder to the stored name, or to several names with spaces between them,
    whose tensors are stacked. `blocks` is the stored name of the list of blocks. `aliases` maps other spellings that
    checkpoints or adapters use for a module to the one in `names`.

    Experts are stored in several ways, so their names are alternatives with ` | ` between them. A name with `*` in
    place of the expert's number is one expert's matrix, and any other holds all the experts along its first axis.
    """

    names: dict[str, str] = field(default_factory=dict)
    quirks: dict[str, Quirk] = field(default_factory=dict)
    blocks: str = "layers"
    aliases: dict[str, str] = field(default_factory=dict)
    converted_from: TensorLayout | None = None  # A GGUF file's layout has its family's here, which adapters use.

    def without_aliases(self, name: str) -> str:
        for alias, module in self.aliases.items():
            name = name.replace(f".{alias}.", f".{module}.")
        return name

    def weight_name(self, module: str) -> str:
        return f"{self.names[module]}.weight"

    @property
    def outside_blocks(self) -> list[str]:
        """Return the stored names of the modules that belong to no block, such as the embedding."""
        return [self.names[module] for module in OUTSIDE_BLOCKS if module in self.names]


@dataclass(frozen=True)
class Rope:
    """Rotary position embedding (RoPE) is applied to the first `dims` dimensions of each head."""

    dims: int
    theta: float
    scaling: str = "default"
    factor: float = 1.0
    trained_positions: int = 0
    # llama3 and YaRN divide a frequency by `factor` if it makes fewer than `slow_turns` rotations over the trained
    # positions, leave it alone above `fast_turns`, and blend in between.
    slow_turns: float = 0.0
    fast_turns: float = 0.0
    truncate: bool = True
    amplitude: float = 1.0
    divisors: tuple[float, ...] = ()  # LongRoPE divides each frequency by one of these.
    turning_pairs: int = 0  # Proportional RoPE rotates only this many pairs of dimensions.
    # As in Llama 4, queries are also multiplied by 1 + query_beta × log(1 + position // trained_positions).
    query_beta: float = 0.0


@dataclass(frozen=True)
class AttentionSpec:
    heads: int
    kv_heads: int
    head_dim: int
    scale: float
    rope: Rope | None = None
    window: int = 0  # A query sees this many positions, its own included. 0 means all of them.
    cap: float = 0.0  # Attention scores are soft-capped at this, unless it is 0.
    gated: bool = False  # The heads' output passes through a sigmoid gate.
    gated_by_head: bool = False  # The same, but with one gate for each head, from a projection of its own.
    source: int | None = None  # If set, this block reads that earlier block's KV cache and has none of its own.
    keys_as_values: bool = False  # One projection makes both keys and values.


@dataclass(frozen=True)
class ShortConv:
    """This mixer is a gated convolution over the last few positions."""

    taps: int  # This is the convolution's kernel size.
    bias: bool
    heads = 0


@dataclass(frozen=True)
class DeltaNet:
    """In the gated delta rule, each head keeps a matrix from keys to values, and corrects it at every position."""

    heads: int
    head_dim: int
    key_heads: int
    key_dim: int
    taps: int


# A mixer is the part of a block that lets a position see earlier ones.
type Mixer = AttentionSpec | ShortConv | DeltaNet


@dataclass(frozen=True)
class ExpertsSpec:
    """In a mixture of experts, a router scores `count` gated MLPs for each token, and the best `chosen` run."""

    blocks: tuple[int, ...]  # These blocks have experts.
    count: int
    chosen: int
    width: int  # This is the width of each expert's MLP.
    sigmoid: bool = False  # The scores are the sigmoids of the router's logits, rather than their softmax.
    selection_bias: bool = False  # A learned bias is added to the scores for choosing, but not for weighting.
    normalized: bool = True  # The chosen scores are divided by their sum plus `eps`.
    eps: float = 0.0
    scale: float = 1.0  # This multiplies every weight.
    gains: bool = False  # A learned scalar for each expert multiplies its weight.
    shared_gate: bool = False  # The shared expert's output passes through a sigmoid gate.
    own_norms: bool = False  # As in Gemma 4, the router, the experts and the shared expert have norms of their own.


@dataclass(frozen=True)
class Spec:
    family: str
    vocab: int
    max_positions: int  # This is the context length.
    width: int
    layers: tuple[Mixer, ...]
    mlp_widths: tuple[int, ...]  # In a block with experts, this is the shared expert's width, or 0 for none.
    activation: ActivationName
    eps: float
    tied: bool
    layer_norm: bool = False  # Norms are LayerNorm with a bias, rather than RMSNorm.
    gated: bool = True
    learned_positions: bool = False
    pre_norm: bool = True
    post_norm: bool = False
    qk_norm: Literal["none", "head", "all"] = "none"
    value_norm: bool = False
    parallel: bool = False  # Attention and the MLP both read the block's input.
    qkv_bias: bool = False
    out_bias: bool = False
    mlp_bias: bool = False
    head_bias: bool = False
    embed_scale: float = 1.0
    residual_scale: float = 1.0  # This multiplies all that a block adds to the residual stream.
    logit_scale: float = 1.0
    logit_cap: float = 0.0  # Logits are soft-capped at this, unless it is 0.
    layer_input_width: int = 0  # Each block gets a per-layer embedding of this width.
    stream_gains: bool = False  # Each block multiplies the residual stream by a learned scalar.
    experts: ExpertsSpec | None = None
    layout: TensorLayout = field(default_factory=TensorLayout, hash=False)
    needs_bos: bool = False  # The model needs a BOS token even if its tokenizer adds none.
    gpt2_tokenizer: bool = False  # Without tokenizer.json, vocab.json and merges.txt are read as GPT-2's are.
    llama_tokenizer: bool = False  # A LlamaTokenizer's leading space follows tokenizer_config.json.

    @property
    def attentions(self) -> dict[int, AttentionSpec]:
        """Return the attention layers, keyed by the index of their block."""
        return {block: layer for block, layer in enumerate(self.layers) if isinstance(layer, AttentionSpec)}

    @property
    def expert_parameters(self) -> int:
        """Return the number of parameters in all the experts that a router chooses among."""
        experts = self.experts
        return len(experts.blocks) * experts.count * 3 * self.width * experts.width if experts else 0

    @property
    def kv_bytes_per_token(self) -> int:
        """Return the size of a token's keys and values in float32."""
        return sum(2 * 4 * each.kv_heads * each.head_dim for each in self.attentions.values() if each.source is None)

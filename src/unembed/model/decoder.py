"""The forward pass of every family: p(next token) = softmax(E · h), with h from `forward` and E in `head`."""

from torch import Tensor, nn

from unembed.checkpoint.spec import Spec
from unembed.model.experts import Mixture
from unembed.model.layers import Activation, Embedding, Gain, Linear, Norm, PassState, Scale, Site, norm_if
from unembed.model.mixers import mixer_for
from unembed.model.per_layer_embeddings import PerLayerEmbeddings, PerLayerProjection


class Block(nn.Module):
    """A token mixer, usually attention, that lets a position see earlier ones, and then an MLP, experts or both."""

    def __init__(self, spec: Spec, index: int) -> None:
        super().__init__()
        mlp_width = spec.mlp_widths[index]
        up_widths = (mlp_width, mlp_width) if spec.gated else (mlp_width,)
        self.parallel = spec.parallel
        self.scale = Scale(spec.residual_scale)

        self.attn_norm = norm_if(spec.pre_norm, spec, spec.width)
        self.mixer = mixer_for(spec, index)
        self.out_site = Site(f"{index}.out", spec.width)
        self.attn_post_norm = norm_if(spec.post_norm, spec, spec.width)
        self.attn_site = Site(f"{index}.attn", spec.width)

        self.mlp_norm = norm_if(spec.pre_norm, spec, spec.width)
        self.has_mlp = mlp_width > 0
        if self.has_mlp:
            self.up = Linear(spec.width, *up_widths, bias=spec.mlp_bias)
            self.activation = Activation(spec.activation, spec.gated)
            self.neurons_site = Site(f"{index}.neurons", mlp_width)
            self.down = Linear(mlp_width, spec.width, bias=spec.mlp_bias)
        self.mixture = Mixture(spec, index, spec.experts) if spec.experts and index in spec.experts.blocks else None
        self.mlp_post_norm = norm_if(spec.post_norm, spec, spec.width)
        self.mlp_site = Site(f"{index}.mlp", spec.width)

        self.per_layer_projection = PerLayerProjection(spec, index) if spec.layer_input_width else None
        self.gain = Gain() if spec.stream_gains else nn.Identity()
        self.residual_site = Site(f"{index}", spec.width)

    def mix(self, x: Tensor, positions: Tensor, state: PassState) -> Tensor:
        mixed = self.out_site(self.mixer(self.attn_norm(x), positions, state), state)
        return self.attn_site(self.scale(self.attn_post_norm(mixed)), state)

    def mlp(self, x: Tensor, state: PassState) -> Tensor:
        normed = self.mlp_norm(x)
        transformed = self.down(self.neurons_site(self.activation(self.up(normed)), state)) if self.has_mlp else None
        if self.mixture:
            transformed = self.mixture(x, normed, transformed, state)
        return self.mlp_site(self.scale(self.mlp_post_norm(transformed)), state)

    def forward(self, x: Tensor, layer_inputs: Tensor | None, positions: Tensor, state: PassState) -> Tensor:
        mixed = x + self.mix(x, positions, state)
        transformed = mixed + self.mlp(x if self.parallel else mixed, state)
        if self.per_layer_projection:
            transformed = transformed + self.per_layer_projection(transformed, layer_inputs, state)
        return self.residual_site(self.gain(transformed), state)


class Decoder(nn.Module):
    """A decoder-only language model of any family, built from the switches in its Spec."""

    def __init__(self, spec: Spec) -> None:
        super().__init__()
        self.spec = spec
        self.embed = Embedding(spec.vocab, spec.width, spec.embed_scale)
        self.positions = Embedding(spec.max_positions, spec.width) if spec.learned_positions else None
        self.embed_site = Site("embed", spec.width)
        self.layer_inputs = PerLayerEmbeddings(spec) if spec.layer_input_width else None
        self.blocks = nn.ModuleList(Block(spec, index) for index in range(len(spec.layers)))
        self.norm = Norm(spec.width, spec.eps, centred=spec.layer_norm)
        self.head = Linear(spec.width, spec.vocab, bias=spec.head_bias)
        self.logit_scale = Scale(spec.logit_scale, spec.logit_cap)

    def forward(self, tokens: Tensor, positions: Tensor, state: PassState) -> Tensor:
        """Return each token's final hidden state. The head is applied separately, to the rows that need logits."""
        x = self.embed(tokens)
        if self.positions:
            x = x + self.positions(positions)
        x = self.embed_site(x, state)
        layer_inputs = self.layer_inputs(tokens, x) if self.layer_inputs else None
        for block in self.blocks:
            x = block(x, layer_inputs, positions, state)
        return self.norm(x)

    def unembed(self) -> nn.Module:
        """Return the module that turns final hidden states into logits."""
        return nn.Sequential(self.head, self.logit_scale)

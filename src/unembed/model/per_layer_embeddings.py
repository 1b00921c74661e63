"""Per-layer embeddings, as in Gemma 4: besides the residual stream, each block gets a short vector for the token."""

from torch import Tensor, nn

from unembed.checkpoint.spec import Spec
from unembed.model.layers import Activation, Embedding, Linear, Norm, PassState, Scale, Site


class PerLayerEmbeddings(nn.Module):
    """Compute every block's embedding of the token, side by side."""

    def __init__(self, spec: Spec) -> None:
        super().__init__()
        size = spec.layer_input_width
        self.layer_embed = Embedding(spec.vocab, len(spec.layers) * size, scale=size**0.5)
        self.layer_project = Linear(spec.width, len(spec.layers) * size)
        self.projection_scale = Scale(spec.width**-0.5)
        self.layer_norm = Norm(size, spec.eps)
        self.sum_scale = Scale(2**-0.5)

    def forward(self, tokens: Tensor, embedded: Tensor) -> Tensor:
        projected = self.layer_norm(self.projection_scale(self.layer_project(embedded)))
        return self.sum_scale(projected + self.layer_embed(tokens))


class PerLayerProjection(nn.Module):
    """Compute what one block adds to the residual stream for its own embedding of the token."""

    def __init__(self, spec: Spec, index: int) -> None:
        super().__init__()
        size = spec.layer_input_width
        self.columns = slice(index * size, (index + 1) * size)
        self.input_gate = Linear(spec.width, size)
        self.activation = Activation(spec.activation)
        self.input_out = Linear(size, spec.width)
        self.input_post_norm = Norm(spec.width, spec.eps)
        self.site = Site(f"{index}.embed", spec.width)

    def forward(self, x: Tensor, layer_inputs: Tensor, state: PassState) -> Tensor:
        gated = self.activation(self.input_gate(x)) * layer_inputs[:, self.columns]
        return self.site(self.input_post_norm(self.input_out(gated)), state)

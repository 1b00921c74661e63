"""The forward pass, written once: p(next token) = softmax(E · h), with h from `forward` and E in `head`."""

from torch import Tensor, nn

from unembed.checkpoint.spec import Spec
from unembed.model.leaves import Activation, Attention, Embedding, Linear, Norm, PassState, Rotary, Site


class Block(nn.Module):
    def __init__(self, spec: Spec, index: int) -> None:
        super().__init__()
        layer = spec.layers[index]
        per_head = spec.qk_norm == "head"
        up_widths = (spec.mlp_width, spec.mlp_width) if spec.gated else (spec.mlp_width,)

        def norm(wanted: bool, size: int = spec.width) -> nn.Module:
            return Norm(spec, size) if wanted else nn.Identity()

        self.spec = spec
        self.attn_norm = norm(spec.pre_norm)
        self.qkv = Linear(spec.width, spec.q_width, spec.kv_width, spec.kv_width, bias=spec.qkv_bias)
        self.q_norm = norm(spec.qk_norm != "none", spec.head_dim if per_head else spec.q_width)
        self.k_norm = norm(spec.qk_norm != "none", spec.head_dim if per_head else spec.kv_width)
        self.rotary = Rotary(layer.rope, spec.head_dim) if layer.rope else None
        self.q_site = Site(f"{index}.q", spec.q_width)
        self.k_site = Site(f"{index}.k", spec.kv_width)
        self.attention = Attention(index, layer, spec.head_dim)
        self.heads_site = Site(f"{index}.heads", spec.q_width)
        self.out = Linear(spec.q_width, spec.width, bias=spec.out_bias)
        self.out_site = Site(f"{index}.out", spec.width)
        self.attn_post_norm = norm(spec.post_norm)
        self.attn_site = Site(f"{index}.attn", spec.width)

        self.mlp_norm = norm(spec.pre_norm)
        self.up = Linear(spec.width, *up_widths, bias=spec.mlp_bias)
        self.activation = Activation(spec.activation, spec.gated)
        self.down = Linear(spec.mlp_width, spec.width, bias=spec.mlp_bias)
        self.mlp_post_norm = norm(spec.post_norm)
        self.mlp_site = Site(f"{index}.mlp", spec.width)
        self.residual_site = Site(f"{index}", spec.width)

    def attend(self, x: Tensor, positions: Tensor, state: PassState) -> Tensor:
        qkv = self.qkv(self.attn_norm(x))
        q_end, k_end = self.spec.q_width, self.spec.q_width + self.spec.kv_width
        q, k, v = self.q_norm(qkv[:, :q_end]), self.k_norm(qkv[:, q_end:k_end]), qkv[:, k_end:]
        if self.rotary:
            q, k = self.rotary(q, positions), self.rotary(k, positions)
        q, k = self.q_site(q, state), self.k_site(k, state)
        heads = self.heads_site(self.attention(q, k, v, positions, state), state)
        attended: Tensor = self.attn_post_norm(self.out_site(self.out(heads), state))
        return attended

    def mlp(self, x: Tensor) -> Tensor:
        transformed: Tensor = self.mlp_post_norm(self.down(self.activation(self.up(self.mlp_norm(x)))))
        return transformed

    def forward(self, x: Tensor, positions: Tensor, state: PassState) -> Tensor:
        attended = x + self.attn_site(self.attend(x, positions, state), state)
        transformed = attended + self.mlp_site(self.mlp(x if self.spec.parallel else attended), state)
        output: Tensor = self.residual_site(transformed, state)
        return output


class Decoder(nn.Module):
    def __init__(self, spec: Spec) -> None:
        super().__init__()
        self.spec = spec
        self.embed = Embedding(spec.vocab, spec.width, spec.embed_scale)
        self.positions = Embedding(spec.max_positions, spec.width) if spec.learned_positions else None
        self.embed_site = Site("embed", spec.width)
        self.blocks = nn.ModuleList(Block(spec, index) for index in range(len(spec.layers)))
        self.norm = Norm(spec, spec.width)
        self.head = Linear(spec.width, spec.vocab)

    def forward(self, tokens: Tensor, positions: Tensor, state: PassState) -> Tensor:
        """The final hidden state of each row. The head is applied apart, to the rows that need it."""
        x = self.embed(tokens)
        if self.positions:
            x = x + self.positions(positions)
        x = self.embed_site(x, state)
        for block in self.blocks:
            x = block(x, positions, state)
        hidden: Tensor = self.norm(x)
        return hidden

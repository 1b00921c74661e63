"""A mixture of experts: many small MLPs, of which a router picks a few for each token."""

import torch
from torch import Tensor, nn

from unembed.checkpoint.spec import ExpertsSpec, Spec
from unembed.model.layers import Activation, LeafModule, Linear, PassState, Scale, Site, norm_if, parameter, product


class Router(Linear):
    """This linear layer gives each expert a logit. It is never quantised, since an error can change the choice."""


class Gating(LeafModule):
    """Turn the router's logits into a weight for each expert, which is 0 for all but the chosen ones."""

    def __init__(self, experts: ExpertsSpec) -> None:
        super().__init__()
        self.experts = experts
        self.bias = parameter(experts.count) if experts.selection_bias else None
        self.gains = parameter(experts.count) if experts.gains else None

    def forward(self, logits: Tensor) -> Tensor:
        scores = logits.sigmoid() if self.experts.sigmoid else logits.softmax(1)
        ids = (logits if self.bias is None else scores + self.bias).topk(self.experts.chosen).indices
        chosen = scores.gather(1, ids)
        if self.experts.normalized:
            chosen = chosen / (chosen.sum(1, keepdim=True) + self.experts.eps)
        weights = torch.zeros_like(scores).scatter(1, ids, chosen * self.experts.scale)
        return weights if self.gains is None else weights * self.gains


class TopKRouting(LeafModule):
    """Return the ids and the weights of the `count` experts whose weights are furthest from 0, for each token."""

    def __init__(self, count: int) -> None:
        super().__init__()
        self.count = count

    def forward(self, weights: Tensor) -> tuple[Tensor, Tensor]:
        ids = weights.abs().topk(self.count).indices
        return ids, weights.gather(1, ids)


class ExpertLinear(nn.Module):
    """A linear layer with a matrix for each expert."""

    def __init__(self, count: int, inputs: int, outputs: int) -> None:
        super().__init__()
        self.weight = parameter(count, outputs, inputs)
        self.bias = None

    def forward(self, x: Tensor, expert: int) -> Tensor:
        return product(x, self.weight[expert])


class Experts(LeafModule):
    """Pass each token through its chosen experts, and return the weighted sum. No other expert is read."""

    def __init__(self, spec: Spec, experts: ExpertsSpec) -> None:
        super().__init__()
        self.experts_up = ExpertLinear(experts.count, spec.width, 2 * experts.width)  # gates, then values
        self.activation = Activation(spec.activation, gated=True)
        self.experts_down = ExpertLinear(experts.count, experts.width, spec.width)

    def forward(self, x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
        total = torch.zeros_like(x)
        order = ids.flatten().argsort(stable=True)  # This groups the (token, expert) pairs by expert.
        rows, weights = order // ids.shape[1], weights.flatten()[order, None]
        counts = ids.flatten().bincount().tolist()
        for expert, (its_rows, its_weights) in enumerate(zip(rows.split(counts), weights.split(counts), strict=True)):
            if len(its_rows):
                y = self.experts_down(self.activation(self.experts_up(x[its_rows], expert)), expert)
                total.index_add_(0, its_rows, y * its_weights)
        return total


class Mixture(nn.Module):
    """A block's router and experts. If the block has an MLP too, that is a shared expert, which every token uses."""

    def __init__(self, spec: Spec, index: int, experts: ExpertsSpec) -> None:
        super().__init__()
        self.has_own_norms = experts.own_norms
        self.router_norm = norm_if(experts.own_norms, spec, spec.width)
        self.router = Router(spec.width, experts.count)
        self.router_scale = Scale(spec.width**-0.5 if experts.own_norms else 1)
        self.gating = Gating(experts)
        self.site = Site(f"{index}.experts", experts.count)
        self.top_k = TopKRouting(experts.chosen)
        self.experts_norm = norm_if(experts.own_norms, spec, spec.width)
        self.experts = Experts(spec, experts)
        self.experts_post_norm = norm_if(experts.own_norms, spec, spec.width)
        self.shared_post_norm = norm_if(experts.own_norms, spec, spec.width)
        self.shared_gate = Router(spec.width, 1) if experts.shared_gate else None
        self.sigmoid = Activation("sigmoid")

    def forward(self, residual: Tensor, normed: Tensor, shared: Tensor | None, state: PassState) -> Tensor:
        """`normed` is the residual stream after the MLP's norm, and `shared` is the shared expert's output."""
        x = residual if self.has_own_norms else normed
        logits = self.router_scale(self.router(self.router_norm(x)))
        ids, weights = self.top_k(self.site(self.gating(logits), state))
        routed: Tensor = self.experts_post_norm(self.experts(self.experts_norm(x), ids, weights))
        if shared is None:
            return routed
        if self.shared_gate:
            shared = shared * self.sigmoid(self.shared_gate(x))
        total: Tensor = routed + self.shared_post_norm(shared)
        return total

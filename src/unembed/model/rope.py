"""The frequencies of rotary position embedding (RoPE), with each kind of scaling."""

import math

import torch
from torch import Tensor

from unembed.checkpoint.spec import Rope


def frequencies(rope: Rope) -> Tensor:
    """Return the angle in radians by which each pair of dimensions rotates from one position to the next."""
    # Models are trained with these in float32, and far into a context even their last bit shows.
    periods = rope.theta ** (torch.arange(0, rope.dims, 2, dtype=torch.float32) / rope.dims)
    base: Tensor = 1.0 / (periods * torch.tensor(rope.divisors or [1.0], dtype=torch.float32))
    if rope.scaling in ("default", "longrope"):
        return base
    if rope.scaling == "proportional":
        return base / rope.factor * (torch.arange(len(base)) < rope.turning_pairs)
    if rope.scaling == "linear":
        return base / rope.factor
    blend = _llama3_blend(rope, base) if rope.scaling == "llama3" else _yarn_blend(rope)  # 1 is unscaled
    return base / rope.factor * (1 - blend) + base * blend


def _llama3_blend(rope: Rope, base: Tensor) -> Tensor:
    turns = base * (rope.trained_positions / math.tau)
    return ((turns - rope.slow_turns) / max(rope.fast_turns - rope.slow_turns, 1e-9)).clamp(0, 1)


def _yarn_blend(rope: Rope) -> Tensor:
    def correction_dim(turns: float) -> float:
        return rope.dims / 2 * math.log(rope.trained_positions / (turns * math.tau)) / (math.log(rope.theta) or 1e-9)

    first, last = correction_dim(rope.fast_turns), correction_dim(rope.slow_turns)
    if rope.truncate:
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, rope.dims - 1)
    return 1 - ((torch.arange(rope.dims // 2, dtype=torch.float32) - first) / (last - first or 1e-3)).clamp(0, 1)

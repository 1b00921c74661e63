"""The two kinds of cache entry, each with all that a worker needs to make one."""

from dataclasses import dataclass
from pathlib import Path

from unembed.backends.cpu.target import Target
from unembed.checkpoint.spec import Spec
from unembed.checkpoint.tensors import Changes


@dataclass(frozen=True)
class KernelsOrder:
    path: Path
    stamp: str
    target: Target


@dataclass(frozen=True)
class ModelOrder:
    path: Path
    stamp: str
    spec: Spec
    weights: tuple[Path, ...]
    changes: Changes  # by an adapter
    files: tuple[Path, ...]  # the weights, and that adapter's if it makes any changes
    lanes: int
    int8: bool
    sample: list[int]  # the tokens of some ordinary text, which quantising measures the activations on


type Order = KernelsOrder | ModelOrder

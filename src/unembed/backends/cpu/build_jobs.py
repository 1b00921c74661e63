"""The two kinds of cache entry, each with all that a worker needs to make one."""

from dataclasses import dataclass
from pathlib import Path

from unembed.backends.cpu.target import Target
from unembed.checkpoint.spec import Spec
from unembed.checkpoint.tensors import AdapterChanges


@dataclass(frozen=True)
class KernelsBuildJob:
    path: Path
    stamp: str
    target: Target


@dataclass(frozen=True)
class ModelBuildJob:
    path: Path
    stamp: str
    spec: Spec
    weights: tuple[Path, ...]
    changes: AdapterChanges  # by an adapter
    files: tuple[Path, ...]  # the weights, and that adapter's if it makes any changes
    lanes: int
    int8: bool
    sample: list[int]  # the tokens of some ordinary text, which quantising measures the activations on


type BuildJob = KernelsBuildJob | ModelBuildJob

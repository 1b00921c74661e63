"""The CPU that kernels are compiled for, and the tile sizes that suit it."""

import os
import platform
from dataclasses import dataclass

from llvmlite import binding as llvm

from unembed.errors import InputError, UnembedError


class KernelsUnavailable(UnembedError):
    """The kernels can't run here, though torch may."""


@dataclass(frozen=True)
class Target:
    isa: str  # avx512, avx2 or neon
    triple: str
    cpu: str
    features: str

    @property
    def lanes(self) -> int:
        """Outputs in a panel of weights: two registers of floats on x86, four on Arm."""
        return 32 if self.isa == "avx512" else 16

    @property
    def float_heights(self) -> tuple[int, ...]:
        """Rows in a tile of sums. The tallest fills the registers."""
        return tuple(range(12 if self.isa == "avx512" else 6, 0, -1))

    @property
    def integer_heights(self) -> tuple[int, ...]:
        """The same for quantised weights, which need integer and float sums at once."""
        return (6, 4, 3, 2, 1) if self.isa == "avx512" else (3, 2, 1)

    def has(self, feature: str) -> bool:
        return f"+{feature}" in self.features.split(",")

    def machine(self) -> llvm.TargetMachine:
        llvm.initialize_all_targets()
        llvm.initialize_all_asmprinters()
        # Without the last flag, LLVM may halve 512-bit vectors on Intel.
        features = self.features + (",-prefer-256-bit" if self.isa == "avx512" else "")
        target = llvm.Target.from_triple(self.triple)
        return target.create_target_machine(self.cpu, features, opt=3, reloc="pic", codemodel="small")


def host_target() -> Target:
    """This CPU, or a plain AVX2 one if UNEMBED_ISA=avx2 asks for that."""
    wanted = os.environ.get("UNEMBED_ISA", "")
    if wanted not in ("", "avx2"):
        raise InputError(f"UNEMBED_ISA is {wanted!r}. Set it to avx2, or leave it unset.")
    if os.name != "posix":
        raise KernelsUnavailable("The CPU kernels need Linux or macOS.")
    triple = llvm.get_process_triple()
    cpu = llvm.get_host_cpu_name()
    try:
        features = llvm.get_host_cpu_features()
    except RuntimeError:  # LLVM can't list them on Apple's chips, where the name is enough
        features = llvm.FeatureMap(dotprod=cpu.startswith("apple"))
    if platform.machine() in ("aarch64", "arm64"):
        return Target("neon", triple, cpu, features.flatten())
    if not all(features.get(name) for name in ("avx2", "fma", "f16c")):
        raise KernelsUnavailable("The CPU kernels need AVX2, AVX-512 or 64-bit Arm.")
    if wanted:
        return Target("avx2", triple, "x86-64-v3", "+avx2,+fma,+f16c")
    return Target("avx512" if features.get("avx512bw") else "avx2", triple, cpu, features.flatten())

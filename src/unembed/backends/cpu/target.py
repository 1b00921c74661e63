"""The CPU that kernels are compiled for, and the tile sizes that suit it."""

import os
from dataclasses import astuple, dataclass

from llvmlite import binding as llvm

from unembed.backends import cache
from unembed.errors import InputError, KernelsUnavailable
from unembed.systems import system


def kernels_stamp() -> str:
    """Return a hash of all the source that goes into the kernels' machine code."""
    sources = "backends/cpu/kernels/**/*.py", *(f"backends/cpu/{name}.py" for name in ("compile", "layout", "target"))
    return cache.digest(cache.VERSION, cache.source_stamp(*sources))


@dataclass(frozen=True)
class Target:
    isa: str  # avx512, avx2 or neon
    triple: str
    cpu: str
    features: str
    has_blocks: bool = True  # whether to include the kernels for a GGUF file's quantised weights

    @property
    def cache_name(self) -> str:
        """The name of the cache entry that holds the kernels for this CPU."""
        return f"kernels-{cache.digest(astuple(self), kernels_stamp())}"

    @property
    def lanes(self) -> int:
        """The outputs in a panel of weights, which fill two registers of floats on x86 and four on Arm."""
        return 32 if self.isa == "avx512" else 16

    @property
    def float_heights(self) -> tuple[int, ...]:
        """The tile heights, in rows, for float weights. The tallest fills the registers without spilling."""
        return tuple(range({"avx512": 12, "avx2": 6, "neon": 5}[self.isa], 0, -1))

    @property
    def integer_heights(self) -> tuple[int, ...]:
        """The tile heights for quantized weights, which need integer and float sums at once."""
        return (6, 4, 3, 2, 1) if self.isa == "avx512" else (3, 2, 1)

    @property
    def slice_heights(self) -> tuple[int, ...]:
        """The tile heights for a GGUF file's quantised weights, when each row is one slice."""
        return (6, 3, 1) if self.isa == "avx512" else (3, 1)

    @property
    def has_dot_product(self) -> bool:
        """Whether bytes can be multiplied and added to 32-bit sums, where x86 without VNNI first has 16-bit sums."""
        return self.isa == "neon" or self.has("avx512vnni" if self.isa == "avx512" else "avxvnni")

    def has(self, feature: str) -> bool:
        return f"+{feature}" in self.features.split(",")

    def machine(self) -> llvm.TargetMachine:
        llvm.initialize_all_targets()
        llvm.initialize_all_asmprinters()
        # Without the last flag, LLVM may halve 512-bit vectors on Intel.
        features = self.features + (",-prefer-256-bit" if self.isa == "avx512" else "")
        target = llvm.Target.from_triple(self.triple)
        # Only the large model can reach Windows' stack probe, wherever that is.
        reloc, codemodel = ("static", "large") if "windows" in self.triple else ("pic", "small")
        return target.create_target_machine(self.cpu, features, opt=3, reloc=reloc, codemodel=codemodel)


def arm_target(triple: str, has_dot_product: bool) -> Target:
    """Make an Arm target. Naming a CPU could bring in features that the system has turned off, such as SVE."""
    return Target("neon", triple, "generic", "+neon,+dotprod" if has_dot_product else "+neon")


def host_target() -> Target:
    """Detect this CPU, or return a plain AVX2 target if UNEMBED_ISA=avx2 asks for that."""
    wanted = os.environ.get("UNEMBED_ISA", "")
    if wanted not in ("", "avx2"):
        raise InputError(f"UNEMBED_ISA is {wanted!r}. Set it to avx2, or leave it unset.")
    triple = llvm.get_process_triple()
    if triple.startswith(("aarch64", "arm64")) and "windows" not in triple:
        return arm_target(triple, system.has_arm_dot_product())
    if "windows" in triple:
        triple += "-elf"  # Windows' calling convention, in the only format that LLVM's loader takes there
    cpu = llvm.get_host_cpu_name()
    features = llvm.get_host_cpu_features()
    if not all(features.get(name) for name in ("avx2", "fma", "f16c")):
        raise KernelsUnavailable("The CPU kernels need AVX2 or AVX-512, or 64-bit Arm under Linux or macOS.")
    if wanted:
        return Target("avx2", triple, "x86-64-v3", "+avx2,+fma,+f16c")
    return Target("avx512" if features.get("avx512bw") else "avx2", triple, cpu, features.flatten())

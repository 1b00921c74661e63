"""What each kind of machine is found to have, and the instructions that it then gets."""

import re
import subprocess
import sys

import numpy as np
import pytest
from support.running import needs_posix

import unembed
from unembed.backends import cache
from unembed.backends.cpu import target
from unembed.systems import system


@pytest.mark.parametrize("triple", ["riscv64-unknown-linux-gnu", "aarch64-pc-windows-msvc"])
def test_auto_uses_torch_on_a_cpu_without_kernels(tiny, monkeypatch, triple):
    monkeypatch.setattr(target.llvm, "get_process_triple", lambda: triple)
    monkeypatch.setattr(target.llvm, "get_host_cpu_features", target.llvm.FeatureMap)
    assert unembed.load(tiny).backend.name == "torch"


@pytest.mark.skipif(target.host_target().isa != "neon", reason="not on Arm")
def test_on_arm_the_code_that_runs_has_dot_products_if_numpy_finds_them(model):
    simd = np.show_config("dicts")["SIMD Extensions"]
    has_them = "ASIMDDP" in simd["baseline"] + simd.get("found", [])
    code = cache.read(cache.location() / target.host_target().cache_name).checked_part("code")
    text = next(section.data() for section in target.llvm.ObjectFileRef.from_data(code).sections() if section.is_text())
    instructions = np.frombuffer(text, "<u4")
    assert (instructions & 0xFFE0FC00 == 0x4E809400).any() == has_them  # sdot, on whole registers


@needs_posix
@pytest.mark.parametrize(
    ("numbers", "cores"),
    [({"hw.perflevel0.physicalcpu": 4, "hw.physicalcpu": 10}, 4), ({"hw.physicalcpu": 6}, 6)],
    ids=["Apple", "Intel"],
)
def test_a_mac_uses_its_performance_cores(monkeypatch, numbers, cores):
    monkeypatch.setattr(sys, "platform", "darwin")
    monkeypatch.setattr(system, "_sysctl", lambda name: numbers.get(name, 0))
    assert system.cores() == cores


# LLVM reports no features there, and the system is asked instead.
AS_ON_A_MAC = """
from unittest.mock import patch
from unembed.backends.cpu import compile, target
with (
    patch("sys.platform", "darwin"),
    patch.object(target.llvm, "get_process_triple", lambda: "arm64-apple-darwin24.0.0"),
    patch.object(target.llvm, "get_host_cpu_features", target.llvm.FeatureMap),
    patch.object(target.system, "_sysctl", lambda name: int(name == "hw.optional.arm.FEAT_DotProd")),
):
    mac = target.host_target()
print(mac.machine().emit_assembly(compile.optimized_module(mac)))
"""


@needs_posix
@pytest.mark.slow
def test_a_mac_gets_dot_products_and_tiles_that_fit_its_registers_and_calls_nothing_outside():
    assembly = subprocess.check_output([sys.executable, "-c", AS_ON_A_MAC], text=True)
    called = set(re.findall(r"^\tbl?\t(_\S+)", assembly, re.MULTILINE))
    assert called <= set(re.findall(r"^(_\S+):", assembly, re.MULTILINE))

    loops = [body for _, body in re.findall(r"^(LBB\w+):.*\n((?:\t.*\n)+?)\tb\.\w+\t\1$", assembly, re.MULTILINE)]
    tallest = [loop for loop in loops if loop.count("\tfmla") == 2 * 4 * 5]  # two inputs, for five rows
    assert len(tallest) >= 3  # one for each precision
    assert not any(re.search(r"\tst[rp]\tq", loop) for loop in tallest)  # nothing is spilled
    assert any(loop.count("\tsdot") == 4 * 8 for loop in loops)  # one instruction a register, for a whole group
    assert "smull." not in assembly

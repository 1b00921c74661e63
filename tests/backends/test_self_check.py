"""Kernels that crash or are wrong are never used."""

import struct
import subprocess
from dataclasses import replace

import pytest
import torch
from llvmlite import binding as llvm
from support.running import error_message, run

import unembed
from unembed.backends import cache
from unembed.backends.cpu import compile
from unembed.backends.cpu.building import KernelsBuildJob
from unembed.backends.cpu.layout import ENTRY_POINT
from unembed.backends.cpu.self_check import compile_and_check
from unembed.backends.cpu.self_test_model import SelfTestModel
from unembed.backends.cpu.target import host_target, kernels_stamp


@pytest.fixture(scope="module")
def kernels(model):
    return cache.read(cache.location() / host_target().cache_name)


def compiled(body):
    machine = host_target().machine()
    module = llvm.parse_assembly(f"define void @{ENTRY_POINT}(i64 %call, i64 %thread) {{\n{body}\n}}")
    module.triple, module.data_layout = machine.triple, str(machine.target_data)
    return machine.emit_object(module)


def test_this_machines_kernels_pass(kernels):
    code = kernels.checked_part("code")
    assert compile_and_check(lambda: code, host_target()) == (code, None)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # the logits are whatever was in memory
def test_kernels_that_do_nothing_fail():
    with torch.no_grad():
        assert "differ from torch's" in SelfTestModel(host_target().lanes).mismatch(compiled("ret void"))


@pytest.mark.skipif(host_target().isa == "neon", reason="there, constants are spread over instructions")
@pytest.mark.parametrize(
    ("constant", "wrong", "has_blocks", "fault"),
    [
        (1.421413741, 1.43, True, "differ from torch's"),
        (1 / 127, 1 / 300, True, "differ from torch's"),
        (1 / 127, 1 / 300, False, "quantised logits"),
    ],
    ids=["in GELU", "in slicing", "in quantising"],
)
def test_kernels_with_one_wrong_constant_fail(kernels, constant, wrong, has_blocks, fault):
    """Slicing and quantising use the same constant, so only a check without blocks gets as far as the second."""
    code = kernels.checked_part("code").replace(struct.pack("f", constant), struct.pack("f", wrong))
    with torch.no_grad():
        assert fault in SelfTestModel(host_target().lanes, has_blocks).mismatch(code)


def test_after_a_crash_auto_uses_torch_with_one_notice_and_compiles_nothing_again(tiny, fresh_cache, monkeypatch):
    crashing = compiled("store volatile i64 0, ptr inttoptr (i64 8 to ptr)\nret void")
    monkeypatch.setattr(compile, "compile_kernels", lambda target: crashing)
    target = replace(host_target(), has_blocks=False)
    KernelsBuildJob(fresh_cache / target.cache_name, kernels_stamp(), target).run(print)

    arguments = "generate", "The cat", "-m", tiny, "--temperature", 0, "-n", 8
    done = run(*arguments)
    [notice] = done.err.splitlines()
    assert "failed their self-check on this machine: they crashed" in notice
    assert notice.endswith("Using torch, which is slower.")
    assert done.out == unembed.load(tiny, backend="torch").generate("The cat", temperature=0, max_tokens=8).text + "\n"
    assert "self-check" in error_message(*arguments, "--quantize", "int8", status=1)
    run("unembed", "models", "clear")
    assert cache.entries() == []


def test_a_check_that_is_killed_does_not_blame_the_kernels(kernels, monkeypatch):
    monkeypatch.setattr(subprocess.Popen, "communicate", lambda child, *_: (child.kill(), child.wait()))
    with pytest.raises(RuntimeError, match="was stopped"):
        compile_and_check(lambda: kernels.checked_part("code"), host_target())

"""A prepared copy is never stale, never half written, and private."""

import ast
import logging
import os
import re
import shutil
import signal
import stat
import subprocess
import time
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import numpy as np
import psutil
import pytest
import torch
from support.checkpoints import edit_json, random_ids, save_random
from support.random_blocks import with_random_blocks
from support.running import (
    ON_WINDOWS,
    ROOT,
    TIMEOUT_SECONDS,
    command,
    error_message,
    logits_of,
    needs_posix,
    run,
    run_json,
)

import unembed
from unembed.backends import cache
from unembed.backends.base import MAX_ROWS
from unembed.backends.cpu import building, integrity, prepare, target
from unembed.backends.cpu.building import KernelsBuildJob, ModelBuildJob
from unembed.backends.logits import TOP_IDS
from unembed.backends.pages import PAGE_TOKENS

IDS = random_ids(20)
OPTIONS = ("The cat", "--temperature", 0, "-n", 8)


def assert_right(folder):
    ours, plain = (logits_of(unembed.load(folder, backend=name), IDS) for name in ("kernels", "torch"))
    np.testing.assert_allclose(ours, plain, atol=1e-4)
    return ours


def prepared(folder):
    [path] = (path for path in folder.glob("model-*") if not path.suffix)
    return path


@pytest.fixture(scope="module")
def expected(tiny):
    return run("generate", *OPTIONS, "-m", tiny).out


def test_a_warm_run_imports_neither_torch_nor_numba_nor_the_hub_client(smollm):
    imports = run("generate", "hi", "-n", 3, env={"PYTHONPROFILEIMPORTTIME": "1"}).err
    modules = {line.rsplit("|", 1)[-1].strip() for line in imports.splitlines()}
    assert "llvmlite" in modules
    assert not modules & {"torch", "numba", "transformers", "huggingface_hub.file_download", "starlette", "uvicorn"}


def test_weights_replaced_in_place_with_the_same_size_and_time(folder, tmp_path):
    before, path = assert_right(folder), folder / "model.safetensors"
    status, other = path.stat(), save_random(tmp_path / "other", seed=1)
    with path.open("r+b") as file:
        file.write((other / path.name).read_bytes())
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
    assert not np.allclose(assert_right(folder), before, atol=0.1)


def test_a_changed_config(folder):
    before = assert_right(folder)
    edit_json(folder / "config.json", rms_norm_eps=0.5)
    assert not np.allclose(assert_right(folder), before, atol=0.1)


@pytest.fixture
def jobs(monkeypatch):
    """Record the type of each build job, without running it."""
    seen = []
    monkeypatch.setattr(building, "build", lambda jobs, name, size: seen.extend(map(type, jobs)))
    return seen


def test_a_change_of_the_kernels_or_of_the_layout_uses_nothing_old(tiny, jobs, tmp_path, monkeypatch):
    package = shutil.copytree(cache._PACKAGE, tmp_path / "package")
    monkeypatch.setattr(cache, "_PACKAGE", package)
    (package / "backends/cpu/kernels/matmul.py").write_text("")
    with pytest.raises(unembed.UnembedError):
        unembed.load(tiny)
    monkeypatch.setattr(cache, "VERSION", cache.VERSION + 1)
    with pytest.raises(unembed.UnembedError):
        unembed.load(tiny)
    assert jobs == [KernelsBuildJob, KernelsBuildJob, ModelBuildJob]


def test_another_cpu_gets_its_own_machine_code(tiny, jobs, monkeypatch):
    other = replace(target.host_target(), cpu="another")
    monkeypatch.setattr(prepare, "host_target", lambda: other)
    with pytest.raises(unembed.UnembedError):
        unembed.load(tiny)
    assert jobs == [KernelsBuildJob]


def test_the_kernels_for_quantised_files_are_compiled_only_for_such_a_model_or_draft(tiny, tmp_path, monkeypatch):
    contents, _ = with_random_blocks(
        save_random(tmp_path / "wide", hidden_size=96, intermediate_size=96), lambda name: "Q8_0"
    )
    quantized = contents.write(tmp_path / "tiny.gguf")
    monkeypatch.setenv("UNEMBED_CACHE", str(tmp_path / "cache"))
    wanted = []
    monkeypatch.setattr(building, "build", lambda jobs, name, size: wanted.append(jobs[0].target.has_blocks))
    for model, draft in ((tiny, None), (quantized, None), (tiny, quantized)):
        with pytest.raises(unembed.UnembedError):
            unembed.load(model, draft=draft)
    assert wanted == [False, True, True]


@pytest.mark.parametrize("keep", [0, 7, 5000, -1])
def test_a_cut_off_copy_is_rebuilt(tiny, fresh_cache, keep):
    assert_right(tiny)
    whole = prepared(fresh_cache).read_bytes()
    prepared(fresh_cache).write_bytes(whole[:keep])
    assert_right(tiny)


def flip_a_weight(path):
    with path.open("r+b") as file:
        file.seek(40_002)
        byte = file.read(1)[0]
        file.seek(40_002)
        file.write(bytes([byte ^ 0x40]))


def test_weights_damaged_by_a_write_are_rebuilt_before_they_are_used(tiny, fresh_cache, caplog):
    assert_right(tiny)
    integrity.mark_verified(prepared(fresh_cache))
    whole = prepared(fresh_cache).read_bytes()
    flip_a_weight(prepared(fresh_cache))
    assert_right(tiny)
    assert prepared(fresh_cache).read_bytes() == whole
    assert "was damaged" in caplog.text


def test_a_new_copy_that_a_power_cut_left_with_a_hole_is_rebuilt(tiny, fresh_cache, caplog):
    unembed.load(tiny)
    assert not cache.verified_marker(prepared(fresh_cache)).exists()  # since nothing has waited for the disk
    flip_a_weight(prepared(fresh_cache))
    assert_right(tiny)
    assert "was damaged" in caplog.text
    unembed.load(tiny)
    assert cache.verified_marker(prepared(fresh_cache)).exists()


def test_weights_that_rot_untouched_are_found_in_the_background(tiny, fresh_cache, monkeypatch):
    unembed.load(tiny)
    path = prepared(fresh_cache)
    flip_a_weight(path)
    integrity.mark_verified(path)
    with monkeypatch.context() as patch:
        patch.setattr(integrity, "verify", lambda entry: pytest.fail("A warm start read the weights through"))
        unembed.load(tiny)
        os.utime(cache.verified_marker(path), (0, 0))
        unembed.load(tiny)
    deadline = time.monotonic() + TIMEOUT_SECONDS
    while path.exists():
        assert time.monotonic() < deadline
        time.sleep(0.01)
    assert_right(tiny)


def test_weights_that_rot_into_nan_are_found_at_once(tiny, fresh_cache):
    backend = unembed.load(tiny).backend
    offset = int(backend._programs["norm"].ops[0]["weight"]) - backend._weights.ctypes.data
    with prepared(fresh_cache).open("r+b") as file:
        file.seek(offset)
        file.write(b"\xff" * 4)
    integrity.mark_verified(prepared(fresh_cache))
    with pytest.raises(unembed.UnembedError, match="was damaged"):
        unembed.load(tiny).generate("The")
    assert_right(tiny)


def test_copies_of_deleted_models_are_reclaimed_and_the_rest_listed(tiny, fresh_cache, tmp_path):
    for i in range(3):
        unembed.load(folder := shutil.copytree(tiny, tmp_path / f"run-{i}"))
        shutil.rmtree(folder)
        assert prepared(fresh_cache)
    unembed.load(tiny)
    unembed.load(folder := shutil.copytree(tiny, tmp_path / "last"))
    shutil.rmtree(folder)
    env = {"HF_HUB_CACHE": str(tmp_path / "hub")}
    [listed] = run_json("unembed", "models", env=env)
    assert (listed["path"], listed["prepared_bytes"]) == (str(tiny), prepared(fresh_cache).stat().st_size)
    assert f"The cache in {fresh_cache} holds" in run("unembed", "models", env=env).out


def test_damaged_machine_code_is_not_loaded(fresh_cache):
    path = next(path for path in fresh_cache.glob("kernels-*") if not path.suffix)
    assert cache.read(path)
    data = bytearray(path.read_bytes())
    data[2000] ^= 1
    path.write_bytes(data)
    assert cache.read(path) is None


@pytest.mark.parametrize("how", ["kill", "kill the parent alone", pytest.param("Ctrl-C", marks=needs_posix)])
def test_a_kill_during_preparation_leaves_nothing_in_the_way(tiny, fresh_cache, expected, how):
    arguments = command("generate", *OPTIONS, "-m", tiny)
    with subprocess.Popen(arguments, stderr=subprocess.PIPE, text=True) as process:
        deadline = time.monotonic() + TIMEOUT_SECONDS
        while not list(fresh_cache.glob("*.part")):
            assert time.monotonic() < deadline
            time.sleep(0.01)
        family = [psutil.Process(process.pid), *psutil.Process(process.pid).children(recursive=True)]
        for member in family[:-1] if how == "kill the parent alone" else family:
            with suppress(psutil.NoSuchProcess):  # on Windows, a command ends with its launcher
                member.send_signal(signal.SIGINT if how == "Ctrl-C" else getattr(signal, "SIGKILL", signal.SIGTERM))
        assert "Traceback" not in process.stderr.read()
    if how == "Ctrl-C":
        assert process.returncode == 130
        assert not any(member.is_running() for member in family)
    assert_right(tiny)
    psutil.wait_procs(family, TIMEOUT_SECONDS)
    assert_right(tiny)
    if ON_WINDOWS:  # where a file that was still open at the time stays until the next change
        run("unembed", "models", "clear", tiny)
    assert not list(fresh_cache.glob("*.part"))


@pytest.mark.slow
def test_eight_first_runs_at_once(tiny, tmp_path, expected):
    env, arguments = (
        os.environ | {"UNEMBED_CACHE": str(tmp_path)},
        command("generate", *OPTIONS, "-m", tiny, "--backend", "kernels"),
    )
    processes = [subprocess.Popen(arguments, env=env, stdout=subprocess.PIPE, stderr=subprocess.PIPE) for _ in range(8)]
    results = [process.communicate(timeout=TIMEOUT_SECONDS) for process in processes]
    assert [out.decode() for out, _ in results] == [expected] * 8
    assert b"Preparing" in results[0][1]


@needs_posix
def test_a_full_disk_falls_back_to_torch(tiny, fresh_cache, expected):
    import resource

    def no_room():
        resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, 100_000))

    done = run("generate", *OPTIONS, "-m", tiny, preexec_fn=no_room)
    assert done.out == expected
    assert "Can't write to the cache" in done.err
    assert not list(fresh_cache.glob("*.part"))


@needs_posix
def test_a_home_that_cannot_be_written(tiny, tmp_path, expected):
    (tmp_path / "home").touch()  # nothing can be made under a file, even by root
    env = {"HOME": str(tmp_path / "home"), "UNEMBED_CACHE": "", "XDG_CACHE_HOME": ""}
    assert run("generate", *OPTIONS, "-m", tiny, env=env).out == expected
    assert "UNEMBED_CACHE" in error_message("generate", "hi", "-m", tiny, "--backend", "kernels", env=env, status=1)


def let_everyone_write(folder):
    if not ON_WINDOWS:
        return folder.chmod(0o777)
    import win32security as security

    described = security.ConvertStringSecurityDescriptorToSecurityDescriptor("D:(A;;FA;;;WD)", 1)
    security.SetFileSecurity(str(folder), security.DACL_SECURITY_INFORMATION, described)


def test_the_cache_is_private_and_an_open_one_is_not_trusted(tiny, fresh_cache):
    unembed.load(tiny)
    if not ON_WINDOWS:
        assert [stat.S_IMODE(path.stat().st_mode) for path in (fresh_cache, prepared(fresh_cache))] == [0o700, 0o600]
    let_everyone_write(fresh_cache)
    assert unembed.load(tiny).backend.name == "torch"
    with pytest.raises(unembed.UnembedError, match="Others can write"):
        unembed.load(tiny, backend="kernels")


def test_a_copy_that_is_in_use_can_be_replaced_and_cleared(folder, fresh_cache, tmp_path):
    in_use = unembed.load(folder, backend="kernels")
    before = logits_of(in_use, IDS)
    shutil.copy(save_random(tmp_path / "other", seed=1) / "model.safetensors", folder)
    assert run("generate", *OPTIONS, "-m", folder, "--backend", "kernels").out
    assert not np.allclose(assert_right(folder), before, atol=0.1)
    run("unembed", "models", "clear", folder)
    assert not [path for path in fresh_cache.glob("model-*") if not path.suffix]
    assert np.array_equal(logits_of(in_use, IDS), before)
    del in_use
    run("unembed", "models", "clear", folder)
    assert not list(fresh_cache.glob("*.part"))


def test_the_cache_version_is_reviewed_when_the_code_that_writes_a_copy_changes():
    """If copies made before the change would now be wrong, raise `cache.VERSION`. Either way, update the digest."""
    shaping = "calibrate", "convert", "layout", "lower", "pack", "quantize", "draft_head", "storing"
    shaping += "ggml", "block_matrices"
    package = ROOT / "src/unembed"
    paths = [*(package / f"backends/cpu/{name}.py" for name in shaping), *sorted(package.glob("model/*.py"))]
    paths += [package / f"checkpoint/gguf/{name}.py" for name in ("blocks", "tensors")]
    code = []
    for path in (*paths, package / "checkpoint/spec.py", package / "checkpoint/tensors.py"):
        tree = ast.parse(path.read_bytes())
        for node in ast.walk(tree):
            if isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant):
                node.value.value = ""  # a docstring
        code.append(ast.unparse(tree))
    assert (cache.VERSION, cache.digest(code, PAGE_TOKENS, MAX_ROWS, TOP_IDS)) == (5, "05442a34d94839cb")


def test_an_edit_of_the_package_prepares_nothing_again(tiny, tmp_path):
    package = shutil.copytree(Path(unembed.__file__).parent, tmp_path / "unembed")
    shutil.copytree(ROOT / "configs", package / "configs", dirs_exist_ok=True)
    for name in ("__init__.py", "backends/base.py", "checkpoint/hub.py", "model/decoder.py"):
        with (package / name).open("a") as file:
            file.write("\nEDITED = True\n")
    script = "import unembed.cli.main; unembed.EDITED; unembed.cli.main.generate()"
    assert run("python", "-c", script, "a", "-m", tiny, "-n", 1, env={"PYTHONPATH": str(tmp_path)}).err == ""


def test_two_versions_share_a_cache_until_one_has_lain_idle(folder, fresh_cache, monkeypatch):
    unembed.load(folder)
    integrity.mark_verified(old := prepared(fresh_cache))
    monkeypatch.setattr(cache, "VERSION", cache.VERSION + 1)
    cache.remove_obsolete()
    assert old.exists()
    for path in (old, cache.verified_marker(old)):
        os.utime(path, (0, 0))
    cache.remove_obsolete()
    assert not old.exists()


def test_the_next_run_of_any_model_deletes_what_a_killed_preparation_left(tiny):
    killed, running = (cache.location() / f"model-{digit * 16}" for digit in "01")
    with cache.locked(running):
        for path in (killed, running):
            path.with_suffix(".abcd.part").touch()
        run("generate", "a", "-m", tiny, "-n", 1)
        assert [path.with_suffix(".abcd.part").exists() for path in (killed, running)] == [False, True]


@pytest.mark.parametrize("quantize", ["none", "int8"])
def test_preparing_says_its_size_first_and_then_progresses_steadily(tmp_path, fresh_cache, caplog, quantize):
    sizes = {"hidden_size": 384, "intermediate_size": 1024, "num_hidden_layers": 4}
    folder = save_random(tmp_path / "wide", dtype=torch.bfloat16, **sizes)
    with caplog.at_level(logging.INFO, "unembed"):
        unembed.load(folder, quantize=quantize)
    megabytes = float(re.search(r"a ([\d.]+) MB copy", caplog.messages[0])[1])
    assert megabytes * 1e6 == pytest.approx(prepared(fresh_cache).stat().st_size, rel=0.1)
    steps = np.diff([record.done for record in caplog.records])
    assert 0 <= steps.min() <= steps.max() < 0.1

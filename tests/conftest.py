import gc
import os
import shutil
import signal

import hypothesis
import pytest
import torch
import transformers
from support.checkpoints import byte_level_tokenizer, save_random, save_scripted
from support.thinker import save_thinker

import unembed
from unembed.backends import cache
from unembed.backends.choose import open_backend

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"
    collect_ignore = ["backends/test_cuda.py"]
# A shell's background job ignores Ctrl-C, and the commands that the tests interrupt would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)
hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=60, database=None)
hypothesis.settings.load_profile("seeded")
gc.set_threshold(100_000)  # or the collector would often walk all of torch and Transformers
transformers.logging.disable_progress_bar()
transformers.logging.set_verbosity_error()


def pytest_xdist_auto_num_workers(config):
    """Run a whole suite in two processes. Each prepares its own models, so a part isn't worth that."""
    is_part = config.args_source == config.ArgsSource.ARGS or config.option.keyword
    if is_part or config.option.markexpr not in ("not (slow or large)", "slow"):
        return 0
    os.environ["OMP_WAIT_POLICY"] = "PASSIVE"  # or torch's idle threads spin on the other process's core
    return 2


@pytest.fixture(scope="session", autouse=True)
def _own_cache(tmp_path_factory):
    for name in [name for name in os.environ if name.startswith("UNEMBED_")]:
        del os.environ[name]
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # or every command would compile the package again
    os.environ["PYTHONWARNINGS"] = "error::DeprecationWarning"  # in the commands too
    os.environ["UNEMBED_CACHE"] = str(folder := tmp_path_factory.mktemp("cache"))
    if precompiled := os.environ.get("PRECOMPILED_KERNELS"):  # see support/cross_compile.py
        shutil.copytree(precompiled, cache.private_folder(), dirs_exist_ok=True)
    yield
    shutil.rmtree(folder, ignore_errors=True)  # on Windows, a mapped file may have to stay


@pytest.fixture(scope="session")
def tiny(tmp_path_factory, _own_cache):
    """The folder of a random Llama that is already prepared, along with the kernels that suit every model."""
    model = unembed.Model(folder := save_random(tmp_path_factory.mktemp("tiny")))
    open_backend(model.checkpoint, model.runtime, model.tokenizer.encode_sample, with_blocks=True)
    return folder


@pytest.fixture(scope="session", autouse=True)
def _kernels_compiled_once(request, worker_id):
    """In a whole suite, `tiny` comes first, or another model would first compile kernels that suit only some."""
    if worker_id != "master":
        request.getfixturevalue("tiny")


@pytest.fixture(scope="session")
def model(tiny):
    return unembed.load(tiny, backend="kernels")


@pytest.fixture(scope="session")
def thinker(tmp_path_factory, _own_cache):
    return save_thinker(tmp_path_factory.mktemp("thinker"))


@pytest.fixture(scope="session")
def smollm(_own_cache):
    return unembed.load("smollm2", backend="kernels")


@pytest.fixture
def folder(tiny, tmp_path):
    """A copy of `tiny` to change."""
    return shutil.copytree(tiny, tmp_path / "model")


@pytest.fixture
def prepared_folder(folder):
    """A copy of `tiny` for commands. Preparing it here saves each from starting a process that imports torch."""
    unembed.load(folder)
    return folder


@pytest.fixture
def scripted(tmp_path):
    """Makes a prepared model that continues the prompt with the text, and then ends."""

    def make(prompt, text):
        ids = [token for part in (prompt, text) for token in byte_level_tokenizer().encode(part).ids]
        unembed.load(folder := save_scripted(tmp_path / "scripted", ids))
        return folder

    return make


@pytest.fixture
def fresh_cache(model, tmp_path, monkeypatch):
    """A cache that has only the compiled kernels."""
    kernels = list(cache.location().glob("kernels-*"))
    monkeypatch.setenv("UNEMBED_CACHE", str(tmp_path / "cache"))
    for path in kernels:
        shutil.copy(path, cache.private_folder())
    return cache.location()

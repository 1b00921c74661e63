"""The time to the first token of a model that is downloaded but not prepared. For any: python first_run.py MODEL"""

import os
import shutil
import subprocess
import sys
import time
from functools import partial
from pathlib import Path

import peers
from common import CAT, HERE, LARGE, SMOL, alternate, argv, report, scratch

import unembed
from unembed.backends import cache

ROUNDS = 3


def _first_output(command, **env):
    """Return the seconds until a command writes anything, and then end it."""
    started = time.perf_counter()
    pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
    with subprocess.Popen(command, env=os.environ | env, **pipes) as process:
        if not process.stdout.read(1):
            raise RuntimeError(f"{command} wrote nothing")
        spent = time.perf_counter() - started
        process.kill()
    return spent


def _ours(model, has_kernels):
    with scratch() as folder:
        own = Path(folder, cache.location().name)
        own.mkdir(mode=0o700)
        for kernels in cache.location().glob("kernels-*") if has_kernels else ():
            shutil.copy(kernels, own)
        return _first_output(argv("generate", CAT, "-m", model, "--seed", 1), UNEMBED_CACHE=folder)


def _theirs(folder, dtype):
    return _first_output(argv("python", HERE / "transformers_first_token.py", folder, dtype, CAT))


def first_run(*models):
    """The peer is always Transformers on LARGE's safetensors, which it maps without reading, at its quickest dtype."""
    unembed.load(peers.gguf(SMOL, "Q8_0"), backend="kernels")  # these kernels run every kind of model
    folder = unembed.Model(LARGE).checkpoint.folder
    dtype = min(("float32", "float16", "bfloat16"), key=partial(_theirs, folder))
    for model in models or (LARGE, peers.gguf(LARGE, "Q4_K_M")):
        spent = alternate(
            ROUNDS,
            warm_up=False,
            theirs=partial(_theirs, folder, dtype),
            compiled=partial(_ours, model, has_kernels=True),
            empty=partial(_ours, model, has_kernels=False),
        )
        for label, work in {"compiled": "kernels compiled", "empty": "empty cache"}.items():
            figures = spent[label], spent["theirs"], "s", "≤ 1", f"Transformers, {dtype}"
            report(f"First token of a first run, {work}", Path(model).name, *figures)


if __name__ == "__main__":
    first_run(*sys.argv[1:])

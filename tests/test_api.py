import gc
import multiprocessing
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import get_type_hints

import pytest
from support.running import PATIENCE, RUNTIMES

import unembed
from unembed.decoding.settings import NAMES, Options


def test_public_names_resolve_and_options_match_the_settings():
    assert [getattr(unembed, name).__name__ for name in unembed.__all__] == unembed.__all__
    assert list(get_type_hints(Options)) == NAMES


def test_streamed_steps_join_to_the_result(model):
    *steps, result = model.stream("The cat", seed=1, max_tokens=30)
    assert [step.token for step in steps] == result.tokens
    assert "".join(step.text for step in steps) == result.text == model.generate("The cat", seed=1, max_tokens=30).text


def test_a_bad_call_fails_at_once_and_not_at_the_first_result(model):
    for call in (model.stream, lambda prompt, **options: model.generate_batch([prompt], **options)):
        for options in ({"temprature": 1}, {"top_p": 2}, {"regex": "("}):
            with pytest.raises(unembed.InputError):
                call("a", **options)


@pytest.mark.parametrize("runtime", RUNTIMES)
def test_threads_get_what_each_would_get_alone(tiny, runtime):
    model = unembed.load(tiny, **runtime)

    def work(i):
        text = "The cat " * (1 + i)
        return (
            model.generate(text, seed=i, max_tokens=20).text,
            model.score(text),
            model.inspect(text, layers=True).positions,
        )

    with ThreadPoolExecutor(6) as pool:
        assert list(pool.map(work, range(18))) == [work(i) for i in range(18)]


def in_a_fork(function):
    context = multiprocessing.get_context("fork")
    results = context.Queue()

    def child():
        try:
            results.put(function())
        except unembed.UnembedError as error:
            results.put(str(error))

    process = context.Process(target=child)
    process.start()
    try:
        return results.get(timeout=PATIENCE)
    finally:
        process.kill()
        process.join()


def test_the_kernels_survive_a_fork_and_the_parent_is_undisturbed(model):
    options = {"seed": 1, "max_tokens": 40, "ignore_eos": True}
    stream = model.stream("The cat", **options)
    next(stream)

    def child():
        stream.close()
        return model.generate("the brown fox", **options).text

    assert in_a_fork(child) == model.generate("the brown fox", **options).text
    assert list(stream)[-1].tokens == model.generate("The cat", **options).tokens


def test_torch_refuses_after_a_fork(tiny):
    model = unembed.load(tiny, backend="torch")
    assert "after a fork" in in_a_fork(lambda: model.generate("a").text)


def test_dropping_a_model_frees_its_threads_and_memory_at_once(folder):
    def mapped():
        return Path("/proc/self/maps").read_text().count("/model-") if Path("/proc").exists() else 0

    gc.collect()
    gc.disable()
    try:
        before, maps = set(threading.enumerate()), mapped()
        model = unembed.load(folder, threads=4)
        list(model.generate_batch(["a", "b"], regex="a+"))
        model.generate("a")
        helpers, backend = set(threading.enumerate()) - before, weakref.ref(model.backend)
        del model
        for thread in helpers:
            thread.join(PATIENCE)
        assert [thread.is_alive() for thread in helpers] == [False] * 3
        assert (backend(), mapped()) == (None, maps)
    finally:
        gc.enable()

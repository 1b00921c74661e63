import gc
import inspect
import itertools
import math
import multiprocessing
import os
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import fields
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support.checkpoints import save_random
from support.running import RUNTIMES, TIMEOUT_SECONDS, run_json

import unembed
from unembed.interpret.request import InspectRequest
from unembed.settings.call import COMPARING, INSPECTING, SCORING, SETTINGS, TOKENIZING
from unembed.settings.runtime import RUNTIME


def test_public_names_resolve():
    assert [getattr(unembed, name).__name__ for name in unembed.__all__] == unembed.__all__


def test_a_notebook_can_read_every_public_signature():
    """Reading one evaluates its annotations, which fails on a name that is imported only for type checking."""
    public = [getattr(unembed, name) for name in unembed.__all__]
    methods = [method for each in public for _, method in inspect.getmembers(each, inspect.isfunction)]
    signatures = {each: inspect.signature(each) for each in methods + list(filter(inspect.isfunction, public))}
    assert signatures[unembed.Model.inspect].return_annotation == "Inspection"


@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (unembed.load, RUNTIME),
        (unembed.tokenize, TOKENIZING),
        (unembed.Conversation.set, SETTINGS),
        *(
            (getattr(unembed.Model, name), SETTINGS)
            for name in ("generate", "stream", "samples", "generate_batch", "chat")
        ),
        *((getattr(unembed.Model, name), SCORING) for name in ("score", "rank")),
        (unembed.Model.score_batch, [*SCORING, "choice"]),
        *((getattr(unembed.Model, name), COMPARING) for name in ("compare", "compare_batch")),
        *((getattr(unembed.Model, name), INSPECTING) for name in ("inspect", "inspect_batch", "explore")),
        (unembed.Model.tokenize, TOKENIZING),
    ],
)
def test_a_signature_lists_exactly_the_settings_that_the_call_takes(function, expected):
    parameters = inspect.signature(function).parameters
    assert all(parameter.kind is not parameter.VAR_KEYWORD for parameter in parameters.values())
    assert parameters.keys() & (RUNTIME if expected is RUNTIME else SETTINGS) == set(expected)
    assert all(f"\n    {name}: " in function.__doc__ for name in expected if name != "choice")


def test_inspect_lists_and_describes_every_analysis():
    analyses = {each.name for each in fields(InspectRequest)}
    assert (
        inspect.signature(unembed.Model.inspect).parameters.keys() - SETTINGS
        == {"self", "prompt", "progress"} | analyses
    )
    assert all(f"\n    {name}: " in unembed.Model.inspect.__doc__ for name in analyses)


def test_generate_can_be_made_to_sample_a_choice(model):
    def texts(**more):
        return {model.generate("The", choice=[" a", " b", " c"], seed=seed, **more).text for seed in range(20)}

    assert len(texts()) == 1 < len(texts(sampling=True))


def test_streamed_steps_join_to_the_result(model):
    *steps, result = model.stream("The cat", seed=1, max_tokens=30)
    assert [step.token for step in steps] == result.tokens
    assert "".join(step.text for step in steps) == result.text == model.generate("The cat", seed=1, max_tokens=30).text


def test_a_bad_call_fails_at_once_and_not_at_the_first_result(model):
    for call in (model.stream, lambda prompt, **options: model.generate_batch([prompt], **options)):
        for options in ({"temprature": 1}, {"top_p": 2}, {"regex": "("}):
            with pytest.raises(unembed.InputError):
                call("a", **options)


ODD_VALUES = [None, True, 3, -1, 0.5, math.nan, 10**30, "", "a", "\ud800", b"a", object(), np.array([4, 5])]
JUNK = st.recursive(
    st.sampled_from(ODD_VALUES),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from(["role", "content", "type", 1]), inner),
    max_leaves=4,
)
KEYS = st.sampled_from(["prompt", "text", "messages", "ids", "id", "context", 7, *SETTINGS])


@settings(max_examples=300)
@given(rows=st.lists(JUNK | st.dictionaries(KEYS, JUNK, max_size=2).map({"prompt": "a"}.__or__), max_size=5))
def test_a_batch_gives_one_result_for_each_row_whatever_is_in_it(model, rows):
    for results in (model.generate_batch([*rows, "The"], max_tokens=2), model.score_batch([*rows, "The"])):
        *others, last = results
        assert len(others) == len(rows)
        assert last.tokens


def test_a_wrong_type_is_an_input_error(model):
    junk = [wrapped for value in ODD_VALUES for wrapped in (value, [value], {"type": value}, [{"role": value}])]
    good_arguments = {
        model.generate: {"prompt": "a", "max_tokens": 2},
        model.inspect: {"prompt": "a"},
        model.score: {"text": "a b"},
        model.explore: {"prompt": "a"},
        model.rank: {"context": "a", "choices": [" b", " c"]},
    }
    for call, arguments in good_arguments.items():
        assert call(**arguments)
        for name, value in itertools.product(inspect.signature(call).parameters, junk):
            with suppress(unembed.InputError):
                assert call(**arguments | {name: value})


def test_a_switch_takes_numpys_bool_but_no_list_that_seems_to_choose(model):
    assert model.inspect("a", layers=np.True_).to_dict() == model.inspect("a", layers=True).to_dict()
    with pytest.raises(unembed.InputError, match=r"`layers` must be true or false, not \[0, 1\]"):
        model.inspect("a", layers=[0, 1])


def test_none_leaves_a_switch_off(model):
    assert model.generate("a", sampling=None, seed=1).text == model.generate("a", seed=1).text
    assert model.score("a b", split_punctuation=None).logprob == model.score("a b").logprob
    assert model.inspect("a", layers=None).to_dict() == model.inspect("a").to_dict()


def test_what_is_no_list_of_rows_is_refused_and_arrays_are_lists(model):
    for call in (model.generate_batch, model.score_batch):
        for rows in ({"prompt": "a"}, None, b"a"):
            with pytest.raises(unembed.InputError, match="A batch is a list"):
                call(rows)
    choices = np.array([" cat", " mat"])
    [generated] = model.generate_batch(np.array(["The"]), choice=choices)
    [ranked] = model.score_batch([{"text": "The", "choice": choices}])
    assert generated.text == ranked.best == model.rank("The", choices).best


def test_ids_go_wherever_text_does(model, tiny):
    context, text = model.tokenizer.encode("The cat"), model.tokenizer.encode(" sat on")
    assert model.generate(context, seed=1).tokens == model.generate("The cat", seed=1).tokens
    assert model.inspect(np.array(context)).positions == model.inspect("The cat").positions
    # A context of ids is read exactly as it is, and one of text gets the BOS token.
    assert model.score(text, context=context) == model.score(" sat on", context="The cat", bos=False)
    assert model.score(text, context=context, bos=True) == model.score(" sat on", context="The cat")
    assert model.score(context) == model.score("The cat")
    assert model.rank(context, [" sat"]) == model.rank("The cat", [" sat"])
    assert model.explore(context).candidates(3) == model.explore("The cat").candidates(3)
    typed = ",".join(map(str, context))
    assert run_json("generate", "--ids", typed, "-m", tiny, "-n", 0)["prompt"] == "The cat"


def test_to_dict_is_what_the_commands_print(model, tiny):
    def printed(*arguments):
        return run_json(*arguments, "The cat", "-m", tiny)

    generated = model.generate("The cat", seed=1, regex="a+").to_dict()
    assert generated | {"timings": 0} == printed("generate", "--seed", 1, "--regex", "a+") | {"timings": 0}
    inspected = model.inspect("The cat", layers=True, explain=True, logit_bias={"5": -math.inf})
    assert inspected.to_dict() == printed("inspect-logits", "--layers", "--explain", "--logit-bias", "5=-inf")
    assert model.score("The cat", top=2).to_dict() == printed("unembed", "score", "--top", 2)
    assert model.rank("The cat", ["a"]).to_dict() == printed("unembed", "score", "--choice", "a")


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
        together = list(pool.map(work, range(18)))
    model = unembed.load(tiny, **runtime, prefix_cache=0)
    alone = [work(i) for i in range(18)]
    if model.backend.name == "kernels":
        assert together == alone
    for (text, score, positions), expected in zip(together, alone, strict=True):  # torch's last bits follow the batch
        assert text == expected[0]
        assert [t.logprob for t in score.tokens] == pytest.approx([t.logprob for t in expected[1].tokens], abs=1e-5)
        assert positions[0].entropy == pytest.approx(expected[2][0].entropy, abs=1e-5)


def in_a_fork(function):
    if not hasattr(os, "fork"):
        pytest.skip("Windows can't fork")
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
        return results.get(timeout=TIMEOUT_SECONDS)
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


def test_a_forked_child_can_use_threads(model):
    def texts():
        with ThreadPoolExecutor(6) as pool:
            return list(pool.map(lambda seed: model.generate("a", seed=seed, max_tokens=9).text, range(6)))

    assert [in_a_fork(texts) for _ in range(6)] == [texts()] * 6


def test_a_fork_while_other_threads_generate(model):
    expected, stop = model.generate("a", seed=1, max_tokens=3).text, threading.Event()
    with ThreadPoolExecutor(2) as pool:
        busy = [pool.submit(lambda: [model.generate("b") for _ in iter(stop.is_set, True)]) for _ in range(2)]
        try:
            found = {in_a_fork(lambda: model.generate("a", seed=1, max_tokens=3).text) for _ in range(25)}
        finally:
            stop.set()
    assert found == {expected}
    assert all(future.result() for future in busy)


@pytest.mark.parametrize("backend", ["kernels", "torch"])
def test_the_callers_torch_modes_change_nothing(model, folder, backend):
    torch.set_default_dtype(torch.float16)
    try:
        with torch.autocast("cpu"):
            found = unembed.load(folder, backend=backend).score("The cat")
    finally:
        torch.set_default_dtype(torch.float32)
    assert found.logprob == pytest.approx(model.score("The cat").logprob, abs=1e-4)


def test_numpy_numbers_are_numbers_and_a_string_is_no_batch(model):
    options = {"seed": np.int64(2), "temperature": np.float32(0.5), "logit_bias": {np.int64(5): np.float32(1)}}
    assert model.generate("a", **options).text == model.generate("a", seed=2, temperature=0.5, logit_bias={5: 1}).text
    for call in (model.generate_batch, model.score_batch):
        with pytest.raises(unembed.InputError, match="not one string"):
            call("Hello")


@pytest.mark.parametrize("backend", ["kernels", "torch"])
def test_a_forked_worker_loads_a_model_after_its_parent_has_used_torchs_threads(tmp_path, backend):
    save_random(tmp_path, hidden_size=288, intermediate_size=600)  # wide enough for torch to share the work out
    torch.ones(1 << 22).exp().sum()

    def score():
        return unembed.load(tmp_path, backend=backend).score("The cat sat on the mat").logprob

    assert in_a_fork(score) == pytest.approx(score(), abs=1e-4)


def test_torch_works_after_a_call_in_inference_mode_and_leaves_the_thread_count_alone(tiny):
    threads = torch.get_num_threads()
    with torch.inference_mode():
        model = unembed.load(tiny, backend="torch", threads=threads + 1)
        model.score("The cat")
    assert model.generate("the fox", max_tokens=2, ignore_eos=True).finish_reason == "length"
    assert torch.get_num_threads() == threads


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
        model.generate("a", choice=["b", "c"])
        helpers, backend = set(threading.enumerate()) - before, weakref.ref(model.backend)
        tokenizer = weakref.ref(model.tokenizer)
        del model
        for thread in helpers:
            thread.join(TIMEOUT_SECONDS)
        assert [thread.is_alive() for thread in helpers] == [False] * 3
        assert (backend(), tokenizer(), mapped()) == (None, None, maps)
    finally:
        gc.enable()

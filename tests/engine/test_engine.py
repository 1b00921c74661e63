"""Sharing passes and pages changes the time that a result takes, and nothing else."""

import itertools
import math
import random
import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import pytest
import torch
from support.checkpoints import random_ids, reference, save_random
from support.running import RUNTIMES, count_rows, logits_of

import unembed
from unembed.backends.edits import Edit
from unembed.backends.pages import PAGE_TOKENS
from unembed.engine import prefix_cache, scheduler
from unembed.engine.requests import Emit, ForwardRequest, forward, forward_together, project

PREFIX = random_ids(300)
SEEDED = {"seed": 1, "ignore_eos": True}
KINDS = {
    "generate": lambda model, ids: model.generate(ids, max_tokens=1, **SEEDED).tokens,
    "choose": lambda model, ids: model.generate(ids, choice=["a", "bc"]).tokens,
    "score": lambda model, ids: model.score(ids, bos=False),
    "score after": lambda model, ids: model.score("a", context=ids),
    "rank": lambda model, ids: model.rank(ids, ["a", "bc"]),
    "inspect": lambda model, ids: model.inspect(ids, layers=True, explain=True).to_dict(),
    "explore": lambda model, ids: model.explore(ids).candidates(3),
}


@pytest.mark.parametrize("first", KINDS)
@pytest.mark.parametrize("second", KINDS)
def test_a_call_of_any_kind_reuses_the_prefix_that_it_shares_with_an_earlier_one(model, monkeypatch, first, second):
    model.engine.cache.clear()
    alone = KINDS[second](model, [*PREFIX, 7, 8])
    passes = count_rows(model, monkeypatch)
    KINDS[first](model, [*PREFIX, 5, 6])
    passes.clear()
    assert KINDS[second](model, [*PREFIX, 7, 8]) == alone
    assert sum(passes) <= 3


def test_a_text_that_is_still_being_generated_is_inspected_without_computing_it_again(model, monkeypatch):
    passes = count_rows(model, monkeypatch)
    settings = SEEDED | {"max_tokens": 200, "speculate": False}
    expected = [token.id for token in model.generate([5], **settings).tokens]
    alone = model.inspect([5, *expected[:100]])
    model.engine.cache.clear()
    stream = model.stream([5], **settings)
    written = [step.token.id for step in itertools.islice(stream, 110)]
    passes.clear()
    assert model.inspect([5, *written[:100]]) == alone
    assert max(passes, default=1) == 1
    assert written + [step.token.id for step in itertools.islice(stream, 90)] == expected


def test_a_text_that_was_scored_before_needs_no_logits_again(model, monkeypatch):
    model.score([*PREFIX, 5])
    rows, project = [], model.backend.project
    monkeypatch.setattr(model.backend, "project", lambda hidden: rows.append(len(hidden)) or project(hidden))
    model.score([*PREFIX, 6, 7])
    assert sum(rows) <= 2


def test_rows_that_alternate_contexts_compute_each_once(model, monkeypatch):
    contexts, passes = [PREFIX, random_ids(300, seed=1)], count_rows(model, monkeypatch)
    list(model.generate_batch([[*contexts[i % 2], i] for i in range(8)], max_tokens=1))
    assert sum(passes) <= 2 * 300 + 8 * scheduler.MIN_SHARED_TOKENS


def test_choices_run_their_context_once_even_with_no_cache(tiny, monkeypatch):
    model = unembed.load(tiny, prefix_cache=0)
    passes = count_rows(model, monkeypatch)
    model.rank(PREFIX, [chr(33 + i) + "!" for i in range(90)])
    assert sum(passes) <= 300 + 90


def walk(ids, turns, edits):
    """Prefill a prompt, then extend, roll back or fork it as `turns` say, emitting the ids and their logits."""
    for keep, more, forks in turns:
        ids = ids[: max(1, len(ids) - keep)] + more
        branches = [ids + [fork] * fork for fork in range(forks)]
        for branch, states in zip(
            branches, (yield from forward_together([ForwardRequest(b, edits=edits) for b in branches])), strict=True
        ):
            yield Emit((branch, edits, (yield from project(states.hidden))[0].values.copy()))


@pytest.fixture(scope="module", params=["llama", "qwen3_5_text"])
def plain_or_hybrid(request, tmp_path_factory):
    return save_random(tmp_path_factory.mktemp(request.param), request.param)


@pytest.mark.parametrize("seed", range(12))
def test_a_random_mix_of_submits_cancels_forks_and_evictions_gives_the_bits_of_lone_runs(plain_or_hybrid, seed):
    rng = random.Random(seed)
    engine, lone = (
        unembed.load(plain_or_hybrid, prefix_cache=tokens).engine for tokens in (rng.choice([0, 64, 256]), 0)
    )
    engine.scheduler.max_kv_tokens = rng.choice([300, 10**6])
    steered = (Edit("0.mlp", np.full(72, 0.5)),)
    jobs, finished = [], 0
    for _ in range(150):
        if rng.random() < 0.35:
            ids = random_ids(300, seed=rng.randrange(3))[: rng.choice([1, 31, 32, 33, 64, 150, 295])]
            turns = [
                (
                    rng.choice([0, 0, 0, 2, 40]),
                    random_ids(rng.choice([1, 1, 5]), rng.randrange(3)),
                    rng.choice([1, 1, 3]),
                )
                for _ in range(rng.randrange(1, 9))
            ]
            jobs.append(engine.submit(walk(ids, turns, rng.choice([(), (), steered])), urgent=rng.random() < 0.5))
        if jobs and rng.random() < 0.1:
            rng.choice(jobs[-4:]).cancel()
        if rng.random() < 0.03:
            engine.cache.clear()
        engine.step()
    engine.run_until(lambda: all(job.done for job in jobs))

    for job in jobs:
        assert job.error is None or job.cancelled
        finished += job.error is None
        for ids, edits, logits in job.events:
            lone.cache.clear()
            assert np.array_equal(
                logits, lone.run(project(lone.run(forward(ForwardRequest(ids, edits=edits))).hidden))[0].values
            )
    assert finished > 20
    engine.run(forward(ForwardRequest([1], cacheable=False)))
    assert len(engine.cache) <= engine.cache.max_tokens // PAGE_TOKENS


def test_the_cache_keeps_to_its_bound_and_drops_the_least_recently_used(tiny, monkeypatch):
    model = unembed.load(tiny, prefix_cache=6 * PAGE_TOKENS)
    passes, (a, b, c) = count_rows(model, monkeypatch), (random_ids(3 * PAGE_TOKENS, seed) for seed in range(3))
    for ids in (a, b, a, c, [1], a, b):
        model.inspect(ids)
    assert passes[:4] == [3 * PAGE_TOKENS] * 3 + [1]
    assert passes[4:] == [3 * PAGE_TOKENS]  # b, which had to go
    roomy = unembed.load(tiny)
    list(roomy.generate_batch([[i] for i in range(200)], max_tokens=1))
    roomy.inspect(a)
    assert len(roomy.engine.cache) <= prefix_cache.MAX_PARTIAL_PAGES + 3


def test_threads_share_passes(model, monkeypatch):
    passes, forward = count_rows(model, monkeypatch), model.backend._forward

    def once_all_are_in(*arguments):
        while len(model.engine.scheduler.waiting) + len(model.engine.scheduler.running) < 6 and not passes:
            threading.Event().wait(0.001)
        return forward(*arguments)

    monkeypatch.setattr(model.backend, "_forward", once_all_are_in)
    with ThreadPoolExecutor(6) as pool:
        results = list(pool.map(lambda i: model.generate([i], max_tokens=50, speculate=False, **SEEDED), range(6)))
    assert (len(passes) <= 51, max(passes)) == (True, 6)
    assert [r.tokens for r in results] == [model.generate([i], max_tokens=50, **SEEDED).tokens for i in range(6)]


def test_a_long_prefill_is_chunked_between_decode_steps(model, monkeypatch):
    passes = count_rows(model, monkeypatch)
    running = model.stream("The", max_tokens=20, speculate=False, **SEEDED)
    next(running)
    passes.clear()
    model.inspect(PREFIX)
    assert passes == [scheduler.PREFILL_CHUNK + 1] * 4 + [300 - 4 * scheduler.PREFILL_CHUNK + 1]
    assert list(running)[-1].tokens == model.generate("The", max_tokens=20, **SEEDED).tokens


def test_a_closed_stream_is_cancelled_and_an_unread_one_waits(model, monkeypatch):
    closed, unread = (model.stream(prompt, max_tokens=300, speculate=False, **SEEDED) for prompt in ("a", "b"))
    next(closed), next(unread)
    closed.close()
    passes = count_rows(model, monkeypatch)
    model.generate("c", max_tokens=60, speculate=False, **SEEDED)
    assert (max(passes), passes[-20:]) == (2, [1] * 20)
    assert list(unread)[-1].tokens == model.generate("b", max_tokens=300, **SEEDED).tokens


@pytest.mark.parametrize("runtime", RUNTIMES)
@pytest.mark.parametrize("error", [KeyboardInterrupt, MemoryError])
def test_a_pass_that_fails_leaves_nothing_half_written(tiny, model, monkeypatch, runtime, error):
    victim = unembed.load(tiny, **runtime)
    tree, bystander = victim.explore("The cat"), victim.stream("a", max_tokens=9, speculate=False, **SEEDED)
    next(bystander)
    tree.forward(5)

    def fail(*arguments):
        monkeypatch.undo()
        raise error

    monkeypatch.setattr(victim.backend, "_forward", fail)
    with pytest.raises(error):
        tree.candidates(3)
    np.testing.assert_allclose(tree.distribution.logits, logits_of(model, tree.ids)[-1], atol=1e-4)
    assert list(bystander)[-1].text == model.generate("a", max_tokens=9, **SEEDED).text


def test_a_bad_request_fails_its_own_job_only(model):
    bystander = model.stream("The cat", max_tokens=9, **SEEDED)
    next(bystander)
    with pytest.raises(unembed.InputError, match="no site 'nope'"):
        model.engine.run(forward(ForwardRequest([1], sites=("nope",))))
    assert list(bystander)[-1].tokens == model.generate("The cat", max_tokens=9, **SEEDED).tokens


def test_on_torch_a_page_that_held_nan_or_a_failed_growth_harms_no_later_call(tiny, monkeypatch):
    model, pad, calls = unembed.load(tiny, backend="torch", prefix_cache=0), torch.nn.functional.pad, []
    model.engine.run(
        forward(ForwardRequest(PREFIX[:60], edits=(Edit("embed", np.full(72, math.nan)),), cacheable=False))
    )
    assert model.generate("The", max_tokens=3).tokens

    def second_fails(*arguments):
        calls.append(1)
        return pad(*arguments) if len(calls) != 2 else 1 / 0

    monkeypatch.setattr(torch.nn.functional, "pad", second_fails)
    with pytest.raises(ZeroDivisionError):
        model.score(PREFIX)
    assert model.score(PREFIX).logprob == pytest.approx(unembed.load(tiny).score(PREFIX).logprob, abs=1e-2)


def test_small_strides_and_unread_streams_keep_to_the_memory_bound(tiny, monkeypatch):
    model, most = unembed.load(tiny, prefix_cache=0), [0]
    engine, forward = model.engine, model.backend._forward
    engine.scheduler.max_kv_tokens = 700

    def counted(*arguments):
        pages = {page for job in engine.scheduler.running for sequence in job.sequences for page in sequence.kv.pages}
        most.append(PAGE_TOKENS * len(pages))
        return forward(*arguments)

    monkeypatch.setattr(model.backend, "_forward", counted)
    model.score(PREFIX * 2, window=200, stride=8)
    streams = [model.stream(random_ids(200, seed), max_tokens=99, **SEEDED) for seed in range(8)]
    assert all(next(stream) for stream in streams)
    assert max(most) <= 700 + 4 * PAGE_TOKENS


def test_a_large_projection_is_not_starved_by_small_ones(model):
    passage = model.scoring.score(PREFIX[:100], None, model.scoring.options(None, None, {"top": 6}))
    job = model.engine.submit(passage)
    rows = model.score_batch(random_ids(20, seed) for seed in range(2000))
    assert any(job.done for _ in itertools.islice(rows, 400))


def test_a_stream_can_be_closed_from_another_thread(model):
    stream = model.stream("a", max_tokens=390, **SEEDED)
    with ThreadPoolExecutor(1) as pool:
        next(stream)
        reader = pool.submit(list, stream)
        stream.close()
        assert len(reader.result()) <= 390
    assert next(stream, None) is None


@pytest.mark.parametrize("number", [each for each in signal.Signals if each.name in ("SIGINT", "SIGALRM")])
def test_ctrl_c_or_an_alarm_inside_another_callers_work_stops_only_the_one_who_waits(model, number, request):
    def time_out(number, frame):
        raise TimeoutError

    request.addfinalizer(partial(signal.signal, number, signal.signal(number, time_out)))

    def other():
        yield from forward(ForwardRequest([5]))
        signal.raise_signal(number)
        yield from forward(ForwardRequest([5, 6]))
        return "whole"

    job = model.engine.submit(other())
    with pytest.raises(TimeoutError):
        model.generate("The", **SEEDED)
    model.engine.run_until(lambda: job.done)
    assert job.result() == "whole"
    assert signal.getsignal(number) is time_out


@pytest.mark.parametrize("runtime", RUNTIMES)
def test_sites_are_read_and_edited_as_hooks_on_transformers_do_it(tiny, runtime):
    engine, theirs, seen = unembed.load(tiny, **runtime).engine, reference(tiny), {}
    first, second = theirs.model.layers
    shift = np.random.default_rng(0).normal(size=72).astype(np.float32)
    first.mlp.register_forward_hook(lambda _, inputs, x: x + torch.tensor(shift))
    second.self_attn.o_proj.register_forward_pre_hook(lambda _, inputs: seen.update({"1.heads": inputs[0][0]}))
    modules = {"embed": theirs.model.embed_tokens, "0.mlp": first.mlp, "0": first, "1.attn": second.self_attn.o_proj}
    for site, module in modules.items():
        module.register_forward_hook(lambda _, inputs, x, site=site: seen.update({site: x[0]}))
    hidden = theirs.model(torch.tensor([PREFIX])).last_hidden_state[0]

    edited = ForwardRequest(PREFIX, wanted=290, sites=tuple(seen), edits=(Edit("0.mlp", shift),))
    states, beside = engine.run(forward_together([edited, ForwardRequest(PREFIX[:9])]))
    np.testing.assert_allclose(states.hidden, hidden[10:], atol=1e-3)
    for site, expected in seen.items():
        np.testing.assert_allclose(states.sites[site], expected[10:], atol=1e-3)
    untouched = reference(tiny).model(torch.tensor([PREFIX])).last_hidden_state[0]
    np.testing.assert_allclose(beside.hidden[0], untouched[8], atol=1e-3)
    np.testing.assert_allclose(engine.run(forward(ForwardRequest(PREFIX))).hidden[0], untouched[-1], atol=1e-3)

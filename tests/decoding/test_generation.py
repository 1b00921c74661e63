"""Batches and speculation change the time a result takes, and nothing else."""

import itertools
from dataclasses import replace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support.checkpoints import edit_json, save_random
from support.running import RUNTIMES, always_speculate, count_rows, projected

import unembed
from unembed.decoding.speculative import proposer
from unembed.engine.requests import ForwardRequest, forward

OPTIONS = st.fixed_dictionaries(
    {"seed": st.integers(0, 2**63), "max_tokens": st.integers(0, 40)},
    optional={
        "temperature": st.sampled_from([0, 0.3, 1.4]),
        "top_k": st.sampled_from([0, 3]),
        "top_p": st.sampled_from([0.5, 1.0]),
        "min_p": st.just(0.1),
        "typical_p": st.just(0.6),
        "dry": st.just(2.0),
        "repeat_penalty": st.just(1.3),
        "presence_penalty": st.just(0.5),
        "frequency_penalty": st.just(0.4),
        "logit_bias": st.just({" the": 2.0, 0: 1.5}),
    },
)
ENDINGS = st.sampled_from(
    [
        {},
        {"ignore_eos": True},
        {"no_repeat_ngram": 2},
        {"stop": ["e ", "t"]},
        {"regex": "([a-z]{2,5} ){3,9}"},
        {"grammar": 'start: "(" start* ")" | /[a-z]/'},
        {"choice": ["yes", "yes or no"]},
        {"json_schema": {"type": "array", "items": {"type": "boolean"}}},
    ]
)
PROMPTS = st.sampled_from(["", "The cat", "The cat sat on the ", "The cat sat on the mat. " * 9 + "yes", "🙂"])


def without_timings(result):
    return replace(result, timings=None)


@pytest.fixture(scope="module")
def by_threads(tmp_path_factory):
    folder = save_random(tmp_path_factory.mktemp("draft"), "mistral", torch.bfloat16)
    return {threads: unembed.load(folder, backend="kernels", threads=threads) for threads in (1, 2, 3)}


@settings(max_examples=200)
@given(prompt=PROMPTS, options=OPTIONS, ending=ENDINGS, threads=st.integers(1, 3), proposals=st.integers(1, 11))
def test_speculation_is_bit_identical(by_threads, prompt, options, ending, threads, proposals):
    plain = by_threads[1].generate(prompt, speculate=False, **options, **ending)
    with pytest.MonkeyPatch.context() as patch:
        always_speculate(patch)
        patch.setattr(proposer, "MAX_PROPOSED_TOKENS", proposals)
        drafted = by_threads[threads].generate(prompt, **options, **ending)
    assert without_timings(drafted) == without_timings(plain)
    assert plain.timings.drafted == 0
    assert drafted.timings.drafted > 0 or len(plain.tokens) < 3 or "choice" in ending


@pytest.mark.parametrize("prompt", ["Once upon a time", "def main():\n"])
def test_speculation_is_on_by_default_and_identical_on_a_real_model(smollm, prompt):
    drafted, plain = (smollm.generate(prompt, seed=3, max_tokens=60, speculate=on) for on in (True, False))
    assert without_timings(drafted) == without_timings(plain)
    assert drafted.timings.accepted > 0


@settings(max_examples=40)
@given(rows=st.lists(st.tuples(PROMPTS, OPTIONS, ENDINGS), min_size=2, max_size=9))
def test_rows_that_speculate_together_equal_the_same_prompts_alone(by_threads, rows):
    alone = [by_threads[1].generate(prompt, speculate=False, **options, **ending) for prompt, options, ending in rows]
    with pytest.MonkeyPatch.context() as patch:
        always_speculate(patch)
        together = by_threads[2].generate_batch({"prompt": text} | options | ending for text, options, ending in rows)
        assert list(map(without_timings, together)) == list(map(without_timings, alone))


def test_int8_proposes_forced_tokens_and_repeats_and_has_a_draft_too(tiny, monkeypatch):
    always_speculate(monkeypatch)
    model = unembed.load(tiny, quantize="int8")
    passes = count_rows(model, monkeypatch)
    forced = model.generate("The", regex="q1z2x3j4k5", seed=0)
    assert passes[1:] == [len(forced.tokens)]
    options = {"seed": 0, "max_tokens": 50, "logit_bias": {" the": 50}}
    repeated = model.generate("The", **options)
    assert repeated.timings.accepted > 40
    assert without_timings(repeated) == without_timings(model.generate("The", speculate=False, **options))
    options = {"seed": 0, "max_tokens": 50, "ignore_eos": True}
    drafted = model.generate("The", **options)
    assert drafted.timings.accepted > 20
    assert without_timings(drafted) == without_timings(model.generate("The", speculate=False, **options))


def test_torch_never_speculates_since_it_is_not_batch_invariant(tiny, monkeypatch):
    always_speculate(monkeypatch)
    assert unembed.load(tiny, backend="torch").generate("The", regex="q1z2x3j4k5").timings.drafted == 0


@pytest.mark.parametrize("name", ["smollm2", "gpt2"])
def test_the_drafts_shortlist_holds_nearly_all_of_the_probability(name):
    model = unembed.load(name, backend="kernels")
    ids = model.tokenize("Rivers carry sand to the sea, where the tide builds it into long bars. def add(a, b):").ids
    hidden = model.engine.run(forward(ForwardRequest(ids, len(ids)))).hidden
    exact, draft = (torch.tensor(projected(model.backend, hidden, each)).softmax(-1) for each in (False, True))
    assert ((exact - draft).abs().sum(-1) / 2).mean() < 0.05


@settings(max_examples=25)
@given(rows=st.lists(st.tuples(PROMPTS, OPTIONS, ENDINGS), max_size=12))
def test_each_row_of_a_batch_equals_the_same_prompt_alone(by_threads, rows):
    together = by_threads[2].generate_batch({"prompt": prompt} | options | ending for prompt, options, ending in rows)
    alone = (by_threads[1].generate(prompt, **options, **ending) for prompt, options, ending in rows)
    assert list(map(without_timings, together)) == list(map(without_timings, alone))


@pytest.mark.parametrize("runtime", RUNTIMES)
def test_more_rows_than_fit_at_once_come_back_in_order_with_counted_seeds(tiny, runtime):
    model, prompts = unembed.load(tiny, **runtime), [f"The cat sat on the {i}" for i in range(100)]
    results = list(
        model.generate_batch([{"prompt": p, "max_tokens": 1 + i % 7} for i, p in enumerate(prompts)], seed=5)
    )
    assert [(result.prompt, result.seed) for result in results] == [(p, 5 + i) for i, p in enumerate(prompts)]
    for i in (0, 48, 99):
        assert results[i].text == model.generate(prompts[i], seed=5 + i, max_tokens=1 + i % 7).text


def test_a_shared_prefix_is_computed_once(model, monkeypatch):
    start, passes = "The cat sat on the mat. " * 20, count_rows(model, monkeypatch)
    results = list(model.generate_batch([f"{start}{i}" for i in range(10)], max_tokens=1))
    assert sum(passes) <= results[0].usage.prompt_tokens + 2 * 10
    assert len(passes) == 2


def test_an_endless_batch_reads_only_a_bounded_way_ahead(model):
    counter = itertools.count()
    results = model.generate_batch((str(i) for i in counter), max_tokens=2)
    assert len(list(itertools.islice(results, 500))) == 500
    assert next(counter) < 700


def test_a_row_that_fails_while_running_loses_no_other(model):
    doomed = {"prompt": "a", "choice": ["q"], "logit_bias": {"q": float("-inf")}}
    first, failed, last = model.generate_batch(["x", doomed, "y"], seed=0, max_tokens=3)
    assert "No token is left" in str(failed)
    assert [first.text, last.text] == [model.generate(p, seed=s, max_tokens=3).text for p, s in (("x", 0), ("y", 2))]


@pytest.mark.parametrize("ending", ["<|endoftext|>", "<|end|>", "<|eot|>"])
def test_any_eos_of_either_config_ends_the_text(scripted, ending):
    folder = scripted("The", f" cat{ending} sat")
    edit_json(folder / "generation_config.json", eos_token_id=[1, 2])
    model = unembed.load(folder)
    result = model.generate("The")
    assert (result.text, result.finish_reason) == (" cat", "eos")
    assert (result.tokens[-1].token, result.tokens[-1].bytes) == (ending, b"")
    assert model.generate("The", ignore_eos=True, max_tokens=3).text == f" cat{ending} sat"


def test_a_prompt_that_ends_in_a_space_continues_naturally(smollm):
    spaced = smollm.generate("The capital of France is ", temperature=0, max_tokens=8)
    assert f" {spaced.text}" == smollm.generate("The capital of France is", temperature=0, max_tokens=8).text
    assert smollm.generate("Hello ", logit_bias={",": 50}, max_tokens=1).tokens[0].token.startswith(" ")


def test_settings_that_a_tree_rejects_change_nothing(model):
    tree = model.explore("The cat")
    before = tree.candidates(3)
    with pytest.raises(unembed.UnembedError, match="logit_bias"):
        tree.settings = tree.settings.updated({"ablate": ["0.mlp"], "logit_bias": {10**6: 1.0}})
    assert tree.candidates(3) == before

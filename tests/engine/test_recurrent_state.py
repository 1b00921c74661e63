"""A hybrid model, whose recurrent state can't be rewound, gives the same bits and reuses nearly as much."""

import random

import pytest
from support.checkpoints import random_ids, save_random
from support.running import always_speculate, count_rows

import unembed
from unembed.backends.pages import PAGE_TOKENS
from unembed.engine.sequence import state_save_points

PREFIX = random_ids(300)
SEEDED = {"seed": 1, "ignore_eos": True}


@pytest.fixture(scope="module", params=["lfm2", "qwen3_5_text"])
def folder(request, tmp_path_factory):
    return save_random(tmp_path_factory.mktemp(request.param), request.param)


@pytest.fixture(scope="module")
def hybrid(folder):
    return unembed.load(folder, backend="kernels")


def alone(model, call):
    model.engine.cache.clear()
    return call()


def test_speculation_threads_and_batches_change_no_bit(hybrid, folder, monkeypatch):
    always_speculate(monkeypatch)
    prompts = [PREFIX[:length] for length in (1, 31, 32, 33, 290)]
    plain = unembed.load(folder, threads=1, prefix_cache=0)
    expected = [plain.generate(prompt, max_tokens=70, speculate=False, **SEEDED).tokens for prompt in prompts]
    drafted = [hybrid.generate(prompt, max_tokens=70, **SEEDED) for prompt in prompts]
    assert [result.tokens for result in drafted] == expected
    assert sum(result.timings.accepted for result in drafted) > 0
    rows = [{"ids": prompt} | SEEDED for prompt in prompts]
    assert [result.tokens for result in hybrid.generate_batch(rows, max_tokens=70)] == expected


def test_a_rejected_proposal_is_rolled_back_without_a_replay(hybrid, monkeypatch):
    expected = hybrid.generate(PREFIX[:40], max_tokens=20, speculate=False, **SEEDED).tokens
    ids = PREFIX[:40] + [token.id for token in expected]

    def two_right_then_wrong(proposer, costs, max_length):
        done = len(proposer._tokens)
        yield []
        yield ids[done : done + 2]
        return [*ids[done : done + 2], 330, 330]

    monkeypatch.setattr("unembed.decoding.speculative.proposer.Proposer.propose", two_right_then_wrong)
    always_speculate(monkeypatch)
    passes = count_rows(hybrid, monkeypatch)
    assert hybrid.generate(PREFIX[:40], max_tokens=19, **SEEDED).tokens == expected[:19]
    assert passes == [40, *[5] * 6]


def test_a_later_call_replays_little_and_a_third_nothing(hybrid, monkeypatch):
    expected = alone(hybrid, lambda: hybrid.inspect([*PREFIX, 9]).positions)
    passes = count_rows(hybrid, monkeypatch)
    hybrid.generate([*PREFIX, 5, 6], max_tokens=3, **SEEDED)
    passes.clear()
    hybrid.inspect([*PREFIX, 7])
    assert sum(passes) <= PAGE_TOKENS
    passes.clear()
    assert hybrid.inspect([*PREFIX, 9]).positions == expected
    assert passes == [1]


def test_rows_share_a_short_prefix_in_a_few_passes(hybrid, monkeypatch):
    passes = count_rows(hybrid, monkeypatch)
    list(hybrid.generate_batch([[*PREFIX[:20], 3 + i, 4] for i in range(40)], max_tokens=1))
    assert len(passes) <= 3
    assert sum(passes) <= 2 * 20 + 40 * 2


def test_choices_and_long_texts_are_computed_once(hybrid, monkeypatch):
    choices = [chr(33 + i) + "!!" for i in range(60)]
    expected = [alone(hybrid, lambda text=text: hybrid.score(text, context=PREFIX).logprob) for text in choices[::20]]
    passes = count_rows(hybrid, monkeypatch)
    assert [choice.logprob for choice in hybrid.rank(PREFIX, choices).choices[::20]] == expected
    assert sum(passes) <= 300 + 60 * 2
    passes.clear()
    hybrid.score(random_ids(399, seed=5))
    assert sum(passes) == 399


def test_exploring_back_and_forth_gives_fresh_answers(hybrid, folder):
    rng, tree, fresh = random.Random(0), hybrid.explore(PREFIX[:30]), unembed.load(folder, prefix_cache=0)
    for _ in range(120):
        if rng.random() < 0.3:
            tree.back()
        else:
            tree.forward(rng.randrange(3, 6))
        assert (tree.distribution.logits == fresh.inspect(tree.ids, logits=True).logits[0]).all()


def test_recurrent_states_are_bounded_and_given_back(folder):
    model = unembed.load(folder, prefix_cache=1024)
    free = model.backend._allocator._free_states
    model.generate([5], max_tokens=1)
    total = len(free) + 1
    for seed in range(10):
        model.generate(random_ids(200, seed), max_tokens=40, speculate=False, **SEEDED)
    assert total - len(free) <= 1024 // 256 + 1


@pytest.mark.parametrize("length", [1, 31, 32, 300, 4097, 100_000])
def test_going_back_any_way_replays_at_most_a_few_times_as_far(length):
    marks = state_save_points(length)
    assert len(marks) <= 2 * length.bit_length()
    for back in range(0, length, 7):
        assert (
            length - back - max((mark for mark in marks if mark <= length - back), default=0) <= 2 * back + PAGE_TOKENS
        )

"""How many guesses are made, on a clock of our own."""

import random

import pytest

from unembed.engine.cost_model import SpeculationCostModel


def run(pace, draft_seconds, row_seconds, hit_rate=0.9, rounds=300, noise=0.0):
    """The seconds a token, where a plain pass takes one, and the guesses a round."""
    jitter = random.Random(0)
    seconds = tokens = guesses = 0
    for _ in range(rounds):
        pace.start_round()
        chance, count = 1.0, 0
        while count < 11 and pace.asks_for_draft(chance * hit_rate) and pace.is_draft_worth:
            pace.drafted(draft_seconds)
            chance *= hit_rate
            pace.guessed(chance, is_drafted=True)
            count += 1
            tokens += chance
        pace.checked((1 + count * row_seconds) * (1 + noise * jitter.random()))
        seconds += 1 + count * (draft_seconds + row_seconds)
        tokens += 1
        guesses += count
    return seconds / tokens, guesses / rounds


@pytest.mark.parametrize("noise", [0, 0.3])
@pytest.mark.parametrize("hit_rate", [0.5, 0.8, 0.95])
@pytest.mark.parametrize(("draft", "row"), [(0.2, 0.02), (0.35, 0.1), (0.4, 0.3), (1.2, 0.1), (0.3, 0.9)])
def test_it_settles_near_the_best_fixed_number_of_guesses(draft, row, hit_rate, noise):
    best = min((1 + k * (draft + row)) / sum(hit_rate**i for i in range(k + 1)) for k in range(12))
    pace = SpeculationCostModel(1)
    run(pace, draft, row, hit_rate, noise=noise)
    assert run(pace, draft, row, hit_rate, noise=noise)[0] < 1.05 * best


def test_a_draft_that_was_slow_for_a_while_is_tried_again():
    pace = SpeculationCostModel(1)
    assert run(pace, 2.0, 0.1)[1] < 0.1
    assert run(pace, 0.3, 0.1)[1] > 2


def test_cheap_forced_tokens_do_not_make_a_draft_look_dear():
    pace = SpeculationCostModel(1)
    for forced in [0, 9, 4, 11] * 10:
        pace.start_round()
        for _ in range(forced):
            pace.guessed(1.0, is_drafted=False)
        pace.checked(1 + forced * 0.05)
    assert pace.asks_for_draft(0.6)

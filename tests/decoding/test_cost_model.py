"""The cost model picks a good number of proposals, given simulated times."""

import random

import pytest

from unembed.decoding.speculative.cost_model import SpeculationCostModel

TILE_ROWS = 6


def run(costs, draft_seconds, row_seconds, acceptance=0.9, steps=300, noise=0.0, extra_seconds=(0,) * 12):
    """Return the seconds per token, where a plain decode step takes one, and the proposals per step."""
    jitter = random.Random(0)
    seconds = tokens = proposals = 0
    for _ in range(steps):
        costs.start_step(1)
        chance, count = 1.0, 0
        while count < 11 and costs.request_draft(chance * acceptance) and costs.draft_pass_pays:
            costs.record_draft_pass(draft_seconds)
            chance *= acceptance
            costs.record_proposal(chance, is_drafted=True)
            count += 1
            tokens += chance
        exact_seconds = 1 + count * row_seconds + extra_seconds[count]
        costs.record_verification(exact_seconds * (1 + noise * jitter.random()))
        seconds += exact_seconds + count * draft_seconds
        tokens += 1
        proposals += count
    return seconds / tokens, proposals / steps


@pytest.mark.parametrize("noise", [0, 0.3])
@pytest.mark.parametrize("acceptance", [0.5, 0.8, 0.95])
@pytest.mark.parametrize(("draft", "row"), [(0.2, 0.02), (0.35, 0.1), (0.4, 0.3), (1.2, 0.1), (0.3, 0.9)])
def test_the_cost_model_settles_near_the_best_fixed_number_of_proposals(draft, row, acceptance, noise):
    best = min((1 + k * (draft + row)) / sum(acceptance**i for i in range(k + 1)) for k in range(12))
    costs = SpeculationCostModel(1, 0.3, TILE_ROWS)
    run(costs, draft, row, acceptance, noise=noise)
    assert run(costs, draft, row, acceptance, noise=noise)[0] < 1.05 * best


@pytest.mark.parametrize("acceptance", [0.75, 0.85])
def test_proposals_stop_at_a_full_tile_if_a_second_one_is_costly(acceptance):
    best = (1 + 5 * (0.04 + 0.01)) / sum(acceptance**i for i in range(TILE_ROWS))
    extra = [0] * TILE_ROWS + [0.35, 0.38, 0.46, 0.57, 0.7, 0.84]  # as SmolLM2-1.7B takes with AVX2
    costs = SpeculationCostModel(1, 0.1, TILE_ROWS)
    seconds, proposals = run(costs, 0.04, 0.01, acceptance, noise=0.1, extra_seconds=extra)
    assert round(proposals) == TILE_ROWS - 1
    assert seconds < 1.05 * best


def test_a_draft_that_was_slow_for_a_while_is_tried_again():
    costs = SpeculationCostModel(1, 0.3, TILE_ROWS)
    assert run(costs, 2.0, 0.1)[1] < 0.1
    assert run(costs, 0.3, 0.1)[1] > 2


def test_cheap_forced_tokens_do_not_make_a_draft_look_expensive():
    costs = SpeculationCostModel(1, 0.3, TILE_ROWS)
    for forced in [0, 9, 4, 11] * 10:
        costs.start_step(1)
        for _ in range(forced):
            costs.record_proposal(1.0, is_drafted=False)
        costs.record_verification(1 + forced * 0.05)
    assert costs.request_draft(0.6)

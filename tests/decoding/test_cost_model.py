"""The cost model picks a good number of proposals, given simulated times."""

import random

import pytest

from unembed.decoding.speculative.cost_model import SpeculationCostModel


def run(costs, draft_seconds, row_seconds, acceptance=0.9, steps=300, noise=0.0):
    """Return the seconds per token, where a plain decode step takes one, and the proposals per step."""
    jitter = random.Random(0)
    seconds = tokens = proposals = 0
    for _ in range(steps):
        costs.start_step()
        chance, count = 1.0, 0
        while count < 11 and costs.request_draft(chance * acceptance) and costs.draft_pass_pays:
            costs.record_draft_pass(draft_seconds)
            chance *= acceptance
            costs.record_proposal(chance, is_drafted=True)
            count += 1
            tokens += chance
        costs.record_verification((1 + count * row_seconds) * (1 + noise * jitter.random()))
        seconds += 1 + count * (draft_seconds + row_seconds)
        tokens += 1
        proposals += count
    return seconds / tokens, proposals / steps


@pytest.mark.parametrize("noise", [0, 0.3])
@pytest.mark.parametrize("acceptance", [0.5, 0.8, 0.95])
@pytest.mark.parametrize(("draft", "row"), [(0.2, 0.02), (0.35, 0.1), (0.4, 0.3), (1.2, 0.1), (0.3, 0.9)])
def test_the_cost_model_settles_near_the_best_fixed_number_of_proposals(draft, row, acceptance, noise):
    best = min((1 + k * (draft + row)) / sum(acceptance**i for i in range(k + 1)) for k in range(12))
    costs = SpeculationCostModel(1, 0.3)
    run(costs, draft, row, acceptance, noise=noise)
    assert run(costs, draft, row, acceptance, noise=noise)[0] < 1.05 * best


def test_a_draft_that_was_slow_for_a_while_is_tried_again():
    costs = SpeculationCostModel(1, 0.3)
    assert run(costs, 2.0, 0.1)[1] < 0.1
    assert run(costs, 0.3, 0.1)[1] > 2


def test_cheap_forced_tokens_do_not_make_a_draft_look_expensive():
    costs = SpeculationCostModel(1, 0.3)
    for forced in [0, 9, 4, 11] * 10:
        costs.start_step()
        for _ in range(forced):
            costs.record_proposal(1.0, is_drafted=False)
        costs.record_verification(1 + forced * 0.05)
    assert costs.request_draft(0.6)

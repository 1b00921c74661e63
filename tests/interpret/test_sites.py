"""Values, single heads' inputs, neurons, positions and mean ablation, against hooks on Transformers."""

import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support.checkpoints import random_ids, reference
from support.hooks import hooked, logits_with, values_at

import unembed
from unembed.backends.edits import BatchedEdit, Edit

IDS = random_ids(25)  # longer than the families' windows
OTHER = random_ids(25, seed=1)


def close(found, expected):
    np.testing.assert_allclose(found, expected, atol=1e-3, rtol=0)


def new_sites(model):
    """Name sites of each kind in a block that has them."""
    block = next(iter(model.backend.spec.attentions))
    sites = [f"{block}.{part}" for part in ("v", "4.q", "4.k", "4.v", "2.v@3", "1@-1")] + ["embed@2", "0@7"]
    return sites + (["0.neurons", "0.n17", "0.n5@-2"] if "0.neurons" in model.backend.sites else [])


def test_each_new_site_is_read_zeroed_steered_and_replaced(ours, theirs):
    sites = new_sites(ours)
    found = ours.inspect(OTHER, positions="all", sites=sites, top=1).sites
    for site, other in values_at(theirs, OTHER, sites).items():
        close(found[site], other)
        cases = [
            ({"ablate": site}, torch.zeros_like),
            ({"steer": {site: other[-1]}}, lambda x, other=other: x + other[-1]),
            ({"replace": {site: other}}, lambda x, other=other: other),
        ]
        for settings, change in cases:
            close(ours.inspect(IDS, logits=True, **settings).logits[0], logits_with(theirs, IDS, {site: change})[-1])


def test_mean_ablation_takes_the_mean_of_every_token_or_of_one_position(ours, theirs):
    prompts = [OTHER, OTHER[4:9], OTHER[1:3]]
    for site in ["0.mlp", "1.2", "0.mlp@3", "0@-1"]:
        reaching = prompts[:2] if site.endswith("@3") else prompts
        mean = torch.cat([values_at(theirs, ids, [site])[site] for ids in reaching]).mean(0)
        result = ours.inspect(IDS, logits=True, ablate=site, mean_from=prompts)
        close(result.logits[0], logits_with(theirs, IDS, {site: lambda x, mean=mean: mean.expand_as(x)})[-1])
        assert (result.interventions, result.mean_from) == ([f"mean-ablate {site}"], 3)


def test_a_position_is_the_prompts_in_generating_and_scoring(model, tiny):
    theirs = reference(tiny)
    mean = values_at(theirs, OTHER, ["0.mlp@-1"])["0.mlp@-1"]
    settings = {"ablate": "0.mlp@-1", "mean_from": [OTHER]}
    result = model.generate(IDS, max_tokens=6, ignore_eos=True, seed=1, **settings)
    ids = IDS + [token.id for token in result.tokens]
    with hooked(theirs, {"0.mlp@24": lambda x: mean}):
        expected = theirs(torch.tensor([ids])).logits[0].log_softmax(-1)[range(24, 30), ids[25:]]
    close([token.logprob for token in result.tokens], expected)
    close([token.logprob for token in model.score(ids[25:], context=IDS, bos=False, **settings).tokens], expected)
    within_text = model.score(ids[25:], context=IDS, bos=False, ablate="0@27").tokens
    assert [token.logprob != token.logprob_before for token in within_text] == [False] * 3 + [True] * 3


def test_a_position_takes_its_own_row_and_is_read_whatever_positions_are_reported(model):
    rows = model.inspect(OTHER, positions="all", sites="0").sites["0"]
    at_four = model.inspect(OTHER, sites=["0@4", "L1H2.q@-1", "1.2.q"]).sites
    np.testing.assert_array_equal(at_four["0@4"], rows[4:5])
    np.testing.assert_array_equal(at_four["L1H2.q@-1"], at_four["1.2.q"])
    whole, single = (model.inspect(IDS, replace={"0@4": values}).positions for values in (rows, rows[4]))
    assert whole == single != model.inspect(IDS).positions


@pytest.mark.parametrize("site", ["0@3", "0@-1", "1.attn@3"])
def test_attribution_adds_up_with_an_edit_at_one_position(model, site):
    result = model.inspect(IDS, tokens=["a"], versus="b", explain=True, heads=True, ablate=site)
    close(math.fsum(part.logit for part in result.explanation.attributions[0].parts), result.logit_difference)
    close([each.rest for each in result.attention_shares], 0)


@given(st.integers(0, 6), st.integers(1, 4), st.integers(0, 8), st.integers(1, 5))
def test_an_edit_lands_on_its_own_positions_in_any_pass(first, count, start, rows):
    edit = Edit("0", np.arange(first, first + count)[:, None] + 1.0, first_position=first)
    batched = BatchedEdit.identity(rows + 4, 1)
    batched.include(edit, 2, range(start, start + rows))
    expected = [position + 1 if edit.reaches(position) else 0 for position in range(start, start + rows)]
    assert batched.shift[:, 0].tolist() == [0, 0, *expected, 0, 0]


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"ablate": "0.n83"}, "0.n0 to 0.n82"),
        ({"ablate": "0.6.k"}, "heads 0 to 5"),
        ({"ablate": "0@"}, "no site '0@'"),
        ({"ablate": "0@25"}, "0 to 24, or -25 to -1"),
        ({"sites": "0@-26"}, "no position -26"),
        ({"ablate": "0@9", "mean_from": [[5, 6]]}, "has a position 9"),
        ({"ablate": "0", "mean_from": "prompts.txt"}, "a list of prompts"),
        ({"ablate": "0", "mean_from": []}, "a list of prompts"),
    ],
)
def test_a_site_that_is_not_there_is_rejected(model, keywords, message):
    with pytest.raises(unembed.InputError, match=message):
        model.inspect(IDS, **keywords)


def test_a_position_is_rejected_where_positions_move(model):
    with pytest.raises(unembed.InputError, match="slide"):
        model.generate(IDS, ablate="0@1", slide=True)
    with pytest.raises(unembed.InputError, match="one `window`"):
        model.score(IDS, ablate="0@1", window=8)

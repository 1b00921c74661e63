"""The routing of a mixture of experts, and the site that holds it, against hooks on Transformers."""

import csv
import io

import numpy as np
import pytest
import torch
from support.checkpoints import GEMMA_EXPERTS, random_ids, reference, save_random
from support.hooks import blocks_of
from support.running import RUNTIMES, run, run_json

import unembed
from unembed.views.inspection import inspection_lines
from unembed.views.lines import length

IDS, OTHER = random_ids(9), random_ids(9, seed=1)


@pytest.fixture(scope="module", params=["granitemoe", "gemma4_text", pytest.param("lfm2_moe", marks=pytest.mark.large)])
def theirs(request, tmp_path_factory):
    changes = GEMMA_EXPERTS if request.param == "gemma4_text" else {}
    return reference(save_random(tmp_path_factory.mktemp("routing"), request.param, **changes))


@pytest.fixture(scope="module", params=RUNTIMES)
def ours(request, theirs):
    return unembed.load(theirs.name_or_path, **request.param)


def run_theirs(model, ids, change=None):
    """Return the last logits, and each block's expert ids and weights. `change` maps block 1's to new ones."""
    seen = {}

    def hook(block, x, chosen, weights):
        seen[block] = change(chosen, weights) if change and block == 1 else (chosen, weights)
        return x, *seen[block]

    handles = [
        module.register_forward_pre_hook(lambda _, inputs, block=block: hook(block, *inputs))
        for block, layer in enumerate(blocks_of(model))
        for name, module in layer.named_modules()
        if name.split(".")[-1] == "experts"
    ]
    logits = model(torch.tensor([ids])).logits[0, -1]
    for handle in handles:
        handle.remove()
    return logits, seen


def test_the_routing_is_what_transformers_routers_choose(ours, theirs):
    _, seen = run_theirs(theirs, IDS)
    records = ours.inspect(IDS, experts=True, positions="all").experts
    assert [(each.layer, each.position) for each in records] == [(block, i) for block in seen for i in range(len(IDS))]
    for each in records:
        ids, weights = (part[each.position] for part in seen[each.layer])
        order = weights.argsort(descending=True)
        assert each.ids == ids[order].tolist()
        np.testing.assert_allclose(each.weights, weights[order], atol=1e-4)
    assert [(each.position, each.ids) for each in ours.inspect(IDS, experts=True).experts] == [
        (8, each.ids) for each in records if each.position == 8
    ]


def test_the_site_is_ablated_and_replaced(ours, theirs):
    def assert_same(change, **intervention):
        result = ours.inspect(IDS, logits=True, experts=True, **intervention)
        expected, _ = run_theirs(theirs, IDS, change)
        assert (expected - run_theirs(theirs, IDS)[0]).abs().max() > 0.01
        np.testing.assert_allclose(result.logits[0], expected, atol=1e-3, rtol=0)
        return next(each for each in result.experts if each.layer == 1)

    assert assert_same(lambda ids, weights: (ids, weights * 0), ablate="1.experts").ids == []

    patch = ours.inspect(OTHER, sites="1.experts", positions="all").sites["1.experts"]
    other = run_theirs(theirs, OTHER)[1][1]
    assert_same(lambda ids, weights: other, replace={"1.experts": patch})

    # Three experts run for each token, so of these four weights the smallest is left out.
    forced = torch.tensor([[5, 0, 2]] * 9), torch.tensor([[0.9, -0.5, 0.25]] * 9)
    assert assert_same(lambda *_: forced, replace={"1.experts": [-0.5, 0, 0.25, 0, 0.1, 0.9, 0]}).ids == [5, 0, 2]


def test_the_explanation_adds_up_and_the_lens_ends_at_the_output(ours):
    result = ours.inspect(IDS, explain=True, layers=True, why=True)
    [split] = result.explanation.attributions
    assert sum(part.logit for part in split.parts) == pytest.approx(split.logit, abs=1e-3)
    [position] = result.positions
    assert position.layers[-1].top_logprobs[0].logprob == pytest.approx(position.top_logprobs[0].logprob, abs=1e-4)
    assert bool(result.why.neurons) == any(site.endswith(".neurons") for site in ours.backend.sites)


@pytest.fixture(scope="module")
def olmoe(tmp_path_factory):
    return unembed.load(save_random(tmp_path_factory.mktemp("olmoe"), "olmoe"))


def test_json_and_csv_have_the_routing(olmoe):
    expected = olmoe.inspect("The cat", experts=True, positions="all").experts
    arguments = "inspect-logits", "The cat", "-m", olmoe.checkpoint.folder, "--experts", "--positions", "all"
    found = run_json(*arguments)["experts"]
    assert found == [each.to_dict() for each in expected]
    assert list(found[0]) == ["layer", "position", "ids", "weights"]
    rows = list(csv.DictReader(io.StringIO(run(*arguments, "--format", "csv").out)))
    assert [(int(row["layer"]), int(row["position"]), int(row["expert"])) for row in rows] == [
        (each.layer, each.position, expert) for each in expected for expert in each.ids
    ]


@pytest.mark.parametrize("width", [30, 80])
def test_the_view_names_the_experts_and_fits_the_screen(olmoe, width):
    result = olmoe.inspect("The cat sat on the mat", experts=True, positions="all", ablate="0.experts")
    lines = inspection_lines(result, width)
    *_, ablated, last, _ = ("".join(text for text, _ in line).split() for line in lines)
    assert ablated == ["0", "none"]
    assert last[:3] == ["1", str(result.experts[-1].ids[0]), f"{result.experts[-1].weights[0]:.0%}"]
    assert max(length(line) for line in lines[-6:-1]) <= width


def test_a_model_without_experts_says_so(model):
    with pytest.raises(unembed.InputError, match="has no experts"):
        model.inspect("The cat", experts=True)

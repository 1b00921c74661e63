"""Sweeps of tokens, positions, neurons and paths, and `why`, against hooks on Transformers."""

import numpy as np
import pytest
import torch
from support.checkpoints import random_ids, reference
from support.hooks import blocks_of, logits_with, values_at

import unembed
from unembed.interpret.sweeps import SWEEPS
from unembed.interpret.sweeps.neurons import NeuronSweep
from unembed.interpret.sweeps.sweep import Sweep, SweepInputs, SweptSite
from unembed.settings.call import Settings

IDS = random_ids(6)
OTHER = [*IDS[:2], *random_ids(3, seed=1), IDS[-1]]  # A patch from it leaves the first two positions as they are.
PAIR = {"tokens": ["a"], "versus": "b"}


def close(found, expected):
    np.testing.assert_allclose(found, expected, atol=1e-3, rtol=0)


def measured(theirs, target, changes=None, ids=IDS):
    """Return the logit difference and the target token's log-probability."""
    logits = logits_with(theirs, ids, changes)[-1]
    return np.array([logits[target.id] - logits[target.versus_id], logits.log_softmax(0)[target.id]])


def set_to(values):
    return {site: lambda x, value=value: value.expand_as(x) for site, value in values.items()}


def changes(effects):
    return [(each.change, each.logprob_change) for each in effects]


@pytest.mark.parametrize(("kind", "part"), [("tokens", None), ("positions", None), ("positions", "mlp")])
def test_each_position_is_zeroed_and_patched(ours, theirs, kind, part):
    zeroed = ours.inspect(IDS, **PAIR, sweep=kind, sweep_site=part)
    patched = ours.inspect(IDS, **PAIR, sweep=kind, sweep_site=part, patch_from=OTHER)
    layers = [None] if kind == "tokens" else range(len(blocks_of(theirs)))
    assert [(each.layer, each.position) for each in zeroed.sweep] == [(i, j) for i in layers for j in range(6)]
    target, sites = zeroed.followed, [each.site for each in zeroed.sweep]
    plain, values = measured(theirs, target), values_at(theirs, OTHER, sites)
    close(changes(zeroed.sweep), [measured(theirs, target, {site: torch.zeros_like}) - plain for site in sites])
    expected = np.array([measured(theirs, target, set_to({site: values[site]})) - plain for site in sites])
    close(changes(patched.sweep), expected)
    gap = (measured(theirs, target, ids=OTHER) - plain)[0]
    close([each.recovered * gap for each in patched.sweep], expected[:, 0])


def test_a_path_carries_only_what_reaches_the_receivers_past_the_other_heads(ours, theirs):
    last = len(blocks_of(theirs)) - 1
    attention = max(block for block, layer in ours.backend.spec.attentions.items() if layer.source is None)
    for to in ([f"{attention}.1.q", f"{attention}.4.v@3"], ["0.mlp", f"{last}.mlp"], [str(last)]):
        result = ours.inspect(IDS, **PAIR, sweep="heads", patch_from=OTHER, to=to)
        plain = measured(theirs, result.followed)
        for each in result.sweep[::3]:
            held = values_at(theirs, IDS, [f"{block}.attn" for block in range(each.layer + 1, last + 1)])
            sent = values_at(theirs, OTHER, [each.site])
            received = values_at(theirs, IDS, to, set_to(held | sent))
            close(changes([each])[0], measured(theirs, result.followed, set_to(received)) - plain)
    assert all(each.change for each in result.sweep)


def test_a_neuron_sweep_reports_real_runs_with_the_largest_first(ours, theirs):
    if "0.neurons" not in ours.backend.sites:
        with pytest.raises(unembed.InputError, match="no neurons"):
            ours.inspect(IDS, sweep="neurons")
        return
    result = ours.inspect(IDS, **PAIR, sweep="neurons")
    sizes = [abs(each.change) for each in result.sweep]
    assert sizes == sorted(sizes, reverse=True)
    plain = measured(theirs, result.followed)
    for each in result.sweep[:4]:
        assert each.site == f"{each.layer}.n{each.neuron}"
        close(changes([each])[0], measured(theirs, result.followed, {each.site: torch.zeros_like}) - plain)


@pytest.mark.parametrize("keywords", [PAIR, {"tokens": ["a"]}, PAIR | {"patch_from": OTHER}])
def test_a_third_of_the_neurons_as_candidates_holds_the_ten_that_matter_most(model, keywords):
    result = model.inspect(IDS, sweep="neurons", **keywords)  # This model has so few that all are run.
    inputs = SweepInputs(model, Settings(), IDS, source=keywords.get("patch_from"))
    found = model.engine.run(NeuronSweep(inputs, candidates=55).run(result.followed, None)).effects
    assert len({each.site for each in found[:10]} & {each.site for each in result.sweep[:10]}) >= 9


def test_gradients_are_those_of_transformers(ours, theirs):
    shift = torch.zeros(6, 72, requires_grad=True)
    with torch.autograd.graph.allow_mutation_on_saved_tensors():
        logits_with(theirs, IDS, {"0.attn": lambda x: x + shift, "1.2": torch.zeros_like})[-1, 7].backward()
    edits = ours.intervener.edits(Settings(ablate=("1.2",)), 6)
    close(ours.gradients.at(["0.attn"], IDS, edits, lambda logits: logits[7])["0.attn"], shift.grad)


def test_causal_tracing_restores_each_site_under_the_same_samples_of_noise(model, tiny):
    theirs = reference(tiny)
    result = model.inspect("The cat sat on", **PAIR, sweep="positions", noise=True, subject="at s", seed=3)
    ids, target, noise = result.prompt_ids, result.followed, result.noise
    assert "".join(result.prompt_tokens[position] for position in noise.positions) == " cat sat"
    close(noise.std, 3 * theirs.get_input_embeddings().weight[ids][noise.positions].std(correction=0))
    samples = torch.zeros(10, len(ids), 72)
    drawn = np.random.default_rng(3).normal(scale=noise.std, size=(10, len(noise.positions), 72))
    samples[:, noise.positions] = torch.tensor(drawn).float()

    def noisy(restored):
        runs = [measured(theirs, target, {"embed": lambda x, s=s: x + s} | set_to(restored), ids) for s in samples]
        return np.mean(runs, axis=0)

    corrupted = noisy({})
    close(noise.logit, corrupted[0])
    clean = values_at(theirs, ids, [each.site for each in result.sweep])
    close(changes(result.sweep), [noisy({site: clean[site]}) - corrupted for site in [e.site for e in result.sweep]])
    close(result.sweep[-1].recovered, 1)


def test_a_lone_tokens_share_goes_by_its_log_probability(model):
    result = model.inspect(IDS, tokens=["a"], sweep="blocks", patch_from=OTHER)
    gap = model.inspect(OTHER, tokens=["a"]).named[0].logprob - result.named[0].logprob
    close([each.recovered * gap for each in result.sweep], [each.logprob_change for each in result.sweep])
    assert {each.recovered for each in model.inspect(IDS, sweep="blocks", patch_from=IDS).sweep} == {None}


@pytest.mark.parametrize(
    ("kind", "length"), [("heads", 300), ("tokens", 35), ("positions", 35), ("neurons", 6), ("blocks", 300)]
)
def test_a_sweep_gives_exactly_what_ablating_each_site_gives(model, kind, length):
    ids = random_ids(length)
    shared = PAIR | {"mean_from": [random_ids(40, seed=2), OTHER], "steer": {"0@2": np.ones(72)}, "top": 1}
    result = model.inspect(ids, sweep=kind, **shared)
    for each in [each for each in result.sweep if each.site != "0@2"][::3]:
        ablated = model.inspect(ids, ablate=each.site, **shared)
        assert each.change == ablated.logit_difference - result.logit_difference


def test_a_rerun_skips_the_blocks_and_positions_before_its_change(model, monkeypatch):
    passes, forward = [], model.backend._forward_short

    def counted(feeds, sites, edits, shortcut):
        passes.append((sum(len(feed.tokens) for feed in feeds), *shortcut))
        return forward(feeds, sites, edits, shortcut)

    monkeypatch.setattr(model.backend, "_forward_short", counted)
    model.inspect(IDS, sweep="heads", patch_from=OTHER)
    assert passes == [(6 * 4, 0, ["0.heads"]), (6 * 4, 1, ["1.heads"])]


def test_a_kind_of_sweep_needs_only_its_list_of_sites(model, monkeypatch):
    class MlpSweep(Sweep):
        def sites(self):
            return [SweptSite("0.mlp", 0), SweptSite("1.mlp", 1)]

    monkeypatch.setitem(SWEEPS, "mlps", MlpSweep)
    result = model.inspect(IDS, sweep="mlps")
    assert result.rows() == [row for row in model.inspect(IDS, sweep="blocks").rows() if "mlp" in row["site"]]
    assert "Ablation sweep" in result._repr_html_()


def test_why_gives_the_predictions_without_what_matters_most(model, tiny):
    theirs, progress = reference(tiny), []
    result = model.inspect(IDS, why=True, progress=lambda done, total: progress.append(done / total))
    why, token = result.why, result.followed.id
    assert progress == sorted(progress) and progress[-1] == 1
    assert [each.position for each in why.tokens] == list(range(6))
    heads = sorted(model.inspect(IDS, sweep="heads").sweep, key=lambda each: each.logprob_change)
    assert [each.site for each in why.heads] == [each.site for each in heads[:3]]
    assert why.together.sites == [each.site for each in why.heads + why.neurons] and len(why.neurons) == 3
    cases = [([each.site], each) for each in why.tokens + why.heads + why.neurons]
    for sites, found in [*cases, (why.together.sites, why.together)]:
        probs = logits_with(theirs, IDS, dict.fromkeys(sites, torch.zeros_like))[-1].softmax(0)
        close([found.prob, found.top.prob, found.top.id], [probs[token], probs.max(), probs.argmax()])


@pytest.mark.parametrize("keywords", [PAIR, {"tokens": ["a"]}])
def test_why_finds_the_heads_that_matter_most_in_a_long_prompt_without_running_all(model, monkeypatch, keywords):
    monkeypatch.setattr("unembed.interpret.why._FEWEST_HEADS", 8)
    monkeypatch.setattr("unembed.interpret.why._SMALL_MODEL_HEADS", 8)
    ids, totals = random_ids(20), []
    why = model.inspect(ids, why=True, progress=lambda done, total: totals.append(total), **keywords).why
    result = model.inspect(ids, sweep="heads", **keywords)
    assert len(result.sweep) == 12 and totals[-1] == 20 + 8 + 64
    costliest = sorted(result.sweep, key=result.followed.effect)[:3]
    assert [(each.site, each.change) for each in why.heads] == [(each.site, each.change) for each in costliest]


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"sweep": "edges"}, "one of heads, blocks, tokens"),
        ({"sweep": "heads", "noise": True}, "needs `sweep` positions"),
        ({"sweep": "positions", "sweep_site": "q"}, "one of attn, mlp"),
        ({"sweep": "positions", "noise": True, "patch_from": OTHER}, "only one"),
        ({"sweep": "positions", "subject": "cat"}, "add `noise`"),
        ({"sweep": "positions", "noise": True, "subject": "zebra"}, "doesn't contain"),
        ({"sweep": "positions", "noise": True, "subject": " "}, "doesn't contain"),
        ({"sweep": "blocks", "to": "1"}, "needs `sweep` heads"),
        ({"sweep": "heads", "to": "embed"}, "before every head"),
        ({"sweep": "heads", "to": "1@6"}, "no position 6"),
        ({"sweep": "heads", "patch_from": OTHER, "mean_from": [OTHER]}, "no use for `mean_from`"),
        ({"why": True, "positions": "all"}, "only the last position"),
    ],
)
def test_an_experiment_that_cannot_be_run_is_rejected(model, keywords, message):
    with pytest.raises(unembed.InputError, match=message):
        model.inspect(IDS, **keywords)

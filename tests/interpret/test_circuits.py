"""Heads, attention, interventions and sweeps in every family, against hooks on Transformers."""

import math

import numpy as np
import pytest
import torch
from support.checkpoints import FAMILIES, MIXTURES, random_ids, reference, save_random
from support.hooks import (
    blocks_of,
    final_norm,
    head_count,
    hooked,
    logits_with,
    post_norms_of,
    projection_of,
    values_at,
)
from support.running import RUNTIMES, always_speculate

import unembed

IDS = random_ids(40)  # longer than the families' windows
OTHER = random_ids(40, seed=1)
PAIR = {"tokens": ["a"], "versus": "b"}
CASES = [pytest.param(family, marks=pytest.mark.large if family in MIXTURES else ()) for family in FAMILIES]
SLOW_RUNTIMES = [pytest.param(*each.values, id=each.id, marks=pytest.mark.slow) for each in RUNTIMES[1:]]


@pytest.fixture(scope="module", params=CASES)
def theirs(request, tmp_path_factory):
    return reference(save_random(tmp_path_factory.mktemp(request.param), request.param))


@pytest.fixture(scope="module", params=[RUNTIMES[0], *SLOW_RUNTIMES])
def ours(request, theirs):
    return unembed.load(theirs.name_or_path, **request.param)


def close(found, expected):
    np.testing.assert_allclose(found, expected, atol=1e-3, rtol=0)


def logit_difference(logits, target):
    return float(logits[-1, target.id] - logits[-1, target.versus_id])


def test_attention_patterns(ours, theirs):
    patterns = theirs(torch.tensor([IDS]), output_attentions=True).attentions
    expected = torch.cat([each for each in patterns if each is not None]).flatten(0, 1)
    found = ours.inspect(IDS, attention="all").attention
    close([head.pattern for head in found], expected)
    assert [(head.layer, head.head) for head in ours.inspect(IDS, attention=["1.2", "1.2"]).attention] == [(1, 2)]


def test_sites_are_read(ours, theirs):
    sites = ["1.3", "0.attn", "1.mlp", "0"]
    found = ours.inspect(IDS, positions="all", sites=sites).sites
    for site, expected in values_at(theirs, IDS, sites).items():
        close(found[site], expected)


@pytest.mark.parametrize("site", ["1.4", "0.attn", "1.mlp", "0"])
def test_a_site_is_zeroed_steered_and_replaced(ours, theirs, site):
    other = values_at(theirs, OTHER, [site])[site]
    cases = [
        ({"ablate": site}, torch.zeros_like),
        ({"steer": {site: other[3].numpy()}}, lambda x: x + other[3]),
        ({"replace": {site: other}}, lambda x: other),
    ]
    plain = logits_with(theirs, IDS).softmax(-1)
    for settings, change in cases:
        result = ours.inspect(IDS, positions="all", logits=True, **settings)
        close(result.logits, logits_with(theirs, IDS, {site: change}))
        top = result.positions[-1].top_logprobs + result.positions[-1].displaced
        close([each.prob_before for each in top], plain[-1, [each.id for each in top]])
        assert set(plain[-1].topk(10).indices.tolist()) <= {each.id for each in top}


def as_linear(norm, x):
    """Return the norm without its bias, and with its divisor frozen at its value for x."""
    zero = norm(torch.zeros_like(x))
    is_centred = isinstance(norm, torch.nn.LayerNorm)
    centre = (lambda y: y - y.mean()) if is_centred else (lambda y: y)
    gain = (norm(x) - zero) / centre(x)
    return lambda y: centre(y) * gain


@pytest.mark.parametrize("versus", [None, "b"])
def test_head_attribution_is_each_heads_output_through_the_final_norm(ours, theirs, versus):
    result = ours.inspect(IDS, tokens=["a"], versus=versus, heads=True, explain=True)
    rows = theirs.get_output_embeddings().weight
    direction = rows[result.followed.id] - (rows[result.followed.versus_id] if versus else rows.mean(0))
    direction = direction / getattr(theirs.config, "logits_scaling", 1)
    blocks = blocks_of(theirs)
    last = str(len(blocks) - 1)
    values = values_at(theirs, IDS, [*(f"{each.layer}.{each.head}" for each in result.heads), last])
    final = as_linear(final_norm(theirs), values[last][-1])
    expected = []
    for number, block in enumerate(blocks):
        if not (count := head_count(theirs, block)):
            continue
        heads = torch.stack([values[f"{number}.{head}"][-1] for head in range(count)])
        project = projection_of(block)
        post_norm, _ = post_norms_of(block)
        post = as_linear(post_norm, project(heads.flatten())) if post_norm else lambda y: y
        scale = getattr(block, "residual_multiplier", 1)
        scale *= math.prod(float(getattr(later, "layer_scalar", 1)) for later in blocks[number:])
        for mask in torch.eye(count):
            output = project((heads * mask[:, None]).flatten()) - project(torch.zeros(heads.numel()))
            expected.append(float(final(post(output) * scale) @ direction))
    close([each.logit for each in result.heads], expected)

    [split] = result.explanation.attributions
    by_block = {part.block: part.logit for part in split.parts if part.name == "attention"}
    close([each.logit for each in result.attention_shares], [by_block[each.layer] for each in result.attention_shares])
    if projection_of(blocks[0]).bias is None:
        close([each.rest for each in result.attention_shares], 0)
    close(math.fsum(part.logit for part in split.parts), split.logit)
    if cap := result.explanation.logit_cap:
        uncapped = theirs.get_output_embeddings()(final_norm(theirs)(values[last][-1]))[None]
        plain = logit_difference(uncapped, result.followed) if versus else uncapped[0, result.followed.id]
        close(math.fsum(part.logit for part in split.parts if part.name != "cap"), plain)
        assert cap == theirs.config.final_logit_softcapping
    if versus:
        close([result.logit_difference, split.logit], logit_difference(logits_with(theirs, IDS), result.followed))


def test_attribution_still_adds_up_under_interventions(ours):
    vector = np.random.default_rng(0).normal(size=72)
    result = ours.inspect(IDS, **PAIR, heads=True, explain=True, ablate=["1.1", "0.attn"], steer={"0": vector})
    [split] = result.explanation.attributions
    close(math.fsum(part.logit for part in split.parts), result.logit_difference)
    assert [part.block for part in split.parts if part.name == "intervention"] == [0]
    assert all((each.logit == 0) == (each.layer == 0 or (each.layer, each.head) == (1, 1)) for each in result.heads)
    erased = ours.inspect(IDS, **PAIR, heads=True, explain=True, replace={"0": vector})
    assert all((each.logit == 0) == (each.layer == 0) for each in erased.heads)
    close(math.fsum(part.logit for part in erased.explanation.attributions[0].parts), erased.logit_difference)
    close(result.logit_difference_before, ours.inspect(IDS, **PAIR).logit_difference)


@pytest.mark.parametrize("kind", ["heads", "blocks"])
@pytest.mark.parametrize("other", [None, OTHER], ids=["zeroed", "patched"])
def test_ablation_and_activation_patching(ours, theirs, kind, other):
    result = ours.inspect(IDS, **PAIR, sweep=kind, patch_from=other)
    plain = logits_with(theirs, IDS)
    values = values_at(theirs, OTHER, [each.site for each in result.sweep])
    assert len(values) == sum(head_count(theirs, block) if kind == "heads" else 2 for block in blocks_of(theirs))
    for each in result.sweep:
        value = values[each.site] if other else torch.zeros_like(values[each.site])
        logits = logits_with(theirs, IDS, {each.site: lambda x, value=value: value})
        close(each.change, logit_difference(logits, result.followed) - logit_difference(plain, result.followed))
        close(each.logprob_change, (logits.log_softmax(-1) - plain.log_softmax(-1))[-1, result.followed.id])
    if other:
        close(result.patch_from.logit, logit_difference(logits_with(theirs, OTHER), result.followed))


def test_generating_scoring_and_exploring_under_an_intervention(ours, theirs):
    with hooked(theirs, {"1.2": torch.zeros_like}):
        result = ours.generate(IDS, ablate="1.2", max_tokens=12, ignore_eos=True, seed=1)
        ids = IDS + [token.id for token in result.tokens]
        after = theirs(torch.tensor([ids])).logits[0].log_softmax(-1)[range(39, 51), ids[40:]]
    before = logits_with(theirs, ids).log_softmax(-1)[range(39, 51), ids[40:]]
    close([token.logprob for token in result.tokens], after)
    score = ours.score(ids[40:], context=IDS, ablate="1.2")
    close([(token.logprob, token.logprob_before) for token in score.tokens], torch.stack([after, before], 1))
    tree = ours.explore(IDS, ablate="1.2")
    [first] = [each for each in tree.candidates(331) if each.id == ids[40]]
    close([first.logprob, math.log(first.prob_before)], [after[0], before[0]])


def test_embeddings_are_the_stored_matrices(ours, theirs):
    np.testing.assert_array_equal(ours.embeddings(), theirs.get_input_embeddings().weight)
    np.testing.assert_array_equal(ours.embeddings("output"), theirs.get_output_embeddings().weight)
    if hasattr(theirs.base_model, "wpe"):
        np.testing.assert_array_equal(ours.embeddings("positions"), theirs.base_model.wpe.weight)


def test_an_intervention_reaches_no_other_row_and_no_later_call(model, monkeypatch):
    steady = {"max_tokens": 20, "seed": 3, "ignore_eos": True}
    vector = np.linspace(-2, 2, 72)
    settings = [{}, {"ablate": ["0.1"]}, {"steer": {"0": vector}}, {"steer": {"0": -vector}}, {"ablate": "1.mlp"}, {}]
    alone = []
    for each in settings:
        model.engine.cache.clear()
        alone.append(model.generate(IDS, speculate=False, **steady | each).tokens)
    together = model.generate_batch([{"ids": IDS} | steady | each for each in settings])
    assert [result.tokens for result in together] == alone
    assert len({tokens[0].logprob for tokens in alone}) == 5
    always_speculate(monkeypatch)
    again = [model.generate(IDS, **steady | each) for each in settings]
    assert [result.tokens for result in again] == alone
    assert all(result.timings.drafted for result in again)


def test_changing_a_vector_afterwards_changes_nothing_under_way(model):
    vector = np.ones(72, np.float32)
    expected = model.generate(IDS, steer={"0": vector}, seed=1, max_tokens=5)
    stream = model.stream(IDS, steer={"0": vector}, seed=1, max_tokens=5)
    vector *= 9
    assert list(stream)[-1].tokens == expected.tokens
    assert model.generate(IDS, steer={"0": vector}, seed=1, max_tokens=5).tokens != expected.tokens


def test_rows_for_the_prompt_leave_later_positions_alone_across_passes(model):
    long = random_ids(330)
    own = model.inspect(long, positions="all", sites=["0"], top=1).sites
    steady = {"max_tokens": 8, "seed": 1, "ignore_eos": True}
    assert model.generate(long, replace=own, **steady).tokens == model.generate(long, **steady).tokens


def test_a_single_row_steers_everywhere_and_replaces_a_prompt_of_one_token(model):
    steady = {"max_tokens": 5, "seed": 1, "ignore_eos": True}
    own = model.inspect([5], sites="0").sites["0"]
    assert model.generate([5], replace={"0": own}, **steady).tokens == model.generate([5], **steady).tokens
    assert (
        model.generate([5], steer={"0": own}, **steady).tokens
        == model.generate([5], steer={"0": own[0]}, **steady).tokens
    )


def test_heads_of_a_model_with_fewer_positions_than_heads(tmp_path):
    model = unembed.load(save_random(tmp_path, max_position_embeddings=4))
    close([each.rest for each in model.inspect([5, 6], heads=True).attention_shares], 0)


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"ablate": "2.0"}, "layers are 0 to 1, and their heads 0 to 5"),
        ({"ablate": 1.1}, "in a string"),
        ({"sites": ["0.nope"]}, "no site '0.nope'"),
        ({"steer": {"0.1": [1.0] * 72}}, "12 wide"),
        ({"steer": {"0": [math.nan] * 72}}, "within"),
        ({"replace": {"0": np.ones((39, 72))}}, "each of the prompt's 40 tokens"),
        ({"attention": "0.mlp"}, "a head from 0.0 to 1.5"),
        ({"sweep": "heads", "patch_from": OTHER[1:]}, "40 tokens and `patch_from` has 39"),
        ({"patch_from": OTHER}, "add `sweep`"),
        ({"tokens": ["a1"], "versus": "a2"}, "both start with the token 'a'"),
    ],
)
def test_what_cannot_be_done_is_rejected(model, keywords, message):
    with pytest.raises(unembed.InputError, match=message):
        model.inspect(IDS, **keywords)


@pytest.mark.slow
def test_gpt2s_published_circuits():
    gpt2 = unembed.load("gpt2")
    prompt = "When John and Mary went to the shops, John gave the bag to"
    result = gpt2.inspect(prompt, bos=True, tokens=[" Mary"], versus=" John", heads=True)
    assert result.logit_difference == pytest.approx(3.337, abs=1e-3)
    order = [f"{each.layer}.{each.head}" for each in sorted(result.heads, key=lambda each: each.logit)]
    assert order[-2:] == ["9.6", "9.9"]
    assert order[:3] == ["10.7", "11.1", "11.10"]  # on this prompt, in TransformerLens too

    heads = gpt2.inspect(random_ids(30, below=20_000) * 2, bos=True, attention="all").attention
    strongest = sorted(heads, key=lambda head: head.induction)[-5:]
    assert {f"{each.layer}.{each.head}" for each in strongest} == {"5.1", "5.5", "6.9", "7.2", "7.10"}

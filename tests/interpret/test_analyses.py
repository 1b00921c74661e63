"""Every analysis against a computation on Transformers' float32 outputs."""

import math
import re

import numpy as np
import pytest
import torch
from support.checkpoints import reference, reference_logprobs, save_random
from support.hooks import final_norm
from support.running import RUNTIMES

import unembed

PROMPT = "The cat sat on the mat. 12 or"


@pytest.fixture(scope="module", params=["gpt2", "gemma3_text", "gpt_neox", "olmo2", "real"])
def theirs(request, tmp_path_factory):
    if request.param == "real":
        return reference(unembed.Model("smollm2").checkpoint.folder)
    return reference(save_random(tmp_path_factory.mktemp(request.param), request.param))


@pytest.fixture(scope="module", params=RUNTIMES)
def ours(request, theirs):
    return unembed.load(theirs.name_or_path, **request.param)


def assert_close(found, logprobs):
    np.testing.assert_allclose(
        [each.logprob for each in found], logprobs[[each.id for each in found]], atol=1e-3, rtol=0
    )


def test_every_position(ours, theirs):
    result = ours.inspect(PROMPT, positions="all")
    expected = reference_logprobs(theirs, result.prompt_ids)
    for position, row, following in zip(result.positions, expected, [*result.prompt_ids[1:], None], strict=True):
        assert_close(position.top_logprobs, row)
        assert position.top_logprobs[0].id == row.argmax()
        assert position.entropy == pytest.approx(-(np.exp(row) * row).sum(), abs=1e-3)
        if following is not None:
            assert_close([position.next], row)
            assert position.next.id == following
            assert (row > row[following] + 1e-4).sum() < position.next.rank <= (row > row[following] - 1e-4).sum()
    assert result.positions[-1].next is None


def test_the_logit_lens_applies_the_final_norm_afresh_and_ends_at_the_real_output(ours, theirs):
    result = ours.inspect(PROMPT, positions="all", layers=True, tokens=[" mat"])
    states = theirs(torch.tensor([result.prompt_ids]), output_hidden_states=True).hidden_states
    normed = [*map(final_norm(theirs), states[:-1]), states[-1]]  # Transformers has normed the last already
    expected = theirs.get_output_embeddings()(torch.cat(normed)).log_softmax(-1).numpy()
    for position in result.positions:
        assert [view.layer for view in position.layers] == [None, *range(len(states) - 1)]
        for view, logprobs in zip(position.layers, expected, strict=True):
            assert_close(view.top_logprobs + view.named, logprobs[position.position])
        assert position.layers[-1].top_logprobs == position.top_logprobs
    plain = ours.inspect(PROMPT).positions[0].top_logprobs
    assert [each.logprob for each in position.top_logprobs] == pytest.approx([each.logprob for each in plain], abs=1e-4)


def test_the_explanation_adds_up(ours, theirs):
    result = ours.inspect(PROMPT, explain=True, tokens=[" mat"])
    found, outputs = result.explanation, theirs(torch.tensor([result.prompt_ids]), output_hidden_states=True)
    np.testing.assert_allclose(found.hidden, outputs.hidden_states[-1][0, -1], atol=1e-3)
    assert found.tied == theirs.config.tie_word_embeddings
    assert found.input_token.id == result.prompt_ids[-1]
    for product in [*found.products, found.input_token]:
        assert found.hidden_norm * product.embedding_norm * product.cosine == pytest.approx(product.logit, abs=1e-3)
        assert product.exp / found.exp_sum == pytest.approx(
            outputs.logits[0, -1].softmax(0)[product.id].item(), rel=1e-3
        )
    [split] = found.attributions
    assert split.token == " mat"
    assert sum(part.logit for part in split.parts) == pytest.approx(outputs.logits[0, -1, split.id].item(), abs=1e-3)


def test_direct_logit_attribution_matches_each_layers_output(model):
    theirs, outputs = reference(model.checkpoint.folder), []
    body = theirs.model
    for module in [body.embed_tokens, *(part for block in body.layers for part in (block.self_attn.o_proj, block.mlp))]:
        module.register_forward_hook(lambda _, inputs, output: outputs.append(output[0, -1]))
    result = model.inspect(PROMPT, explain=True)
    theirs(torch.tensor([result.prompt_ids]))
    [split], parts = result.explanation.attributions, torch.stack(outputs)
    logits = parts * body.norm.weight @ theirs.lm_head.weight.T / parts.sum(0).square().mean().sqrt()
    expected = [*(logits[:, split.id] - logits.mean(1)), logits.sum(0).mean()]
    assert split.parts[-1].name == "shift"
    assert [(part.name, part.layer) for part in split.parts[:3]] == [("embedding", None), ("attention", 0), ("mlp", 0)]
    np.testing.assert_allclose([part.logit for part in split.parts], expected, atol=1e-3)


def test_named_text_of_several_tokens_is_a_chain(ours, theirs):
    result = ours.inspect(PROMPT, tokens=[" zqxjy"])
    [named], start = result.named, len(result.prompt_ids) - 1
    ids = [piece.id for piece in named.pieces]
    expected = reference_logprobs(theirs, result.prompt_ids + ids)
    assert len(ids) > 1
    assert named.logprob == pytest.approx(sum(expected[start + i, token] for i, token in enumerate(ids)), abs=1e-3)


def test_a_short_text_is_scored_from_the_start(ours, theirs):
    result = ours.score(PROMPT)
    ids = torch.tensor([[theirs.config.bos_token_id, *(token.id for token in result.tokens)]])
    loss = float(theirs(ids, labels=ids).loss)
    assert b"".join(token.bytes for token in result.tokens) == PROMPT.encode()
    assert result.logprob == pytest.approx(-loss * len(result.tokens), abs=1e-3)
    assert result.perplexity == pytest.approx(math.exp(loss), rel=1e-3)
    assert result.bits_per_byte == pytest.approx(loss * len(result.tokens) / math.log(2) / len(PROMPT), abs=1e-3)


def test_inspection_applies_only_the_settings_named(model):
    result = model.inspect(PROMPT, top=0, temperature=1.5)
    top = [each for each in result.positions[0].top_logprobs if each.id < model.tokenizer.size]
    expected = torch.tensor([each.logit for each in top]).div(1.5).softmax(0)
    np.testing.assert_allclose([each.sample_prob for each in top], expected, atol=1e-6)
    assert result.sampler == {"temperature": 1.5}
    assert model.inspect(PROMPT, seed=1).sampler is None


def test_inspecting_and_exploring_apply_a_constraint_or_reject_a_setting(model):
    top = model.inspect(PROMPT, top=0, regex="[0-9]+").positions[0].top_logprobs
    assert {each.token for each in top if each.cut_by is None} == {*"0123456789", "12"}
    tree = model.explore(PROMPT, regex="[0-9]{40}", seed=0)
    assert any(each.token.isdigit() for each in tree.candidates(3))
    with pytest.raises(unembed.InputError, match="doesn't allow"):
        tree.write("x")
    while tree.sample():
        pass
    assert re.fullmatch("[0-9]{40}", tree.text)
    assert {each.cut_by for each in tree.candidates(3)} <= {"constraint", "padding"}
    while tree.text:
        tree.back()
    tree.write("7")
    for call in (model.inspect, model.explore):
        with pytest.raises(unembed.InputError, match="doesn't apply"):
            call(PROMPT, stop=["."])


def test_the_raw_residual_stream_comes_beside_the_normed_one(ours, theirs):
    result = ours.inspect(PROMPT, positions="all", layers=True)
    states = torch.cat(theirs(torch.tensor([result.prompt_ids]), output_hidden_states=True).hidden_states[:-1])
    np.testing.assert_allclose(result.residual[:, :-1], states.transpose(0, 1), rtol=1e-3, atol=1e-2)
    np.testing.assert_allclose(result.layer_hidden, final_norm(theirs)(torch.tensor(result.residual)), atol=1e-3)


def test_the_parts_add_up_in_int8_too(tiny):
    [split] = unembed.load(tiny, quantize="int8").inspect(PROMPT, explain=True).explanation.attributions
    assert sum(part.logit for part in split.parts) == pytest.approx(split.logit)
    assert 0 < abs(split.parts[-1].logit) < 0.1

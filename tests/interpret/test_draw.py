"""An inspection shows what the sampler keeps and draws, and can name a token by its id."""

import numpy as np
import pytest

from unembed.errors import InputError

PROMPT = "The cat sat on the"


@pytest.mark.parametrize("seed", range(8))
@pytest.mark.parametrize("settings", [{"top_k": 30, "top_p": 0.9}, {"top_k": 0, "top_p": 1, "repeat_penalty": 1.3}])
def test_the_draw_is_won_by_the_token_that_generating_gives(model, settings, seed):
    settings = settings | {"temperature": 1.2, "seed": seed}
    written = model.generate(PROMPT, max_tokens=1, **settings).tokens[0]
    draw = model.inspect(PROMPT, **settings).positions[-1].draw
    assert (draw[0].id, draw[0].sample_logprob) == (written.id, pytest.approx(written.sample_logprob))
    assert [each.score for each in draw] == sorted((each.sample_logprob + each.noise for each in draw), reverse=True)


def test_each_filter_says_how_many_tokens_it_leaves(model):
    position = model.inspect(PROMPT, top=0, top_k=30, top_p=0.5).positions[-1]
    cuts = [each.cut_by for each in position.top_logprobs]
    assert position.kept == {"top-k": 30, "top-p": cuts.count(None)}
    assert 0 < cuts.count("top-p") == 30 - position.kept["top-p"]
    assert position.draw is None


def test_a_token_named_by_its_id_is_explained_with_its_row_of_the_embedding(model):
    result = model.inspect(PROMPT, tokens=[200], explain=True)
    [product] = [each for each in result.explanation.products if each.id == 200]
    assert result.followed.id == result.named[0].pieces[0].id == 200
    assert np.dot(product.embedding, result.explanation.hidden) == pytest.approx(product.logit, abs=1e-4)


@pytest.mark.parametrize("token", [-1, 10**9, True, 1.5, ""])
def test_what_is_neither_a_text_nor_an_id_is_refused(model, token):
    with pytest.raises(InputError, match="token"):
        model.inspect(PROMPT, tokens=[token])

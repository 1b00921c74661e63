"""A token's nearest neighbours in the output embedding."""

import numpy as np
import pytest
import torch
from support.checkpoints import (
    reference,
    save_random,
)
from support.running import RUNTIMES

import unembed


@pytest.mark.parametrize("runtime", [*RUNTIMES, {"quantize": "int8"}])
def test_neighbours_are_by_the_cosine_of_output_rows(tmp_path, runtime):
    model = unembed.load(save_random(tmp_path, tie_word_embeddings=False), **runtime)
    rows = reference(tmp_path).lm_head.weight[: model.tokenizer.size]
    result = model.similar(70, top=5, context="The cat")
    cosines, ids = torch.cosine_similarity(rows, rows[70:71]).topk(6)
    assert [each.id for each in result.neighbors] == ids[1:].tolist()
    np.testing.assert_allclose([each.cosine for each in result.neighbors], cosines[1:], atol=1e-5)

    found = model.inspect("The cat", logits=True)
    assert [each.logit for each in result.neighbors] == found.logits[0, ids[1:]].tolist()
    moved = model.project(found.hidden + (rows[70] / rows[70].square().sum()).numpy()) - found.logits
    tolerance = 0.1 if "quantize" in runtime else 1e-3
    np.testing.assert_allclose([1, *(each.rise for each in result.neighbors)], moved[0, ids], atol=tolerance)


def test_similar_wants_one_token(smollm):
    assert smollm.similar(" cat").neighbors[0].token == " Cat"
    with pytest.raises(unembed.InputError, match="' elephant', with its space, is one"):
        smollm.similar("elephant")

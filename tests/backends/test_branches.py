"""A feed's branch has the very bits that its token would have at that position, and leaves nothing behind."""

import random

import numpy as np
import pytest
import torch
from support.checkpoints import random_ids, save_random

import unembed
from unembed.backends.base import Feed
from unembed.backends.cpu.layout import SEGMENT_TOKENS
from unembed.backends.edits import Edit
from unembed.backends.pages import PAGE_TOKENS, KVSequence

IDS = random_ids(SEGMENT_TOKENS + 20)


def hidden_after(backend, ids, edits):
    backend.forward([Feed(sequence := KVSequence(edits), ids)])
    return sequence.last_hidden.copy()


# Between them these have learned positions, a window, a soft cap, shared keys, several query tiles and experts.
@pytest.mark.parametrize("threads", [1, 3])  # Three threads split attention by segment.
@pytest.mark.parametrize("family", ["gpt2", "gemma2", "gemma3_text", "gemma4_text", "qwen3_moe"])
def test_a_branch_equals_its_token_at_that_position(tmp_path, family, threads):
    backend = unembed.load(save_random(tmp_path, family, torch.bfloat16), backend="kernels", threads=threads).backend
    choices = random.Random(0)
    by_position = Edit("embed", np.random.default_rng(0).normal(size=(len(IDS), backend.spec.width)))
    for start in (0, 17, PAGE_TOKENS - 3, 2 * PAGE_TOKENS - 11, *range(SEGMENT_TOKENS - 12, SEGMENT_TOKENS + 2, 3)):
        edits = choices.choice([(), (by_position,)])
        end = start + choices.randint(6, 13)
        branches = {position: choices.randrange(300) for position in choices.sample(range(start, end), 5)}
        sequence, other = KVSequence(edits), KVSequence()
        if start:
            backend.forward([Feed(sequence, IDS[:start])])
        neighbours = [Feed(other, IDS[:3])] * choices.randint(0, 1)
        backend.forward([Feed(sequence, IDS[start:end], branches=branches), *neighbours])

        for found, (position, token) in zip(sequence.branch_hidden, branches.items(), strict=True):
            assert np.array_equal(found, hidden_after(backend, [*IDS[:position], token], edits))
        assert not neighbours or np.array_equal(other.last_hidden, hidden_after(backend, IDS[:3], ()))
        assert sequence.tokens == IDS[:end]
        backend.forward([Feed(sequence, [IDS[end]])])
        assert np.array_equal(sequence.last_hidden, hidden_after(backend, IDS[: end + 1], edits))

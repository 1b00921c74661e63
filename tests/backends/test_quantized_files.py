"""Quantised GGUF files on the CPU kernels, against Transformers with the files' dequantised weights."""

import itertools
from typing import NamedTuple

import gguf
import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support.checkpoints import random_ids, reference, reference_logprobs, save_random
from support.gguf_files import converted
from support.random_blocks import HALVES, with_random_blocks
from support.running import always_speculate, assert_matches, logits_of, logprobs_of, projected

import unembed
from unembed.backends import cache
from unembed.backends.base import Feed
from unembed.backends.pages import KVSequence

IDS = random_ids(270)
SHORT_BLOCKS = ["Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q8_0", "IQ4_NL"]
PACKED = [*SHORT_BLOCKS, "Q2_K", "Q3_K", "Q4_K", "Q5_K", "Q6_K", "IQ4_XS"]
WIDE = {"hidden_size": 256, "intermediate_size": 256, "num_attention_heads": 4}
# The down projection's rows are too long to be unpacked at once on any CPU.
LLAMA = WIDE | {"intermediate_size": 1280, "tie_word_embeddings": False}


class Saved(NamedTuple):
    path: object
    reference: object


def in_turn(kinds):
    """Give each matrix but a router the next of these types."""
    kinds = itertools.cycle(kinds)
    return lambda name: None if "gate_inp" in name else next(kinds)


def save(folder, types, family="llama", **sizes):
    contents, theirs = with_random_blocks(save_random(folder / "model", family, **sizes), types)
    return Saved(contents.write(folder / "a.gguf"), theirs)


def load(saved, **options):
    return unembed.load(saved.path, backend="kernels", **options)


def assert_exact(saved):
    model = load(saved)
    assert_matches(model, IDS, reference_logprobs(saved.reference, IDS))
    return model


def prepared_copies():
    return {path for path in cache.location().glob("model-*") if not path.suffix}


@pytest.fixture(scope="module")
def mixed(tmp_path_factory):
    """A file that has every packed type, with different ones for queries, keys and values, and for gate and up."""
    return save(tmp_path_factory.mktemp("mixed"), in_turn(PACKED[::-1]), **LLAMA)


def test_a_file_with_every_packed_type_matches_its_dequantised_weights(mixed):
    assert_exact(mixed)


def test_embeddings_are_the_files_bit_for_bit(mixed):
    found = load(mixed).inspect(IDS, positions="all", sites="embed", top=1).sites["embed"]
    assert np.array_equal(found, mixed.reference.get_input_embeddings().weight[IDS].numpy())


@pytest.mark.large
@pytest.mark.parametrize("kind", PACKED)
def test_each_packed_type_is_exact_in_a_prepared_copy_of_about_the_files_size(tmp_path, fresh_cache, kind):
    width = 576 if kind in SHORT_BLOCKS else 768
    saved = save(tmp_path, lambda _: kind, hidden_size=width, intermediate_size=width, num_attention_heads=12)
    found = assert_exact(saved).inspect(IDS, positions="all", sites="embed", top=1).sites["embed"]
    assert np.array_equal(found, saved.reference.get_input_embeddings().weight[IDS].numpy())
    [copy] = prepared_copies()
    growth = 1.25 if kind == "Q2_K" else 1.1  # Q2_K's 4-bit factors take a byte each, which makes 100 bytes of 84.
    assert copy.stat().st_size < growth * saved.path.stat().st_size


@pytest.mark.large
@pytest.mark.parametrize("kind", ["Q8_0", "Q5_0"])
@torch.no_grad()
def test_a_real_models_first_token_is_well_within_the_tolerance(tmp_path, kind):
    """Its activations have outliers of tens of thousands, which the last block cancels."""
    folder, ggml_type = unembed.Model("smollm2").checkpoint.folder, gguf.GGMLQuantizationType[kind]
    contents, theirs = converted(folder), reference(folder)
    for name, values in contents.tensors.items():
        if values.ndim == 2:
            contents.blocks[name] = ggml_type, gguf.quantize(values, ggml_type)
    model = unembed.load(contents.write(tmp_path / "a.gguf"), backend="kernels")
    for weight in theirs.parameters():
        if weight.dim() == 2:
            weight.copy_(torch.from_numpy(gguf.dequantize(gguf.quantize(weight.numpy(), ggml_type), ggml_type)))
    errors = [
        np.abs(logprobs_of(model, [token]) - reference_logprobs(theirs, [token])).max()
        for token in range(100, 20_000, 400)
    ]
    assert max(errors) < 6e-4


def test_other_types_and_types_that_meet_inside_a_panel_are_exact_too(tmp_path):
    """The keys and the values have 24 rows each, and only the second block's share a type."""
    kinds = ["Q4_K", "Q4_K", "Q5_0", "Q6_K", "IQ2_XXS", "IQ3_S", "Q4_K", None, "Q5_K", "Q5_K", "Q5_K", "Q8_0"]
    assert_exact(save(tmp_path, in_turn(kinds), **WIDE | {"num_attention_heads": 64, "num_key_value_heads": 2}))


def test_experts_are_exact(tmp_path):
    assert_exact(save(tmp_path, in_turn(["Q4_K", "Q6_K", "Q5_0"]), "granitemoe", **WIDE))


@pytest.mark.large
def test_blocks_that_span_reordered_value_heads_are_exact(tmp_path):
    sizes = WIDE | {"head_dim": 64, "linear_key_head_dim": 32, "linear_value_head_dim": 128}
    assert_exact(save(tmp_path, in_turn(["Q4_K", "Q6_K"]), "qwen3_5_text", **sizes))


@pytest.fixture(scope="module", params=["none", "int8"])
def by_threads(request, mixed):
    models = {threads: load(mixed, threads=threads, quantize=request.param) for threads in (1, 2, 5)}
    return models, logits_of(models[1], IDS[:60])


@settings(max_examples=12)
@given(threads=st.sampled_from([1, 2, 5]), cuts=st.sets(st.integers(1, 59), max_size=9), batched=st.integers(0, 14))
def test_bits_do_not_depend_on_threads_chunks_or_batch(by_threads, threads, cuts, batched):
    models, expected = by_threads
    backend, sequence = models[threads].backend, KVSequence()
    for start, end in itertools.pairwise(sorted({0, *cuts, len(expected)})):
        others = [Feed(KVSequence(), random_ids(batched, start))] if batched else []
        backend.forward([*others, Feed(sequence, IDS[start:end])])
        assert np.array_equal(projected(backend, sequence.hidden(start)), expected[start:end])


def test_a_draft_model_changes_no_token_or_probability(mixed, tiny, monkeypatch):
    always_speculate(monkeypatch)
    for draft in (mixed.path, tiny):  # One is nearly always right, and the other wrong.
        model = load(mixed, draft=str(draft))
        drafted, plain = (
            model.generate("The cat", seed=1, max_tokens=30, ignore_eos=True, speculate=on) for on in (True, False)
        )
        assert drafted.timings.drafted > 0
        assert drafted.tokens == plain.tokens


def test_int8_rounds_activations_and_needs_no_copy_of_its_own(mixed):
    exact, copies = logprobs_of(load(mixed), IDS), prepared_copies()
    rounded = logprobs_of(load(mixed, quantize="int8"), IDS)
    assert 1e-3 < np.abs(rounded - exact).mean() < 0.05
    assert prepared_copies() == copies


def test_the_lens_and_attribution_read_the_files_weights(mixed):
    ids, theirs = IDS[:9], mixed.reference
    found = load(mixed).inspect(ids, layers=True, explain=True, heads=True)
    after_first = theirs(torch.tensor([ids]), output_hidden_states=True).hidden_states[1][0, -1]
    expected = theirs.lm_head(theirs.model.norm(after_first)).log_softmax(-1)
    [first] = [view for view in found.positions[-1].layers if view.layer == 0]
    assert [each.logprob for each in first.top_logprobs] == pytest.approx(
        expected[[each.id for each in first.top_logprobs]].tolist(), abs=1e-3
    )

    logit = theirs(torch.tensor([ids])).logits[0, -1, found.followed.id].item()
    assert sum(part.logit for part in found.explanation.attributions[0].parts) == pytest.approx(logit, abs=1e-3)
    product = found.explanation.products[0]
    assert product.embedding_norm == pytest.approx(theirs.lm_head.weight[product.id].norm().item(), rel=1e-5)
    on_torch = unembed.load(mixed.path, backend="torch").inspect(ids, heads=True)
    assert [head.logit for head in found.heads] == pytest.approx([head.logit for head in on_torch.heads], abs=1e-3)


@pytest.mark.parametrize(
    ("kind", "half", "value"),
    [("Q4_K", 1, np.nan), *(pytest.param(kind, 0, np.inf, marks=pytest.mark.large) for kind in ("Q6_K", "IQ3_S"))],
)
def test_a_scale_that_is_not_finite_is_refused(tmp_path, kind, half, value):
    contents, _ = with_random_blocks(save_random(tmp_path / "model", **WIDE), lambda _: kind)
    _, blocks = contents.blocks["blk.1.ffn_up.weight"]
    blocks.view(np.float16)[-1, HALVES[kind][half] // 2] = value
    with pytest.raises(unembed.CheckpointError, match=r"blk\.1\.ffn_up\.weight.* NaN or infinite"):
        unembed.load(contents.write(tmp_path / "a.gguf"), backend="kernels")

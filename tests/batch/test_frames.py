"""Batches that take and give pandas DataFrames."""

import io

import numpy as np
import pandas
import pytest
from support.running import run

import unembed

ITEMS = pandas.DataFrame(
    {"sentence": ["The cat sat", None, "A dog"], "seed": ["oak", "elm", "fir"], "word": [1.5, np.nan, 3]},
    index=[30, 10, 20],
)


def test_results_keep_the_frames_columns_and_index_and_a_failed_row(model):
    table = model.score_batch(ITEMS, column="sentence").to_pandas()
    pandas.testing.assert_frame_equal(table[ITEMS.columns], ITEMS)
    assert table.perplexity[20] == model.score("A dog").perplexity
    assert table.error.isna().tolist() == [True, False, True]
    assert "is empty" in table.error[10]


def test_words_come_out_as_the_command_writes_them(model, tiny):
    table = model.score_batch(ITEMS, column="sentence", by="word").to_pandas()
    assert table.index.tolist() == [30, 30, 30, 10, 20, 20]
    options = "--batch", "-m", tiny, "--column", "sentence", "--by", "word", "--format", "csv"
    written = run("unembed", "score", *options, stdin=ITEMS.to_csv(index=False), status=1).out
    pandas.testing.assert_frame_equal(table.reset_index(drop=True), pandas.read_csv(io.StringIO(written)))


def test_settings_may_have_gaps_zeros_and_arrays(model):
    frame = pandas.DataFrame({"prompt": ["The", "A"], "max_tokens": [2, None], "temperature": [0, 0], "seed": "oak"})
    table = model.generate_batch(frame, template="{prompt} cat", max_tokens=4, seed=1, ignore_eos=True).to_pandas(
        "tokens"
    )
    assert table.groupby("row").size().tolist() == [2, 4]
    first, _ = model.generate_batch(frame.drop(columns="seed"), max_tokens=4)
    assert first.text == model.generate("The", max_tokens=2, temperature=0).text
    quiz = pandas.DataFrame({"text": "The", "choices": [np.array([" a", " b"]), "[' a', ' b']"], "answer": [0, None]})
    table = model.score_batch(quiz).to_pandas()
    best = model.rank("The", [" a", " b"]).best.strip()
    assert (table.best.tolist(), table.correct[0]) == ([best, best], best == "a")


def test_a_column_may_hold_token_ids(model):
    table = model.inspect_batch(pandas.DataFrame({"ids": [[5, 6]]}), top=1).to_pandas()
    assert table["id"].item() == model.inspect([5, 6]).positions[0].top_logprobs[0].id


def test_lists_series_and_empty_frames_give_tables(model):
    table = model.generate_batch(["a", {"prompt": "b", "item": 2}], max_tokens=1, first_row=5).to_pandas()
    assert list(table) == ["prompt", "item", "row", "text", "finish_reason", "error"]
    assert table.row.tolist() == [5, 6]
    assert model.compare_batch(model, ITEMS.sentence).to_pandas().mean_kl.dropna().to_dict() == {30: 0, 20: 0}
    assert list(model.score_batch(ITEMS[:0], column="sentence").to_pandas()) == [*ITEMS, "row", "error"]
    assert model.score("a b", by="word").to_pandas().word.tolist() == ["a", "b"]
    with pytest.raises(unembed.InputError, match="same name"):
        model.score_batch(pandas.DataFrame([["a", "b"]], columns=["text", "text"]))


def test_a_batch_runs_without_pandas(tiny):
    script = (
        f"import sys, unembed; sys.modules['pandas'] = None; print(*unembed.load({str(tiny)!r}).score_batch(['a']))"
    )
    assert run("python", "-c", script).out.startswith("Score(")

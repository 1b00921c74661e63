"""Means and standard errors over a batch, against hooks on Transformers and pandas."""

import io
import json

import numpy as np
import pandas
import pytest
import torch
from support.checkpoints import reference
from support.hooks import final_norm, logits_with, values_at
from support.running import error_message, run

import unembed

PROMPTS = ["The cat sat", "The dog sat on", "The fox", "The cat ran"]
ROWS = [{"prompt": prompt, "token": token, "versus": "z"} for prompt, token in zip(PROMPTS, "abca", strict=True)]


def assert_describes(found, values):
    values = pandas.Series([float(each) for each in values])
    assert (found.mean, found.se, found.count) == pytest.approx((values.mean(), values.sem(), len(values)), abs=1e-3)


@pytest.fixture(scope="module")
def results(model):
    return list(model.inspect_batch(ROWS, sweep="heads", heads=True, layers=True))


def test_sweeps_and_the_lens_are_averaged_as_transformers_computes_them(results, tiny):
    theirs, summary = reference(tiny), unembed.summarize(results)
    [effect] = [each for each in summary.sweep if each.site == "1.2"]
    differences, changes, logprob_changes, lens = [], [], [], []
    for result in results:
        ids, token, versus = result.prompt_ids, result.followed.id, result.followed.versus_id
        plain, ablated = logits_with(theirs, ids)[-1], logits_with(theirs, ids, {"1.2": torch.zeros_like})[-1]
        differences.append(plain[token] - plain[versus])
        changes.append(ablated[token] - ablated[versus] - differences[-1])
        logprob_changes.append(ablated.log_softmax(0)[token] - plain.log_softmax(0)[token])
        logprobs = theirs.lm_head(final_norm(theirs)(values_at(theirs, ids, ["0"])["0"][-1])).log_softmax(0)
        lens.append(
            {
                "logprob": logprobs[token],
                "prob": logprobs[token].exp(),
                "rank": (logprobs >= logprobs[token]).sum(),
                "logit_difference": logprobs[token] - logprobs[versus],
                "entropy": -(logprobs.exp() * logprobs).sum(),
                "agreement": logprobs.argmax() == plain.argmax(),
            }
        )
    assert_describes(summary.output.logit_difference, differences)
    assert_describes(effect.change, changes)
    assert_describes(effect.logprob_change, logprob_changes)
    for name in lens[0]:
        assert_describes(getattr(summary.layers[1], name), [each[name] for each in lens])
    assert summary.layers[-1].agreement.mean == 1


def test_the_table_of_heads_is_what_pandas_gives(results):
    rows = pandas.DataFrame(row for result in results for row in result.rows("heads"))
    expected = rows.groupby(["layer", "head"], as_index=False).logit.agg(["mean", "sem", "count"])
    found = pandas.DataFrame(unembed.summarize(results).rows("heads"))
    assert list(found) == ["layer", "head", "logit_mean", "logit_se", "count"]
    np.testing.assert_allclose(found, expected, atol=1e-12)


def test_causal_traces_are_lined_up_by_each_tokens_place_around_the_subject(model):
    rows = [{"prompt": "qwxzjvk", "subject": "wxzj"}, {"prompt": "qwxzj", "subject": "q"}]
    results = list(model.inspect_batch(rows, sweep="positions", noise=True, tokens="a"))
    assert [len(result.prompt_ids) for result in results] == [7, 5]
    long, short = ([each.logprob_change for each in result.sweep if each.layer == 0] for result in results)
    expected = {
        "before the subject": [long[0]],
        "first subject token": [long[1], short[0]],
        "middle subject tokens": [np.mean(long[2:4])],
        "last subject token": [long[4], short[0]],
        "first later token": [long[5], short[1]],
        "further tokens": [np.mean(short[2:4])],
        "last token": [long[6], short[4]],
    }
    summary = unembed.summarize(results)
    found = {each.role: each.logprob_change for each in summary.trace if each.layer == 0}
    assert list(found) == [label.get_text() for label in summary.figure().axes[0].get_yticklabels()] == list(expected)
    for role, values in expected.items():
        assert (found[role].mean, found[role].count) == pytest.approx((np.mean(values), len(values)))
    assert "last subject token" in summary._repr_html_()


def test_failed_rows_are_counted_and_one_row_has_no_standard_error(model):
    summary = unembed.summarize(model.inspect_batch(["The cat", {"prompt": "a", "top": -1}], layers=True))
    assert (summary.count, summary.failed, summary.output.entropy.se) == (1, 1, None)
    assert summary.output.prob is None
    assert summary.to_dict()["layers"][0]["entropy"]["se"] is None


def test_a_position_keeps_its_token_only_if_every_prompt_has_it(model):
    summary = unembed.summarize(model.inspect_batch([[70, 71, 72], [70, 75, 72, 73], [70, 71, 72]]))
    first, _, third = model.tokenize([70, 71, 72]).tokens
    assert summary.prompt_tokens == [first, None, third, None]


def test_what_cannot_be_averaged_is_refused(model):
    cases = {
        "no rows": [],
        "Every row failed": model.inspect_batch([""], bos=False),
        "not a Score": [model.score("a")],
        "last position": [model.inspect("The cat", positions="all")],
        "a list of inspections": model.inspect("a"),
    }
    for message, results in cases.items():
        with pytest.raises(unembed.InputError, match=message):
            unembed.summarize(results)


def test_the_command_prints_the_summary_and_reports_a_failed_row(results, tiny, tmp_path):
    rows = "\n".join(map(json.dumps, [*ROWS, {"prompt": "a", "top": -1}]))
    command = "inspect-logits", "--batch", "--summary", "-m", tiny, "--sweep", "heads", "--heads", "--layers"
    expected = unembed.summarize(results)
    done = run(*command, "-o", tmp_path / "means.json", stdin=rows, status=1)
    assert "Error in line 5" in done.err
    assert json.loads((tmp_path / "means.json").read_text()) == expected.to_dict() | {"model": str(tiny), "failed": 1}
    assert [path.name for path in tmp_path.iterdir()] == ["means.json"]
    table = pandas.read_csv(io.StringIO(run(*command, "--format", "csv", stdin=rows, status=1).out))
    assert table.site[1] == "L0H1"
    assert table.change_se.tolist() == pytest.approx([each.change.se for each in expected.sweep])
    largest = max((each.change for each in expected.sweep), key=lambda each: abs(each.mean))
    assert f"{largest.mean:+.3f} ± {largest.se:.3f}" in run(*command, stdin=rows, status=1).out


def test_the_command_refuses_what_has_no_summary():
    assert "add --batch" in error_message("inspect-logits", "a", "--summary")
    assert "--explain" in error_message("inspect-logits", "--batch", "--summary", "--explain")


def test_the_share_recovered_is_the_mean_change_over_the_mean_difference(model):
    rows = [{"ids": [5, 6, 7], "patch_from": [5, other, 7]} for other in (8, 9, 10, 11)]
    results = list(model.inspect_batch(rows, tokens=["a"], versus="b", sweep="blocks"))
    changes = np.array([result.sweep[0].change for result in results])
    gaps = np.array([result.patch_from.logit - result.logit_difference for result in results])
    share = changes.mean() / gaps.mean()
    found = unembed.summarize(results).sweep[0].recovered
    assert found.mean == pytest.approx(share)
    assert found.se == pytest.approx((changes - share * gaps).std(ddof=1) / 2 / abs(gaps.mean()))

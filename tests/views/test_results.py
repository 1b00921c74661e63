"""Results in data frames and files."""

import itertools
import pickle

import numpy as np
import pandas
import pytest
from matplotlib.image import AxesImage
from rich.color import blend_rgb
from rich.style import Style
from safetensors.numpy import load_file
from support.checkpoints import save_random
from support.results import every_result
from support.running import run
from support.terminal import THEMES

import unembed
from unembed.views import colours
from unembed.views.inspection import inspection_lines


@pytest.fixture(scope="module")
def results(model):
    return every_result(model)


def test_a_repr_is_short_and_a_result_pickles(results):
    for result in results:
        assert len(repr(result)) < 500
        assert pickle.loads(pickle.dumps(result)).to_dict() == result.to_dict()


def test_rows_make_flat_data_frames(results):
    for result in results[:1] + results[2:]:
        frame = pandas.DataFrame(result.rows())
        assert len(frame)
        assert not any(isinstance(cell, list | dict) for cell in frame.to_numpy().flat)
    weights = pandas.DataFrame(results[2].rows("attention")).groupby(["layer", "head", "query"]).weight.sum()
    np.testing.assert_allclose(weights, 1, atol=1e-5)
    with pytest.raises(unembed.InputError, match="It has words, tokens"):
        results[4].rows("heads")


def test_a_batchs_rows_keep_their_own_fields(model):
    [result] = model.score_batch([{"text": "a b", "item": 3, "word": "mine"}], by="word")
    assert [(row["item"], row["word"], row["row"], row["result_word"]) for row in result.rows()] == [
        (3, "mine", 0, "a"),
        (3, "mine", 0, "b"),
    ]


def test_every_result_saves_as_html_and_as_arrays(results, tmp_path):
    for result, theme in zip(results, itertools.cycle(THEMES)):
        for suffix in ("html", "safetensors"):
            result.save(tmp_path / f"saved.{suffix}", theme)  # over the one before
        assert f'<html lang="en" data-theme="{theme}">' in (tmp_path / "saved.html").read_text("utf-8")
        assert load_file(tmp_path / "saved.safetensors")


# Machado, Oliveira and Fernandes (2009), at full severity, on linear RGB.
EYES = {
    "usual": np.eye(3),
    "protan": [[0.152286, 1.052583, -0.204868], [0.114503, 0.786281, 0.099216], [-0.003882, -0.048116, 1.051998]],
    "deutan": [[0.367322, 0.860646, -0.227968], [0.280085, 0.672501, 0.047413], [-0.011820, 0.042940, 0.968881]],
    "tritan": [[1.255528, -0.076749, -0.178779], [-0.078411, 0.930809, 0.147602], [0.004733, 0.691367, 0.303900]],
}
TO_XYZ = np.array([[0.4124, 0.3576, 0.1805], [0.2126, 0.7152, 0.0722], [0.0193, 0.1192, 0.9505]])


def xyz(colour, eye):
    channels = np.array(colour) / 255
    linear = np.where(channels <= 0.04045, channels / 12.92, ((channels + 0.055) / 1.055) ** 2.4)
    return TO_XYZ @ (np.array(EYES[eye]) @ linear).clip(0, 1) / TO_XYZ.sum(1)


def lab(colour, eye):
    x, y, z = (np.cbrt(part) if part > 0.008856 else 7.787 * part + 4 / 29 for part in xyz(colour, eye))
    return np.array([116 * y - 16, 500 * (x - y), 200 * (y - z)])


@pytest.mark.parametrize("theme", THEMES.values(), ids=THEMES)
@pytest.mark.parametrize("scale", [colours.tint, colours.shade, colours.signed(1)], ids=["tint", "shade", "signed"])
def test_steps_are_readable_and_apart_for_colour_blind_readers(scale, theme):
    steps = []
    for style in (Style.parse(each or "none") for each in scale.styles):
        colour = style.color.get_truecolor() if style.color else theme.foreground_color
        background = style.bgcolor.get_truecolor() if style.bgcolor else theme.background_color
        steps.append((blend_rgb(background, colour, 0.6) if style.dim else colour, background))
    for step in steps:
        darker, lighter = sorted(xyz(colour, "usual")[1] + 0.05 for colour in step)
        assert lighter / darker > 3.7
    for eye, (one, other) in itertools.product(EYES, itertools.combinations(steps, 2)):
        assert max(np.linalg.norm(lab(a, eye) - lab(b, eye)) for a, b in zip(one, other, strict=True)) > 20, eye


@pytest.mark.parametrize("theme", THEMES)
def test_a_figures_scale_is_ordered_and_two_sided_for_colour_blind_readers(model, theme):
    [image] = model.inspect("a", heads=True).figure(theme).findobj(AxesImage)
    for eye in EYES:
        steps = [lab(255 * colour[:3], eye) for colour in image.cmap(np.linspace(0, 1, 9))]
        away_from_zero = np.diff([step[0] for step in steps]) * np.repeat([-1, 1], 4)
        assert len(set(np.sign(away_from_zero))) == 1, eye
        assert min(np.linalg.norm(steps[i] - steps[8 - i]) for i in range(3)) > 20, eye


def test_11_bits_and_22_bits_differ():
    assert colours.tint(2**-11) != colours.tint(2**-22)


def test_a_sweeps_table_keeps_head_10_apart_from_head_1(tmp_path):
    model = unembed.load(save_random(tmp_path, "gpt2", n_head=12))
    run("inspect-logits", "The cat", "-m", tmp_path, "--sweep", "heads", "-o", tmp_path / "s.csv")
    frame = pandas.read_csv(tmp_path / "s.csv")
    assert len(frame.groupby("site")) == len(frame.groupby(["layer", "head"])) == 24
    site = frame.site[(frame.layer == 1) & (frame["head"] == 10)].item()
    assert model.score("The cat", ablate=site).logprob == model.score("The cat", ablate="1.10").logprob
    with pytest.raises(unembed.InputError, match="last position"):
        model.inspect("The cat", sweep="heads", positions="all")


def test_the_bars_follow_the_sampler_settings_that_are_given(model):
    def bars(**settings):
        lines = inspection_lines(model.inspect("The cat", **settings), 100)
        return sum(text.count("█") for line in lines for text, _ in line)

    assert bars(temperature=0.2) < bars() < bars(temperature=5)
    flatter = model.inspect("The cat", temperature=2).positions[0].top_logprobs[0]
    filtered = model.inspect("The cat", temperature=2, top_k=3).positions[0].top_logprobs[0]
    assert filtered.tempered_prob == pytest.approx(flatter.sample_prob)

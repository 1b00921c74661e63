"""Figures: what they draw, how they treat text, and which files they replace."""

import logging
from dataclasses import replace
from xml.etree import ElementTree

import matplotlib
import numpy as np
import pytest
from matplotlib.collections import PolyCollection
from matplotlib.container import BarContainer
from matplotlib.image import AxesImage
from matplotlib.text import Text
from PIL import Image, PngImagePlugin
from support.checkpoints import random_ids
from support.running import run

import unembed
from unembed.results.interpretability import Routing

HOSTILE = "<b> $x^$ \x1b[2J"
PAIR = {"tokens": ["a"], "versus": "b"}


def labels(axis):
    return [label.get_text() for label in axis.get_ticklabels()]


def texts(figure):
    return [text.get_text() for text in figure.findobj(Text)]


def bars(axes):
    return [each for each in axes.containers if isinstance(each, BarContainer)]


def test_heads_are_a_map_of_layers_by_heads_on_a_scale_centred_on_zero(model):
    result = model.inspect("The cat", heads=True, **PAIR)
    figure = result.figure()
    [image] = figure.findobj(AxesImage)
    assert all(image.get_array()[each.layer, each.head] == each.logit for each in result.heads)
    assert -image.norm.vmin == image.norm.vmax == max(abs(each.logit) for each in result.heads)
    assert [axes.get_ylabel() for axes in figure.axes] == ["layer", "contribution to the logit"]
    assert "Next token" not in texts(figure)


def test_a_sweep_over_positions_has_a_row_for_each_token(model):
    result = model.inspect(random_ids(4), sweep="positions", patch_from=random_ids(4, seed=1), **PAIR)
    [image] = result.figure().findobj(AxesImage)
    assert all(image.get_array()[each.position, each.layer] == each.recovered for each in result.sweep)
    assert len(labels(image.axes.yaxis)) == 4


@pytest.mark.parametrize(("target", "field"), [(PAIR, "change"), ({}, "logprob_change")])
def test_a_lone_tokens_sweep_is_drawn_by_log_probability(model, target, field):
    result = model.inspect("The cat", sweep="tokens", **target)
    [axes] = result.figure().axes
    assert list(bars(axes)[0].datavalues) == [getattr(each, field) for each in result.sweep]
    assert labels(axes.xaxis) == [token.replace(" ", "␣") for token in result.prompt_tokens]


def test_attention_has_queries_down_the_side(model):
    result = model.inspect("The cat sat", attention="1.2")
    [image] = result.figure().findobj(AxesImage)
    np.testing.assert_array_equal(image.get_array().filled(0), result.attention[0].pattern)
    assert image.axes.get_ylabel() == "query"


def test_experts_are_drawn_by_token_and_by_their_mean_weight(model):
    experts = [Routing(1, 0, [2, 0], [0.75, 0.25]), Routing(1, 1, [], [])]  # The second token's were ablated.
    figure = replace(model.inspect([5, 6]), experts=experts, expert_count=3).figure()
    by_token, by_expert = figure.findobj(AxesImage)
    assert (by_token.get_array().tolist(), [each.get_text() for each in by_token.axes.texts]) == (
        [[0.75, 0]],
        ["2", ""],
    )
    assert by_expert.get_array().tolist() == [[0.125, 0, 0.375]]


def test_a_summarys_bars_reach_one_standard_error_either_way(model):
    summary = unembed.summarize(model.inspect_batch(["The cat", "A dog", "The fox"], sweep="blocks", **PAIR))
    _, mlp = bars(summary.figure().axes[0])
    changes = [each.change for each in summary.sweep if each.site.endswith("mlp")]
    ends = [segment[:, 1] for segment in mlp.errorbar.lines[2][0].get_segments()]
    np.testing.assert_allclose(ends, [(each.mean - each.se, each.mean + each.se) for each in changes])


def test_the_tokens_of_one_character_share_a_bar(model):
    result = model.score("éa")
    [axes] = result.figure().axes
    assert (len(result.tokens), labels(axes.xaxis)) == (3, ["é", "a"])
    assert sum(bars(axes)[0].datavalues) == pytest.approx(-result.logprob / np.log(2))


def test_a_long_text_is_shaded_and_a_very_long_one_averaged(model):
    result = model.score("x" * 60)
    [shades] = result.figure().axes[0].findobj(PolyCollection)
    lightness = shades.get_facecolors()[:, :3].sum(1)
    assert lightness.min() == lightness[np.argmin([each.logprob for each in result.tokens])]
    [line] = replace(result, tokens=result.tokens * 500).figure().axes[0].lines
    assert np.mean(line.get_ydata()) == pytest.approx(-result.logprob / np.log(2) / len(result.tokens))


def test_hundreds_of_tokens_keep_a_figure_small_and_its_labels_apart(model):
    figure = model.inspect([40 + i % 50 for i in range(280)], attention="0.0").figure()
    figure.draw_without_rendering()
    boxes = [label.get_window_extent() for label in figure.axes[0].get_yticklabels()]
    assert max(figure.get_size_inches()) < 13
    assert all(above.y0 >= below.y1 - 1 for above, below in zip(boxes, boxes[1:], strict=False))  # noqa: RUF007
    assert labels(figure.axes[0].yaxis)[1].endswith(" @5")


FIGURES = {
    "generation": lambda model: model.generate(HOSTILE, seed=1, max_tokens=9),
    "no generation": lambda model: model.generate(HOSTILE, max_tokens=0),
    "next token": lambda model: model.inspect(HOSTILE, top=0, temperature=2, ablate="0", tokens="$"),
    "positions": lambda model: model.inspect("$a$", positions="all", top=1),
    "lens": lambda model: model.inspect("$", layers=True, explain=True, attention="all", tokens="$"),
    "lens grid": lambda model: model.inspect("$a$", layers=True, positions="all", tokens="$"),
    "why": lambda model: model.inspect("$a$", why=True, sweep="neurons"),
    "regions": lambda model: model.score("$a | b$", by="word", regions="|", bos=False, ablate="0.0"),
    "comparison": lambda model: model.compare(model, "$a$"),
    "similarity": lambda model: model.similar("$"),
    "tokenization": lambda model: model.tokenize(HOSTILE),
    "one row": lambda model: unembed.summarize(model.inspect_batch(["$a$"], layers=True, sweep="positions")),
    "no analysis": lambda model: unembed.summarize(model.inspect_batch(["a", "b"])),
}


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("name", FIGURES)
def test_every_result_saves_as_an_svg_of_plain_text_that_names_the_model(model, tmp_path, name):
    FIGURES[name](model).save(tmp_path / "figure.svg")
    text = "".join(ElementTree.parse(tmp_path / "figure.svg").getroot().itertext())
    assert "".join(model.name.split()) in "".join(text.split())


def test_dollar_signs_stay_text_whatever_the_users_settings_and_those_are_kept(model, tmp_path):
    with matplotlib.rc_context({"text.usetex": True}):
        model.rank("a", [HOSTILE, "b"]).save(tmp_path / "figure.svg")
        assert matplotlib.rcParams["text.usetex"]
    assert r"<b> $x^$ \x1b[2J" in ElementTree.parse(tmp_path / "figure.svg").getroot().itertext()


def test_a_letter_is_taken_from_another_font_or_else_reported(model, caplog):
    with caplog.at_level(logging.WARNING):
        figure = model.rank("a", ["\U0001d49c", "\U00013460"]).figure()  # Matplotlib's STIX has the first
    assert len(figure.axes[0].get_yticklabels()[0].get_fontfamily()) > 1
    assert "\U00013460" in caplog.text
    assert "\U0001d49c" not in caplog.text


def edit(path):
    """Change a figure as an editor would, keeping its metadata."""
    if path.suffix != ".png":
        return path.write_bytes(path.read_bytes().replace(b"DejaVu", b"DejaVv"))
    with Image.open(path) as image:
        metadata = PngImagePlugin.PngInfo()
        metadata.add_text("Software", image.info["Software"])
        image.putpixel((5, 5), (255, 0, 0, 255))
        return image.save(path, pnginfo=metadata)


@pytest.mark.parametrize("suffix", ["png", "svg", "pdf"])
def test_only_an_unedited_figure_of_our_own_is_replaced(model, tmp_path, suffix):
    result, path = model.rank("a", ["b", "c"]), tmp_path / f"figure.{suffix}"
    result.save(path)
    first = path.read_bytes()
    result.save(path)
    assert path.read_bytes() == first
    for spoil in (edit, matplotlib.figure.Figure().savefig, lambda path: path.write_text("notes")):
        spoil(path)
        theirs = path.read_bytes()
        with pytest.raises(unembed.InputError, match="wasn't saved by unembed"):
            result.save(path)
        assert path.read_bytes() == theirs


def test_the_command_saves_a_light_figure_and_imports_matplotlib_only_for_one(tiny, tmp_path):
    command = "inspect-logits", "--batch", "--summary", "--heads", "-m", tiny, "--save"
    for name in ("means.png", "means.html"):
        imports = run(*command, tmp_path / name, stdin="a\nb", env={"PYTHONPROFILEIMPORTTIME": "1"}).err
        assert ("matplotlib" in imports) == (name == "means.png")
    with Image.open(tmp_path / "means.png") as image:
        assert image.getpixel((0, 0)) == (255, 255, 255, 255)

"""Columns that tables of candidates share."""

from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING

from unembed.text.detokenizer import Detokenizer
from unembed.views.colours import ACCENT, tint
from unembed.views.escape import visible
from unembed.views.lines import Cell, Column, Flow, Line, bar, clip, paragraph, percent

if TYPE_CHECKING:
    from unembed.results.candidates import Candidate, Prediction
    from unembed.results.inspection import LayerView, Position


def token_label(token: str, width: int) -> str:
    """A token for a table in a picture this wide."""
    return clip(visible(token), max(10, width // 4))


def bars(shares: Sequence[float], size: int, drop: int) -> Column:
    """Scaled to the largest, so that a flat distribution still has a shape."""
    most = max(shares) or 1.0
    return Column("", [(bar(share / most, size), ACCENT) for share in shares], "<", drop)


def sampler_columns(predictions: list[Prediction]) -> list[Column]:
    if predictions[0].sample_prob is None:
        return []
    after: list[Cell] = [(f"✕ {f.cut_by}", "dim") if f.cut_by else percent(f.sample_prob or 0) for f in predictions]
    tempered = Column("temp only", [percent(each.tempered_prob or 0) for each in predictions], drop=2)
    return [Column("sampled", after)] if predictions[0].tempered_prob is None else [tempered, Column("sampled", after)]


def sampler_facts(steps: Sequence[str], width: int) -> list[Line]:
    return paragraph(width, (f"sampled with {', '.join(steps)}", "dim")) if steps else []


def before_columns(predictions: list[Prediction]) -> list[Column]:
    if predictions[0].prob_before is None:
        return []
    ranks = Column("was", [(f"#{each.rank_before:,}", "dim") for each in predictions], drop=2)
    return [ranks, Column("before", [percent(each.prob_before or 0) for each in predictions])]


def candidate_cell(candidate: Candidate, width: int) -> Line:
    share = f"{candidate.prob:.0%}" if candidate.prob >= 0.01 else "<1%"
    return [(f"{share:>4} ", "dim"), (clip(visible(candidate.token), width), tint(candidate.prob))]


def side_by_side(lists: Sequence[Sequence[Candidate]], width: int) -> list[Column]:
    """The first few of each list of candidates, as many as could fit."""
    count = min(len(lists[0]), width // 9)
    cells = [[candidate_cell(candidates[i], max(10, width // 12)) for candidates in lists] for i in range(count)]
    return [Column(f"{f'#{i + 1}':>4}", column, "<", drop=i + 1 if i else 0) for i, column in enumerate(cells)]


def ranked_columns(views: Sequence[Position | LayerView], width: int) -> list[Column]:
    return side_by_side([view.top_logprobs for view in views], width)


def named_columns(views: Sequence[Position | LayerView], width: int) -> list[Column]:
    columns = []
    for track in zip(*(view.named for view in views), strict=True):
        ranks = Column(token_label(track[0].token, width), [(f"#{each.rank:,}", "bold") for each in track])
        columns += [ranks, Column("", [(percent(each.prob), tint(each.prob)) for each in track], drop=1)]
    return columns


def tinted_text(before: str, pieces: Iterable[tuple[bytes, str]], width: int) -> list[Line]:
    """`before` is dim. A space that ends it is left to the first token, if that has one."""
    flow = Flow(width)
    stream = Detokenizer()
    for data, style in pieces:
        if before:
            flow.add(before.removesuffix(" ") if data.startswith(b" ") else before, "dim")
            before = ""
        flow.add(stream.push(data), style)
    flow.add(before, "dim")
    return [*flow.done, flow.row]

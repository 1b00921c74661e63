"""What the views of tokens share: labels, columns of candidates, and text coloured token by token."""

from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING

from unembed.text.detokenizer import Detokenizer
from unembed.views.colours import tint
from unembed.views.lines import Cell, Column, Flow, Line, bar_column, paragraph, percent, short_token

if TYPE_CHECKING:
    from unembed.results.candidates import Candidate, Prediction
    from unembed.results.inspection import LayerView, Position


def token_label(token: str, width: int) -> str:
    """Make a token visible, and short enough for a table in a view of this `width`."""
    return short_token(token, max(10, width // 4))


def relative_bars(shares: Sequence[float], size: int, drop: int) -> Column:
    """Draw bars that are scaled to the largest share, so that a flat distribution still has a shape."""
    most = max(shares) or 1.0
    return bar_column((share / most for share in shares), size, drop)


def sampler_columns(predictions: list[Prediction]) -> list[Column]:
    if predictions[0].sample_prob is None:
        return []
    after: list[Cell] = [(f"✕ {p.cut_by}", "dim") if p.cut_by else percent(p.sample_prob or 0) for p in predictions]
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
    return [(f"{share:>4} ", "dim"), (short_token(candidate.token, width), tint(candidate.prob))]


def side_by_side(lists: Sequence[Sequence[Candidate]], width: int) -> list[Column]:
    """Show the top of each list of candidates as a row, with as many columns as could fit."""
    count = min(len(lists[0]), width // 9)
    cells = [[candidate_cell(candidates[i], max(10, width // 12)) for candidates in lists] for i in range(count)]
    return [Column(f"{f'#{i + 1}':>4}", column, "<", drop=i + 1 if i else 0) for i, column in enumerate(cells)]


def prediction_columns(views: Sequence[Position | LayerView], width: int) -> list[Column]:
    """Show each position or layer as a row: the rank of each named token, and then the top candidates."""
    columns = []
    for track in zip(*(view.named for view in views), strict=True):
        ranks = Column(token_label(track[0].token, width), [(f"#{each.rank:,}", "bold") for each in track])
        columns += [ranks, Column("", [(percent(each.prob), tint(each.prob)) for each in track], drop=1)]
    return columns + side_by_side([view.top_logprobs for view in views], width)


def tinted_text(before: str, pieces: Iterable[tuple[bytes, str]], width: int) -> list[Line]:
    """Wrap tokens, each given as its bytes and a style, after the dim text `before`. A shared space shows once."""
    flow = Flow(width)
    detokenizer = Detokenizer()
    for data, style in pieces:
        if before:
            flow.add(before.removesuffix(" ") if data.startswith(b" ") else before, "dim")
            before = ""
        flow.add(detokenizer.push(data), style)
    flow.add(before, "dim")
    return [*flow.done, flow.row]

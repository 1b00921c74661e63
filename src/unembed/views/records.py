"""Results as JSON and CSV."""

import csv
import json
from collections.abc import Iterable, Iterator
from dataclasses import fields
from functools import cache
from typing import TYPE_CHECKING, Any, TextIO

from unembed.views.escape import spreadsheet_cell

if TYPE_CHECKING:
    from unembed.analysis.inspection import Inspection, LayerView, Position, Prediction
    from unembed.analysis.scoring import Ranking, Score

Record = dict[str, Any]
_OMITTED_IF_NONE = ("sample_prob", "cut_by", "layers", "explanation", "matched")


@cache
def _names(kind: Any) -> list[str]:
    names = [field.name for field in fields(kind) if field.repr]  # arrays are left out of both
    return [*names, "prob"] if {"logprob", "logit"} <= {*names} else names


def record(result: Any, *without: str) -> Record:
    pairs = ((name, getattr(result, name)) for name in _names(result.__class__) if name not in without)
    return {name: value for name, value in pairs if value is not None or name not in _OMITTED_IF_NONE}


_ENCODER = json.JSONEncoder(allow_nan=False, default=lambda value: [*value] if type(value) is bytes else record(value))


def write_json(stream: TextIO, value: object) -> None:
    """One line, all ASCII, so that no character in it means anything to a terminal."""
    stream.write(_ENCODER.encode(value) + "\n")
    stream.flush()


def write_json_lines(stream: TextIO, result: object, items: str) -> None:
    """Each of the result's items, then the result without them."""
    stream.writelines(_ENCODER.encode(item) + "\n" for item in getattr(result, items))
    write_json(stream, record(result, items))


def write_csv(stream: TextIO, rows: Iterable[Record]) -> None:
    writer = csv.writer(stream, lineterminator="\n")
    for i, row in enumerate(rows):
        if not i:
            writer.writerow(row)
        writer.writerow(spreadsheet_cell(value) if isinstance(value, str) else value for value in row.values())


def _prediction_row(found: "Prediction") -> Record:
    row = {name: getattr(found, name) for name in ("rank", "id", "token", "logit", "logprob", "prob")}
    return row if found.sample_prob is None else row | {"sample_prob": found.sample_prob, "cut_by": found.cut_by}


def inspection_rows(result: "Inspection") -> Iterator[Record]:
    """A row for each candidate; with an explanation, a row for each part of a logit."""
    if result.explanation:
        for split in result.explanation.attributions:
            for part in split.parts:
                yield {
                    "id": split.id,
                    "token": split.token,
                    "part": part.name,
                    "layer": part.layer,
                    "logit": part.logit,
                }
        return
    for position in result.positions:
        views: list[LayerView | Position] = [*(position.layers or ())] or [position]
        for view in views:
            place = {"position": position.position} | ({"layer": view.layer} if hasattr(view, "layer") else {})
            total = 0.0
            for found in view.top_logprobs:
                total += found.prob
                yield place | _prediction_row(found) | {"cumulative": total, "kind": "top"}
            actual = [position.next] if position.next and view is position else []
            for kind, others in (("next", actual), ("named", view.named)):
                yield from (place | _prediction_row(found) | {"cumulative": None, "kind": kind} for found in others)


def score_rows(result: "Score | Ranking") -> Iterator[Record]:
    if hasattr(result, "choices"):
        yield from (record(choice, "tokens") for choice in result.choices)
    else:
        yield from ({"index": i} | record(token, "bytes", "top_logprobs") for i, token in enumerate(result.tokens))

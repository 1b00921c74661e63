"""Prepares a result for the page's views, which the server and a saved file share."""

import json
from typing import Any

from unembed.results.base import Result, to_json_shallow
from unembed.results.interpretability import Attention

_MAX_ATTENTION_WEIGHTS = 1_000_000  # of all the heads together, which is a few megabytes


def _last_rows(head: Attention, count: int) -> dict[str, Any]:
    """Replace a head's pattern by its last rows, rounded, and each without the later keys that its query can't see."""
    first = max(0, len(head.pattern) - count)
    rows = [row[: query + 1].astype(float).round(3) for query, row in enumerate(head.pattern[first:], first)]
    return {name: value for name, value in to_json_shallow(head).items() if name != "pattern"} | {"rows": rows}


def page_record(result: Result) -> dict[str, Any]:
    """Return the top level of a result's JSON, with as much of any attention patterns as a page can hold."""
    record: dict[str, Any] = to_json_shallow(result)
    if heads := record.get("attention"):
        count = max(1, _MAX_ATTENTION_WEIGHTS // (len(heads) * len(heads[0].pattern)))
        record["attention"] = [_last_rows(head, count) for head in heads]
    return record


def page_json(value: object) -> str:
    """Encode a value, which may hold records, bytes and arrays, as one line of ASCII."""
    return json.dumps(value, allow_nan=False, default=to_json_shallow, separators=(",", ":"))

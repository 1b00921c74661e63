"""The result of averaging inspections over the rows of a batch."""

from dataclasses import dataclass, field, fields
from typing import Any

from unembed.results.base import Cells, FormatToken, Record, Result, Tables

# The ROME paper lines up prompts of different lengths by where each token stands to the subject.
ROLES = (
    "before the subject",
    "first subject token",
    "middle subject tokens",
    "last subject token",
    "first later token",
    "further tokens",
    "last token",
)


@dataclass(slots=True)
class Mean(Record):
    """The mean of one number over the `count` rows that have it, with the standard error of that mean."""

    mean: float
    se: float | None  # None for a single row
    count: int


@dataclass(slots=True)
class MeanOutput(Record):
    """What the model predicts after the prompt. `prob` and `logprob` are the target token's."""

    entropy: Mean
    prob: Mean | None = None
    logprob: Mean | None = None
    prob_before: Mean | None = None
    logit_difference: Mean | None = None
    logit_difference_before: Mean | None = None
    patch_from_logit: Mean | None = None  # the target logit after the prompt that is patched from


@dataclass(slots=True)
class MeanLayer(Record):
    """The logit lens after one block. `prob`, `logprob` and `rank` are the target token's."""

    layer: int | None  # the block, from 0, or None for the embedding
    entropy: Mean
    agreement: Mean  # the share of rows whose top token is already the model's final one
    prob: Mean | None = None
    logprob: Mean | None = None
    rank: Mean | None = None
    logit_difference: Mean | None = None


@dataclass(slots=True)
class MeanHeadShare(Record):
    """One attention head's direct contribution to the target logit."""

    layer: int
    head: int
    logit: Mean


@dataclass(slots=True)
class MeanEffect(Record):
    """What ablating or patching one site does to the target logit."""

    site: str
    layer: int | None
    head: int | None
    change: Mean
    logprob_change: Mean
    recovered: Mean | None = None
    neuron: int | None = None
    position: int | None = None


@dataclass(slots=True)
class MeanTrace(Record):
    """In causal tracing, the effect of restoring one layer's site at a token that has one of the `ROLES`."""

    role: str
    layer: int
    change: Mean
    logprob_change: Mean
    recovered: Mean | None = None


def _table(records: list[Any]) -> list[Cells]:
    """Flatten records of one class. A Mean takes two columns, and `count` is the most rows behind any of them."""
    filled = {each.name for record in records for each in fields(record) if getattr(record, each.name) is not None}
    means = {name for record in records for name in filled if isinstance(getattr(record, name), Mean)}
    rows = []
    for record in records:
        values = {each.name: getattr(record, each.name) for each in fields(record) if each.name in filled}
        row = {name: value for name, value in values.items() if name not in means}
        for name, value in values.items():
            if name in means:
                row |= {f"{name}_mean": value and value.mean, f"{name}_se": value and value.se}
        rows.append(row | {"count": max(values[name].count for name in means if values[name])})
    return rows


@dataclass(slots=True, repr=False)
class Summary(Result):
    """Means and standard errors over the inspections of a batch, as `unembed.summarize` returns them.

    `sweep`, `heads` and `layers` have the same records as one inspection, with a `Mean` in place of each number.
    `rows(kind)` gives the table "trace", "sweep", "heads", "layers" or "output".
    """

    model: str
    quantize: str
    count: int  # the rows that were averaged
    failed: int
    prompt_tokens: list[str | None]  # at each position, the token that every prompt has there, or else None
    output: MeanOutput
    layers: list[MeanLayer] | None = None
    heads: list[MeanHeadShare] | None = None
    sweep: list[MeanEffect] | None = None
    trace: list[MeanTrace] | None = None  # the sweep again, by the tokens' roles, if it had noise on a subject
    sweep_kind: str | None = None
    to: list[str] | None = None  # the receivers of path patching
    interventions: list[str] | None = None  # those that any row had
    sweep_method: str = field(default="", repr=False)  # as an inspection's

    @property
    def effect_field(self) -> str:
        """The field of `sweep` to go by. A lone token's logit also moves with a shift that all logits share."""
        return "change" if self.output.logit_difference else "logprob_change"

    def _tables(self, format_token: FormatToken) -> Tables:
        lists: dict[str, Any] = {name: getattr(self, name) for name in ("trace", "sweep", "heads", "layers")}
        lists["output"] = [self.output]
        tables = {name: _table(records) for name, records in lists.items() if records}
        for row in tables.get("sweep", ()):
            if row.get("head") is not None:  # A spreadsheet would read 8.10 as the number 8.1.
                row["site"] = f"L{row['layer']}H{row['site'].partition('.')[2]}"
        return dict(tables)

    def arrays(self) -> dict[str, Any]:
        arrays = {}
        for kind, table in self._tables(lambda text, _: text).items():
            rows = list(table)
            for name in (name for name in rows[0] if name.endswith(("_mean", "_se", "count"))):
                arrays[f"{kind}.{name}"] = [float("nan") if row[name] is None else row[name] for row in rows]
        return arrays

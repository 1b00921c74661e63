"""Views of scored text and ranked choices."""

import heapq
import math
from collections.abc import Sequence

from unembed.results.scores import Ranking, Region, Score, Word
from unembed.views.colours import tint, tint_legend
from unembed.views.escape import one_line, reversible, visible
from unembed.views.formats import counted
from unembed.views.lines import (
    MAX_WIDTH,
    Column,
    Line,
    bar_column,
    bits,
    clip,
    facts,
    heading,
    percent,
    short_token,
    stacked,
    table,
)
from unembed.views.tokens import relative_bars, tinted_text, token_label

_MAX_TOKENS_LISTED = 24
_MAX_WORDS_LISTED = 60
_SURPRISING_ROWS = 8


def _token_table(result: Score, width: int) -> list[Line]:
    title = "Tokens"
    shown = list(enumerate(result.tokens, 1))
    if len(shown) > _MAX_TOKENS_LISTED:
        title = "Most surprising tokens"
        shown = heapq.nsmallest(_SURPRISING_ROWS, shown, lambda pair: pair[1].logprob)
    tokens = [token for _, token in shown]
    before = Column("before", [percent(math.exp(token.logprob_before or 0)) for token in tokens])
    columns = [
        Column("#", [(f"{number:,}", "dim") for number, _ in shown], drop=3),
        Column("token", [(token_label(token.token, width), "bold") for token in tokens], "<"),
        Column("rank", [f"{token.rank:,}" for token in tokens], drop=1),
        *([before] if result.interventions else []),
        Column("after" if result.interventions else "prob", [percent(token.prob) for token in tokens]),
        Column("surprisal", [bits(token.logprob) for token in tokens]),
        relative_bars([-token.logprob for token in tokens], min(24, width // 5), drop=2),
    ]
    return [heading(title, width), *table(columns, width)]


def _surprisal_columns(parts: Sequence[Word | Region], is_edited: bool, width: int) -> list[Column]:
    def in_bits(surprisal: float | None) -> str:
        return "unscored" if surprisal is None else f"{surprisal:.2f} bits"

    return [
        *([Column("before", [in_bits(part.surprisal_before) for part in parts])] if is_edited else []),
        Column("surprisal", [in_bits(part.surprisal) for part in parts]),
        relative_bars([part.surprisal or 0 for part in parts], min(24, width // 5), drop=2),
    ]


def _region_table(regions: list[Region], is_edited: bool, width: int) -> list[Line]:
    columns = [
        Column("#", [(str(index), "dim") for index in range(len(regions))], drop=3),
        Column(
            "region", [(clip(one_line(region.text), min(width, MAX_WIDTH) // 2), "bold") for region in regions], "<"
        ),
        *_surprisal_columns(regions, is_edited, width),
    ]
    return [heading("Regions", width), *table(columns, width)]


def _word_table(words: list[Word], is_edited: bool, width: int) -> list[Line]:
    title = "Words"
    if len(words) > _MAX_WORDS_LISTED:
        title = "Most surprising words"
        words = heapq.nlargest(_SURPRISING_ROWS, words, lambda word: word.surprisal or 0)
    columns = [
        Column("start", [(f"{word.start:,}", "dim") for word in words], drop=3),
        Column("word", [(token_label(word.word, width), "bold") for word in words], "<"),
        *_surprisal_columns(words, is_edited, width),
    ]
    return [heading(title, width), *table(columns, width)]


def bos_facts(start_token: str | None) -> list[str]:
    return [f"read after {visible(start_token)}, the BOS token"] if start_token else []


def _totals(result: Score, width: int) -> list[Line]:
    summary = (
        counted(len(result.tokens), "token"),
        f"log-probability {result.logprob:,.3f}",
        f"perplexity {result.perplexity:,.2f}",
        f"{result.bits_per_byte:.3f} bits per byte",
    )
    lines = facts(width, *summary, style="bold")
    if result.interventions:
        before = f"before {', '.join(result.interventions)}: log-probability {result.logprob_before:,.3f}"
        lines += facts(width, before, f"perplexity {result.perplexity_before:,.2f}", style="")
    method = bos_facts(result.start_token)
    if len(result.tokens) >= result.window:
        method.append(f"in windows of {result.window:,} tokens, {result.stride:,} apart")
    return lines + facts(width, *method) if method else lines


def score_lines(result: Score, width: int, with_text: bool = True) -> list[Line]:
    sections = []
    if with_text:
        pieces = ((token.bytes, tint(token.prob)) for token in result.tokens)
        sections.append([*tinted_text(result.context, pieces, width), tint_legend()])
    if result.words:
        sections.append(_word_table(result.words, bool(result.interventions), width))
    else:
        sections.append(_token_table(result, width))
    if result.regions:
        sections.append(_region_table(result.regions, bool(result.interventions), width))
    return stacked([*sections, _totals(result, width)])


def ranking_lines(result: Ranking, width: int) -> list[Line]:
    choices = result.best_first
    columns = [Column("choice", [(short_token(choice.text, width // 2), "bold") for choice in choices], "<")]
    if result.interventions:
        columns.append(Column("before", [percent(choice.prob_before or 0) for choice in choices]))
    columns += [
        Column("share", [percent(choice.prob) for choice in choices]),
        bar_column((choice.prob for choice in choices), min(24, width // 5), drop=1),
        Column("logprob", [f"{choice.logprob:.3f}" for choice in choices], drop=2),
        Column("tokens", [(str(len(choice.tokens)), "dim") for choice in choices], drop=3),
    ]
    if result.normalize:
        columns.append(Column(f"per {result.normalize[:-1]}", [f"{choice.ranking_score:.3f}" for choice in choices]))
    notes = [*bos_facts(result.start_token), *(result.interventions or ())]
    return table(columns, width) + (facts(width, *notes) if notes else [])


def ranking_fields(result: Ranking) -> list[str]:
    """Format each choice for a pipe, best first: its text, probability and log-probability, between tabs."""
    return [f"{reversible(choice.text)}\t{choice.prob:.6f}\t{choice.logprob:.6f}" for choice in result.best_first]

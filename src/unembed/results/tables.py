"""Results as flat tables, for CSV and for data frames."""

from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

from unembed.errors import InputError
from unembed.views.escape import label

if TYPE_CHECKING:
    from unembed.results.base import Result
    from unembed.results.candidates import Prediction
    from unembed.results.comparison import Comparison
    from unembed.results.generation import Generation
    from unembed.results.inspection import Inspection, LayerView, Position
    from unembed.results.scores import Ranking, Score
    from unembed.results.vocabulary import Similarity, Tokenization

type Cells = dict[str, Any]
type Spell = Callable[[str, bytes], str]  # how to write a token, given its name and its bytes


def _given(record: object, *names: str) -> Cells:
    return {name: value for name in names if (value := getattr(record, name)) is not None}


def _prediction(each: Prediction, spell: Spell) -> Cells:
    cells = {"rank": each.rank, "id": each.id, "token": spell(each.token, each.bytes), "logit": each.logit}
    cells |= {"logprob": each.logprob, "prob": each.prob}
    if each.sample_prob is not None:
        cells |= {"sample_prob": each.sample_prob, "cut_by": each.cut_by}
    return cells | _given(each, "prob_before", "rank_before")


def _of_one_view(view: LayerView | Position, others: dict[str, list[Prediction]], spell: Spell) -> Iterator[Cells]:
    total = 0.0
    for each in view.top_logprobs:
        total += each.prob
        yield _prediction(each, spell) | {"cumulative": total, "kind": "top"}
    for kind, predictions in (others | {"named": view.named}).items():
        for each in predictions:
            yield _prediction(each, spell) | {"cumulative": None, "kind": kind}


def _candidates(result: Inspection, spell: Spell) -> Iterator[Cells]:
    difference = _given(result, "logit_difference", "logit_difference_before")
    for position in result.positions:
        place = {"position": position.position}
        if position.layers is None:
            others = {"next": [position.next] if position.next else [], "displaced": position.displaced or []}
            yield from (place | cells | difference for cells in _of_one_view(position, others, spell))
        for view in position.layers or ():
            yield from (place | {"layer": view.layer} | cells | difference for cells in _of_one_view(view, {}, spell))


def _parts(result: Inspection, spell: Spell) -> Iterator[Cells]:
    assert result.explanation
    tokens = {product.id: spell(product.token, product.bytes) for product in result.explanation.products}
    for split in result.explanation.attributions:
        for part in split.parts:
            token = {"id": split.id, "token": tokens[split.id]}
            yield token | {"part": part.name, "layer": part.layer, "logit": part.logit, "block": part.block}


def _attention(result: Inspection, spell: Spell) -> Iterator[Cells]:
    for head in result.attention or ():
        for query, weights in enumerate(head.pattern):
            for key, weight in enumerate(weights[: query + 1].tolist()):
                yield {"layer": head.layer, "head": head.head, "query": query, "key": key, "weight": weight}


def _records(name: str) -> Callable[[Any, Spell], Iterator[Cells]]:
    return lambda result, spell: (each.to_dict() for each in getattr(result, name))


def _effects(result: Inspection, spell: Spell) -> Iterator[Cells]:
    """A head is spelled as L8H10, since 8.10 would be read as the number 8.1."""
    for each in result.sweep or ():
        site = each.site if each.head is None else f"L{each.layer}H{each.head}"
        numbers = {"change": each.change, "logprob_change": each.logprob_change}
        yield {"site": site} | numbers | {"layer": each.layer, "head": each.head}


def _words(result: Score, spell: Spell) -> Iterator[Cells]:
    for i, word in enumerate(result.words or ()):
        cells = {"index": i} | word.to_dict()
        yield cells | {"surprisal_before": word.surprisal_before} if result.interventions else cells


def _scored_tokens(result: Score, spell: Spell) -> Iterator[Cells]:
    for i, token in enumerate(result.tokens):
        cells = {"index": i, "id": token.id, "token": spell(token.token, token.bytes)}
        yield cells | _given(token, "logprob", "rank", "logprob_before")


def _choices(result: Ranking, spell: Spell) -> Iterator[Cells]:
    labels = [label(choice.text) for choice in result.choices]
    if len(set(labels)) < len(labels):
        labels = [choice.text for choice in result.choices]
    for choice, text in zip(result.choices, labels, strict=True):
        numbers = _given(choice, "logprob", "prob", "normalized", "logprob_before", "prob_before")
        yield {"text": spell(text, text.encode())} | numbers


def _written_tokens(result: Generation, spell: Spell) -> Iterator[Cells]:
    for i, token in enumerate(result.tokens):
        cells = {"index": i, "id": token.id, "token": spell(token.token, token.bytes)}
        yield cells | _given(token, "logprob", "sample_logprob", "entropy")


def _compared_tokens(result: Comparison, spell: Spell) -> Iterator[Cells]:
    for i, token in enumerate(result.tokens):
        cells = {"index": i, "id": token.id, "token": spell(token.token, token.bytes)}
        cells |= {"logprob_a": token.logprobs[0], "logprob_b": token.logprobs[1], "kl": token.kl, "agree": token.agree}
        for name, top in zip(("top_a", "top_b"), token.top_logprobs, strict=True):
            cells[name] = spell(top[0].token, top[0].bytes) if top else None
        yield cells


def _neighbors(result: Similarity, spell: Spell) -> Iterator[Cells]:
    for each in result.neighbors:
        cells = {"id": each.id, "token": spell(each.token, each.bytes)}
        yield cells | _given(each, "cosine", "rise", "logit", "rank", "prob")


def _pieces(result: Tokenization, spell: Spell) -> Iterator[Cells]:
    for i, (number, token, data) in enumerate(zip(result.ids, result.tokens, result.token_bytes, strict=True)):
        yield {"index": i, "id": number, "token": spell(token, data)}


# Each kind of result's tables, with the field that must be there. The first that applies is the default.
_TABLES: dict[str, dict[str, tuple[str, Callable[[Any, Spell], Iterator[Cells]]]]] = {
    "Inspection": {
        "sweep": ("sweep", _effects),
        "heads": ("heads", _records("heads")),
        "attention": ("attention", _attention),
        "parts": ("explanation", _parts),
        "candidates": ("positions", _candidates),
    },
    "Score": {"words": ("words", _words), "tokens": ("tokens", _scored_tokens)},
    "Ranking": {"choices": ("choices", _choices)},
    "Generation": {"tokens": ("tokens", _written_tokens)},
    "Comparison": {"tokens": ("tokens", _compared_tokens)},
    "Similarity": {"neighbors": ("neighbors", _neighbors)},
    "Tokenization": {"tokens": ("ids", _pieces)},
}


def rows_of(result: Result, kind: str | None = None, spell: Spell = lambda name, data: name) -> Iterator[Cells]:
    tables = _TABLES[type(result).__name__]
    at_hand = {name: make for name, (field, make) in tables.items() if getattr(result, field) is not None}
    if kind is not None and kind not in list(at_hand):
        raise InputError(f"This result has no table {kind!r}. It has {', '.join(at_hand)}.")
    return at_hand[kind or next(iter(at_hand))](result, spell)

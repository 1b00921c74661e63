"""Views of the models on disk."""

from pathlib import Path

from unembed.api.inventory import Description, ExpertsDescription, ListedModel
from unembed.systems.resources import format_bytes
from unembed.views.escape import one_line
from unembed.views.formats import counted
from unembed.views.lines import Column, Line, clip_start, length, paragraph, table


def list_lines(models: list[ListedModel], width: int) -> list[Line]:
    prepared = [format_bytes(model.prepared_bytes) if model.prepared_bytes else "" for model in models]
    columns = [
        Column("model", [(clip_start(one_line(model.name), width - 9), "bold") for model in models], "<"),
        Column("alias", [model.alias for model in models], "<", drop=2),
        Column("family", [model.family if model.runnable else ("can't run", "dim") for model in models], "<", drop=1),
        Column("adapter for", [clip_start(one_line(model.base), 30) for model in models], "<", drop=1),
        Column("size", [format_bytes(model.disk_bytes) for model in models]),
        Column("prepared", prepared, drop=1),
    ]
    return table([column for column in columns if any(map(length, column.cells[1:]))], width)


def total_lines(models: list[ListedModel], cache_folder: Path, cache_bytes: int, width: int) -> list[Line]:
    total = format_bytes(sum(model.disk_bytes - model.shared_bytes for model in models))
    notes = [
        f"The total is {total} in {counted(len(models), 'model')}. `unembed models rm MODEL` deletes a download.",
        f"The cache in {one_line(str(cache_folder))} holds {format_bytes(cache_bytes)} more, "
        "which `unembed models clear` frees.",
    ]
    if not all(model.runnable for model in models):
        notes.append("`unembed models show MODEL` says why a model can't run.")
    return [[], *(line for note in notes for line in paragraph(width, (note, "dim")))]


def _expert_rows(experts: ExpertsDescription) -> dict[str, str]:
    return {
        "experts": f"{experts.count} of width {experts.width}, in each of {counted(experts.layers, 'block')}",
        "a token uses": f"{experts.chosen} of a block's experts, and {experts.active_parameters:,} parameters in all",
    }


def description_lines(model: Description) -> list[Line]:
    untied_parameters = model.parameters + model.head_parameters if model.tied else model.parameters
    share = model.head_parameters / untied_parameters
    head = f"{model.head_parameters:,} parameters ({format_bytes(model.head_bytes)}, {share:.0%} of an untied model)"
    some = f", in {model.attention_layers} of the blocks" if model.attention_layers < model.layers else ""
    mlp = f", with an MLP of {model.mlp_width}" if model.mlp_width else ""
    rows = {
        "model": one_line(model.name),
        "folder": one_line(model.path),
        "family": model.family,
        "parameters": f"{model.parameters:,} in {model.dtype} ({format_bytes(model.bytes)} on disk)",
        "blocks": f"{model.layers}, of width {model.width}{mlp}",
        **(_expert_rows(model.experts) if model.experts else {}),
        "attention": f"{model.heads} heads of {model.head_dim}, over {model.kv_heads} KV heads{some}",
        "context": f"{model.context:,} tokens, at {format_bytes(model.kv_bytes_per_token)} of KV cache each",
        "projection": f"{model.vocab_size:,} tokens × {model.width}",
        "tied": f"yes, which saves {head}" if model.tied else f"no; tying would save {head}",
    }
    return [[(label.ljust(max(map(len, rows)) + 2), "dim"), (value, "")] for label, value in rows.items()]

"""Running text with a style for each token."""

from collections.abc import Iterable

from unembed.text.detokenizer import Detokenizer
from unembed.views.lines import Flow, Line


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

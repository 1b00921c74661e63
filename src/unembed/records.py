"""Results as plain data."""

from dataclasses import fields
from functools import cache
from typing import Any, ClassVar, NamedTuple

OPTIONAL = {"optional": True}  # as a field's metadata: leave it out when it is None


@cache
def _layout(kind: Any) -> tuple[list[str], list[str]]:
    """A class's names, and those of them that are optional. What is kept out of `repr` is kept out of this."""
    shown = [field for field in fields(kind) if field.repr]
    return [field.name for field in shown] + list(kind.DERIVED), [f.name for f in shown if f.metadata == OPTIONAL]


def one_level(value: Any) -> Any:
    """What stands in JSON for a value that it has no type for. The parts are left as they are."""
    if isinstance(value, bytes):
        return list(value)
    if not isinstance(value, Record):
        return value.tolist()  # an array
    kind: Any = type(value)
    names, optional = _layout(kind)
    parts = {name: getattr(value, name) for name in names}
    for name in optional:
        if parts[name] is None:
            del parts[name]
    return parts


def _plain(value: Any) -> Any:
    if isinstance(value, Record | bytes) or hasattr(value, "ndim"):
        value = one_level(value)
    if isinstance(value, dict):
        return {key: _plain(part) for key, part in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(part) for part in value]
    return value


class Origin(NamedTuple):
    """What every result says of the model that it came from."""

    model: str
    quantize: str


class Record:
    """A dataclass that is, or is part of, a result."""

    __slots__ = ()
    DERIVED: ClassVar[tuple[str, ...]] = ()  # properties that count as fields

    def to_dict(self) -> dict[str, Any]:
        """What the command prints as JSON."""
        plain: dict[str, Any] = _plain(self)
        return plain

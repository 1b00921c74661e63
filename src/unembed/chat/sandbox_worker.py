"""This program renders chat templates for `sandbox.py`, with limits on its time and memory.

Each line of stdin is a JSON request, and each line of stdout a JSON reply. Templates get the same globals and filters
as in Transformers.
"""

import faulthandler
import json
import sys
from datetime import datetime
from functools import lru_cache
from typing import Any, ClassVar, NoReturn

from jinja2 import Template, exceptions, ext, nodes, parser, sandbox, utils

from unembed.systems import system

_MAX_MEMORY_BYTES = 768 << 20


class _GenerationTag(ext.Extension):
    """{% generation %} marks the assistant's text for training. Here it only has to parse."""

    tags: ClassVar[set[str]] = {"generation"}  # type: ignore[misc]

    def parse(self, parser: parser.Parser) -> list[nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


class _Rejection(Exception):
    pass


def _raise_exception(message: str) -> NoReturn:
    raise _Rejection(message)


def _to_json(value: Any, ensure_ascii: bool = False, indent: Any = None, separators: Any = None, **more: Any) -> str:
    sort_keys = bool(more.get("sort_keys"))
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys)


class _Namespace(utils.Namespace):
    """Jinja's own namespace would let a template set special attributes, such as `__html__`."""

    def __setitem__(self, name: str, value: Any) -> None:
        if name.startswith("_"):
            raise exceptions.SecurityError(f"a namespace can't hold {name!r}")
        super().__setitem__(name, value)


def _namespace(*pairs: Any, **values: Any) -> _Namespace:
    namespace = _Namespace()
    for name, value in dict(*pairs, **values).items():
        namespace[name] = value
    return namespace


@lru_cache(8)
def _compile(source: str) -> Template:
    environment = sandbox.ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[_GenerationTag, ext.loopcontrols]
    )
    environment.filters["tojson"] = _to_json
    environment.globals |= {
        "raise_exception": _raise_exception,
        "strftime_now": lambda pattern: datetime.now().strftime(pattern),
        # These are functions, since from a class a template could reach other classes.
        "namespace": _namespace,
        "dict": lambda *pairs, **values: dict(*pairs, **values),
    }
    return environment.from_string(source)


def _reply(source: str, variables: dict[str, Any], max_length: int) -> dict[str, Any]:
    try:
        text = _compile(source).render(variables)
    except _Rejection as error:
        return {"rejection": str(error)[:500]}
    except MemoryError:
        return {"failure": f"it needs more than {_MAX_MEMORY_BYTES >> 20} MiB of memory", "out_of_memory": True}
    except Exception as error:  # A template can fail in any way.
        return {"failure": f"{type(error).__name__}: {str(error)[:500]}"}
    return {"text": text} if len(text) <= max_length else {"failure": f"it wrote {len(text):,} characters"}


def _serve() -> None:
    system.limit_own_memory(_MAX_MEMORY_BYTES)
    for line in sys.stdin:
        request = json.loads(line)
        faulthandler.dump_traceback_later(request.pop("seconds"), exit=True)  # This works even inside C code.
        reply = json.dumps(_reply(**request))
        faulthandler.cancel_dump_traceback_later()
        sys.stdout.write(reply + "\n")
        sys.stdout.flush()


if __name__ == "__main__":
    _serve()

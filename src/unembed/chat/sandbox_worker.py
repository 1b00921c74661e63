"""Renders chat templates, as a program: a JSON request a line in, and a JSON reply a line out.

A template is a stranger's code. Jinja's sandbox keeps it from the system, but not from using all the time and memory
there is, so it runs here, where both are limited. It has the names that Transformers gives templates.
"""

import faulthandler
import json
import sys
from datetime import datetime
from functools import lru_cache
from typing import Any, ClassVar, NoReturn

from jinja2 import Template, exceptions, ext, nodes, parser, sandbox, utils

from unembed.systems import system

MAX_MEMORY = 768 << 20


class _GenerationTag(ext.Extension):
    """{% generation %} marks the assistant's text for training. Here it only has to parse."""

    tags: ClassVar[set[str]] = {"generation"}  # type: ignore[misc]

    def parse(self, parser: parser.Parser) -> list[nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


class _Refusal(Exception):
    pass


def _refuse(message: str) -> NoReturn:
    raise _Refusal(message)


def _to_json(value: Any, ensure_ascii: bool = False, indent: Any = None, separators: Any = None, **more: Any) -> str:
    sort_keys = bool(more.get("sort_keys"))
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys)


class _Namespace(utils.Namespace):
    """Jinja's own lets a template set attributes that Python gives a meaning, such as __html__."""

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
def _compiled(source: str) -> Template:
    environment = sandbox.ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[_GenerationTag, ext.loopcontrols]
    )
    environment.filters["tojson"] = _to_json
    environment.globals |= {
        "raise_exception": _refuse,
        "strftime_now": lambda pattern: datetime.now().strftime(pattern),
        # Functions, since a class would lead on to other classes.
        "namespace": _namespace,
        "dict": lambda *pairs, **values: dict(*pairs, **values),
    }
    return environment.from_string(source)


def _reply(source: str, variables: dict[str, Any], max_length: int) -> dict[str, str]:
    try:
        text = _compiled(source).render(variables)
    except _Refusal as error:
        return {"refusal": str(error)[:500]}
    except MemoryError:
        return {"failure": f"it needs more than {MAX_MEMORY >> 20} MiB of memory"}
    except Exception as error:  # a template can fail in any way
        return {"failure": f"{type(error).__name__}: {str(error)[:500]}"}
    return {"text": text} if len(text) <= max_length else {"failure": f"it wrote {len(text):,} characters"}


def _serve() -> None:
    system.limit_own_memory(MAX_MEMORY)
    for line in sys.stdin:
        request = json.loads(line)
        faulthandler.dump_traceback_later(request.pop("seconds"), exit=True)  # which works even inside 9 ** 999999999
        reply = json.dumps(_reply(**request))
        faulthandler.cancel_dump_traceback_later()
        sys.stdout.write(reply + "\n")
        sys.stdout.flush()


if __name__ == "__main__":
    _serve()

"""Serves the page's files, and routes its calls to the modules of its views."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

from starlette.requests import Request
from starlette.responses import FileResponse, Response
from starlette.routing import Route

from unembed.server.app import api_route, json_body
from unembed.server.ui import inside, predicting, reading, writing
from unembed.server.ui.calls import Call, CallHandler, CallSender, ServedModel

_WEB = Path(__file__).parents[2] / "web"
# The system's own table of types isn't used, since on Windows it may call JavaScript plain text.
_MEDIA_TYPES = {".html": "text/html", ".css": "text/css", ".js": "text/javascript", ".svg": "image/svg+xml"}
_POLICY = (
    "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; base-uri 'none'; "
    "form-action 'none'; frame-ancestors 'none'; require-trusted-types-for 'script'; trusted-types 'none'"
)
_FILE_HEADERS = {
    "Content-Security-Policy": _POLICY,
    "Cross-Origin-Opener-Policy": "same-origin",
    "Cross-Origin-Resource-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-cache",
}


def _about(call: Call) -> object:
    """Describe the models that are served."""
    described = []
    for model, name in call.models:
        spec = model.checkpoint.spec
        sizes = {"layers": len(spec.layers), "width": spec.width, "vocab": spec.vocab, "context": model.max_positions}
        described.append({"name": name, "title": model.name, **sizes})
    return {"models": described}


# The page posts a JSON object to /ui/NAME.
_CALLS: dict[str, CallHandler] = {
    "about": _about,
    "controls": writing.controls,
    "encode": writing.encode,
    "append": writing.append,
    "score": writing.score,
    "write": writing.write,
    "write-command": writing.write_command,
    "candidates": predicting.candidates,
    "output-layer": predicting.output_layer,
    "inspect": inside.inspect,
    "read": reading.read,
    "compare": reading.compare,
}


async def _send_file(path: Path, request: Request) -> Response:
    return FileResponse(path, headers=_FILE_HEADERS, media_type=_MEDIA_TYPES[path.suffix])


def page_routes(models: Sequence[ServedModel], defaults: dict[str, Any]) -> list[Route]:
    async def start(handler: CallHandler, request: Request) -> Response:
        return CallSender(Call(await json_body(request), models, defaults), handler)

    files = {f"/{path.relative_to(_WEB).as_posix()}": path for path in _WEB.rglob("*") if path.suffix in _MEDIA_TYPES}
    files["/"] = _WEB / "index.html"
    return [
        *(api_route("POST", f"/ui/{name}", partial(start, handler)) for name, handler in _CALLS.items()),
        *(api_route("GET", url, partial(_send_file, path)) for url, path in files.items()),
    ]

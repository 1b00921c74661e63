"""Formats errors as OpenAI does."""

import json
import logging
import traceback
from typing import Any

from starlette.responses import Response

from unembed.errors import NotFinite, PromptTooLong, UnembedError

log = logging.getLogger(__name__)
_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error", 500: "server_error"}


class ApiError(Exception):
    def __init__(self, message: str, param: str | None = None, status: int = 400, code: str | None = None) -> None:
        self.status = status
        kind = _TYPES.get(status, "invalid_request_error")
        self.body = {"error": {"message": message, "type": kind, "param": param, "code": code}}

    def response(self) -> Response:
        return json_response(self.body, self.status, {"Retry-After": "1"} if self.status == 429 else None)


def api_error_for(error: Exception) -> ApiError:
    if isinstance(error, ApiError):
        return error
    if isinstance(error, PromptTooLong):
        return ApiError(str(error), code="context_length_exceeded")
    if isinstance(error, UnembedError):
        return ApiError(str(error), status=500 if isinstance(error, NotFinite) else 400)
    # Only the traceback is logged, since the error's message could quote a prompt.
    log.error("A request failed with %s:\n%s", type(error).__name__, "".join(traceback.format_tb(error.__traceback__)))
    return ApiError(f"The server failed ({type(error).__name__}).", status=500)


def json_response(body: Any, status: int = 200, headers: dict[str, str] | None = None) -> Response:
    return Response(json.dumps(body), status, headers, "application/json")

"""Checks each request's Host, Origin and API key.

Any web page can send requests to this machine's own address, either cross-origin or, through DNS rebinding,
under a name of its own. The Origin check stops the first, and the Host check the second.
"""

import hmac
from ipaddress import ip_address
from typing import NamedTuple
from urllib.parse import urlsplit

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from unembed.server.errors import ApiError


class Access(NamedTuple):
    api_key: str | None
    origins: list[str]
    hosts: list[str]  # names, besides localhost
    serves_page: bool = False  # A page that this server sent may then call it.


def _is_own_address(name: str) -> bool:
    try:
        address = ip_address(name)
    except ValueError:
        return False
    return address.is_loopback or address.is_unspecified


class Guard:
    def __init__(self, app: ASGIApp, access: Access, on_loopback: bool) -> None:
        self._app = app
        self._access = access
        self._on_loopback = on_loopback
        self._names = {"localhost", *(name.lower() for name in access.hosts)}

    def _knows_host(self, host: str) -> bool:
        """Accept IP addresses, which can't be rebound. Off loopback any name passes, since a key is then required."""
        try:
            name = urlsplit(f"//{host}").hostname or ""
        except ValueError:
            return False
        return name in self._names or _is_own_address(name) or not self._on_loopback

    def _rejection(self, scope: Scope) -> ApiError | None:
        headers = Headers(scope=scope)
        if not self._knows_host(host := headers.get("host", "")):
            return ApiError("This server doesn't answer under that name. See --allow-host.", status=403)
        origin, origins = headers.get("origin"), self._access.origins
        is_own_page = self._access.serves_page and origin == f"http://{host}"
        if origin is not None and origin not in origins and "*" not in origins and not is_own_page:
            return ApiError("Web pages from that origin may not call this server. See --allow-origin.", status=403)
        is_preflight = scope["method"] == "OPTIONS" and origin is not None  # which a browser sends with no key
        if self._access.api_key and scope["path"] != "/health" and not is_preflight:
            scheme, _, key = headers.get("authorization", "").partition(" ")
            is_right = hmac.compare_digest(key.encode("latin-1"), self._access.api_key.encode())
            if scheme.lower() != "bearer" or not is_right:
                return ApiError("The API key is missing or wrong.", status=401, code="invalid_api_key")
        return None

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        error = self._rejection(scope)
        await (error.response() if error else self._app)(scope, receive, send)

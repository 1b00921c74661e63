"""Opens the listening socket, and runs the server on it."""

import logging
import signal
import socket
from collections.abc import Callable, Sequence
from contextlib import suppress
from ipaddress import ip_address
from typing import Any

import uvicorn
from starlette.routing import Route

from unembed.api.model import Model
from unembed.errors import InputError, SettingError
from unembed.server.app import application
from unembed.server.connections import SEND_BUFFER_BYTES, TimeoutProtocol
from unembed.server.guard import Access, Guard


def listen(host: str, port: int, has_key: bool) -> socket.socket:
    if not 0 <= port <= 65535:
        raise SettingError(f"`port` must be from 0 to 65535, not {port}.")
    try:
        family, _, _, _, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        if not has_key and not ip_address(address[0]).is_loopback:
            raise InputError(f"Other machines could reach {host}, so give --api-key or set UNEMBED_API_KEY.")
        listener = socket.create_server(address[:2], family=family, backlog=1024)
    except (OSError, UnicodeError) as error:
        raise InputError(f"Can't listen on {host} port {port} ({error}).") from error
    # Without this, a token could wait 40 ms for an earlier one's ACK.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, SEND_BUFFER_BYTES)
    return listener


def url_of(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


def serve_until_stopped(
    listener: socket.socket,
    model: Model,
    aliases: list[str],
    defaults: dict[str, Any],
    access: Access,
    on_ready: Callable[[], None],
    page: Sequence[Route] = (),
) -> None:
    """Serve until SIGTERM or Ctrl-C, and then finish the requests that are running."""
    model.generate([0], max_tokens=8, ignore_eos=True)  # so that the first request doesn't wait for the weights
    with suppress(InputError):
        model.prompts.placeholder(model.defaults.settings({"chat": True}))
    logging.getLogger("unembed").setLevel(logging.ERROR)  # notices can quote a prompt

    on_loopback = ip_address(listener.getsockname()[0]).is_loopback
    app = Guard(application(model, aliases, defaults, access.origins, page), access, on_loopback)
    config = uvicorn.Config(
        app, http=TimeoutProtocol, lifespan="off", ws="none", access_log=False, log_level="error", server_header=False
    )
    server = uvicorn.Server(config)
    # Uvicorn takes the signal over while it runs, and passes it on to this afterwards.
    signal.signal(signal.SIGTERM, lambda number, frame: setattr(server, "should_exit", True))
    on_ready()
    server.run([listener])

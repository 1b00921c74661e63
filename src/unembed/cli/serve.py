"""The `serve` command."""

from typing import Annotated, Any

from unembed.cli.command import command, with_help
from unembed.cli.options import ModelChoice, option
from unembed.cli.setting_options import SettingOptions
from unembed.cli.stderr import tell
from unembed.errors import InputError
from unembed.settings.runtime import RUNTIME


@command
@with_help(
    """
    # Serve at http://127.0.0.1:8000/v1
    unembed serve -m smollm2-instruct
    # Accept other machines' requests, which must send the key
    UNEMBED_API_KEY=secret unembed serve -m smollm2-instruct --host 0.0.0.0
    """,
    common="--model --host --port --api-key --allow-origin --config --adapter --device --threads --quantize",
)
def serve(
    model_choice: ModelChoice,
    typed: Annotated[dict[str, Any], SettingOptions(RUNTIME)],
    host: Annotated[
        str, option("Server", "The address to listen on. Default: 127.0.0.1.", metavar="ADDRESS")
    ] = "127.0.0.1",
    port: Annotated[
        int, option("Server", "The port to listen on; 0 picks a free one. Default: 8000.", metavar="N")
    ] = 8000,
    api_key: Annotated[
        str | None,
        option(
            "Server",
            "The key that clients must send. Required unless the address is a loopback one.",
            env="API_KEY",
            metavar="KEY",
        ),
    ] = None,
    allow_origin: Annotated[
        list[str] | None,
        option("Server", "Let this site's web pages call the server (CORS). Repeatable.", metavar="URL"),
    ] = None,
    allow_host: Annotated[
        list[str] | None,
        option("Server", "Also accept this Host header, as behind a proxy. Repeatable.", metavar="NAME"),
    ] = None,
) -> None:
    """Serve a model over HTTP with an OpenAI-compatible API.

    The settings in a --config preset become the defaults for requests.
    """
    from unembed.cli.setup import Setup
    from unembed.server.guard import Access
    from unembed.server.listening import listen, serve_until_stopped, url_of
    from unembed.settings.call import ALL_BUT_CHAT

    if not 0 <= port <= 65535:
        raise InputError(f"--port must be from 0 to 65535, not {port}.")
    setup = Setup(model_choice, typed, ALL_BUT_CHAT)
    with listen(host, port, has_key=bool(api_key)) as listener:
        loaded = setup.open_model()
        access = Access(api_key or None, allow_origin or [], allow_host or [])
        announcement = f"Serving {loaded.name} at {url_of(listener)}/v1"
        serve_until_stopped(listener, loaded, setup.model_name, setup.settings, access, lambda: tell(announcement))

"""The `serve` command."""

from collections.abc import Sequence
from dataclasses import dataclass

from unembed.cli.command import command
from unembed.cli.options import ModelOptions, option
from unembed.cli.setting_options import RunConfig, setting_options
from unembed.settings.call import ALL_BUT_CHAT
from unembed.settings.runtime import RUNTIME
from unembed.views.progress import write_message


@dataclass
class ServeOptions(ModelOptions):
    host: str = option("Server", "ADDRESS", "The address to listen on. Default: 127.0.0.1.", default="127.0.0.1")
    port: int = option("Server", "N", "The port to listen on; 0 picks a free one. Default: 8000.", default=8000)
    alias: Sequence[str] = option(
        "Server", "NAME", "Also answer requests for this model name. '*' accepts any name.", default=()
    )
    api_key: str | None = option(
        "Server", "KEY", "The key that clients must send. Required unless --host is loopback.", envvar="UNEMBED_API_KEY"
    )
    allow_origin: Sequence[str] = option("Server", "URL", "Let this site's pages call the server (CORS).", default=())
    allow_host: Sequence[str] = option("Server", "NAME", "Also accept this Host header, as behind a proxy.", default=())


@command(
    """
    # Serve at http://127.0.0.1:8000/v1
    unembed serve -m smollm2-instruct
    # Serve a program that asks for another model by name
    unembed serve -m smollm2-instruct --alias '*'
    # Accept other machines' requests, which must send the key
    UNEMBED_API_KEY=secret unembed serve -m smollm2-instruct --host 0.0.0.0
    """,
    common="--model --host --port --alias --api-key --allow-origin --config --adapter --device --threads --quantize",
    settings=setting_options(RUNTIME),
)
def serve(options: ServeOptions) -> None:
    """Serve a model over HTTP with an OpenAI-compatible API.

    The settings in a --config preset become the defaults for requests.
    """
    from unembed.server.guard import Access
    from unembed.server.listening import listen, serve_until_stopped, url_of

    config = RunConfig(options, ALL_BUT_CHAT)
    with listen(options.host, options.port, has_key=bool(options.api_key)) as listener:
        model = config.open_model()
        access = Access(options.api_key or None, list(options.allow_origin), list(options.allow_host))
        message = f"Serving {model.name} at {url_of(listener)}/v1"
        aliases = [config.model_name, *options.alias]
        serve_until_stopped(listener, model, aliases, config.settings, access, lambda: write_message(message))

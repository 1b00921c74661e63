"""The `ui` command."""

from collections.abc import Sequence
from dataclasses import dataclass

from unembed.cli.command import command
from unembed.cli.options import ModelOptions, PresetOptions, model_names, option, switch
from unembed.cli.setting_options import RunConfig, setting_options
from unembed.errors import InputError
from unembed.settings.call import ALL_BUT_CHAT
from unembed.settings.runtime import RUNTIME
from unembed.views.progress import write_message


@dataclass
class UiOptions(PresetOptions):
    model: Sequence[str] = option(
        "Model",
        "MODEL",
        "The model: an alias such as gpt2, a Hugging Face id, a folder, a GGUF file or ollama:NAME. "
        "Give a second to compare the two. Default: smollm2.",
        "--model",
        "-m",
        default=(),
        autocompletion=model_names,
    )
    port: int = option("Server", "N", "The port to listen on; 0 picks a free one. Default: 8800.", default=8800)
    no_open: bool = switch("Server", "Only print the page's address, and don't open a browser.")


@command(
    """
    # Open the page in your browser
    unembed ui
    # Use a chat model
    unembed ui -m smollm2-instruct
    # Also see where two models differ
    unembed ui -m smollm2 -m smollm2-instruct
    """,
    common="--model --port --no-open --config --adapter --device --threads --quantize",
    settings=setting_options(RUNTIME),
)
def ui(options: UiOptions) -> None:
    """Open a page where you can click on any token, and see why the model chose it.

    Only this machine can reach the page. The routes of `unembed serve` are served beside it.
    """
    import os
    import threading
    import webbrowser

    from unembed.server.guard import Access
    from unembed.server.listening import listen, serve_until_stopped, url_of
    from unembed.server.ui.calls import ServedModel
    from unembed.server.ui.routes import page_routes

    if len(options.model) > 2:
        raise InputError(f"--model takes one model or two, but was given {len(options.model)} times.")
    # Typer would split the variable at spaces, as it does for any option that can be repeated.
    names: Sequence[str | None] = options.model or [os.environ.get("UNEMBED_MODEL") or None]
    configs = [
        RunConfig(ModelOptions(options.settings, config=options.config, model=each), ALL_BUT_CHAT) for each in names
    ]
    with listen("127.0.0.1", options.port, has_key=False) as listener:
        models = [ServedModel(config.open_model(), config.model_name) for config in configs]
        for second in models[1:]:
            _ = second.model.engine  # This loads the weights, so that the first comparison doesn't wait for them.
        url = f"{url_of(listener)}/"

        def announce() -> None:
            write_message(f"The page is at {url} (Ctrl-C stops it).")
            if not options.no_open:  # Opening a browser can wait until that browser is closed.
                threading.Thread(target=webbrowser.open, args=[url], daemon=True).start()

        (model, name), defaults = models[0], configs[0].settings
        access = Access(api_key=None, origins=[], hosts=[], serves_page=True)
        serve_until_stopped(listener, model, [name], defaults, access, announce, page_routes(models, defaults))

"""The `chat` command."""

from typing import Annotated, Any

from unembed.cli.command import command
from unembed.cli.options import ChatOptions, ModelChoice
from unembed.cli.output_file import format_for, stdout_to
from unembed.cli.setting_options import SettingOptions
from unembed.errors import InputError
from unembed.settings.call import ALL_BUT_CHAT
from unembed.settings.runtime import RUNTIME

EXAMPLES = (
    "unembed chat",
    'unembed chat --session notes.json --system "Answer briefly."',
    "printf '%s\\n' 'Name a colour.' 'And another.' | unembed chat",
)
_HELP = {"system": "A system message.", "max_tokens": "The most tokens in an answer. Default: no limit."}


@command
def chat(
    options: ChatOptions,
    model_choice: ModelChoice,
    typed: Annotated[dict[str, Any], SettingOptions([*ALL_BUT_CHAT, *RUNTIME], _HELP)],
) -> None:
    """Talk with a model, and see what else it might have said. With stdin piped, each line is a turn."""
    from unembed.cli.setup import Setup

    setup = Setup(model_choice, typed | {"chat": True})

    from unembed.cli.runs.chat_loop import ChatLoop

    options.format = format_for(options.format, options.output, ("json", "jsonl", "csv", "tsv"), is_prose=True)
    if options.format not in (None, "text", "json", "jsonl"):
        raise InputError("A chat is written as text or JSON, not as a table. For a table, use `generate --batch`.")
    with stdout_to(options.output):
        loaded = setup.open_model()
        conversation = loaded.chat(options.session, **setup.settings)
        _ = loaded.engine  # so that any preparing comes before the first question
        ChatLoop(conversation, options).run(loaded.name)

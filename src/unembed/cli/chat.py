"""The `chat` command."""

from typing import Annotated, Any

from unembed.cli.command import command, with_help
from unembed.cli.options import ChatOptions, ModelChoice
from unembed.cli.output import format_for, stdout_to
from unembed.cli.setting_options import SettingOptions
from unembed.errors import InputError
from unembed.settings.call import ALL_BUT_CHAT
from unembed.settings.runtime import RUNTIME

_HELP = {
    "system": "A system message, which tells the model how to behave.",
    "max_tokens": "The most tokens to generate for each answer. Default: no limit.",
}


@command
@with_help(
    r"""
    # Start a conversation
    unembed chat
    # Save the conversation, or continue a saved one
    unembed chat --session notes.json --system "Answer briefly."
    # Send one message for each line of stdin
    printf '%s\n' 'Name a colour.' 'And another.' | unembed chat
    """,
    common="--model --system --session --max-tokens --temperature --seed --think --live --format",
)
def chat(
    options: ChatOptions,
    model_choice: ModelChoice,
    typed: Annotated[dict[str, Any], SettingOptions([*ALL_BUT_CHAT, *RUNTIME], _HELP)],
) -> None:
    """Talk with a model, and see what else it might have said.

    In the conversation, /help lists the commands, and Ctrl-D exits.
    """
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

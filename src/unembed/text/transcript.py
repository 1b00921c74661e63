"""A conversation as a person reads it, rather than in its template's markup."""

from collections.abc import Sequence

from unembed.text.messages import Message
from unembed.text.prompts import Encoded


def transcript(messages: Sequence[Message]) -> str:
    return "\n\n".join(f"{message['role']}: {message['content']}" for message in messages)


def shown_prompt(prompt: Encoded, markup: bool) -> str:
    """What goes before the text that the model writes."""
    if markup or not prompt.messages:
        return prompt.added_start + prompt.text
    if prompt.messages[-1]["role"] == "assistant":
        return transcript(prompt.messages)
    return f"{transcript(prompt.messages)}\n\nassistant: "

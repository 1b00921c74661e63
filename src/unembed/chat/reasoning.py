"""Put the reasoning of earlier answers where a chat template looks for it."""

from unembed.chat.answer_format import ThinkingMarkers
from unembed.chat.messages import Message


def separate_reasoning(message: Message, markers: ThinkingMarkers) -> Message:
    """Move any thinking at the start of an answer's text, as older sessions and other programs have it, out of it."""
    text = message["content"].lstrip()
    if message["role"] != "assistant" or not text.startswith(markers.opening):
        return message
    thinking, _, answer = text.removeprefix(markers.opening).partition(markers.closing)
    reasoning = thinking.removeprefix(markers.after_opening.rstrip()).strip()
    return message | {"content": answer.lstrip()} | ({"reasoning_content": reasoning} if reasoning else {})


def place_reasoning(messages: list[Message], markers: ThinkingMarkers) -> list[Message]:
    """Give each answer's reasoning to the template, which decides whether the model sees it again.

    If the template reads none, it is kept only before calls since the user's last message, which the model is still
    following up.
    """
    last_question = max((i for i, message in enumerate(messages) if message["role"] == "user"), default=-1)
    placed = []
    for index, message in enumerate(messages):
        reasoning = message.get("reasoning_content")
        if reasoning and markers.message_key:
            message = message | {markers.message_key: reasoning}
        elif reasoning and index > last_question and "tool_calls" in message:
            thinking = f"{markers.opening}{markers.after_opening}{reasoning}{markers.before_closing}{markers.closing}"
            message = message | {"content": thinking + markers.after_closing + message["content"]}
        placed.append(message)
    return placed

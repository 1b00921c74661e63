"""A multi-turn chat, with its history and its session file."""

import logging
from bisect import bisect_left
from collections.abc import Generator, Mapping
from contextlib import closing
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol, Unpack

from unembed.api.keywords import GenerateKeywords, expand_keywords
from unembed.chat.answer_parser import AnswerParser
from unembed.chat.call_parser import to_json
from unembed.chat.messages import Message, character_count, to_json_data
from unembed.chat.session import SessionFile
from unembed.decoding.stream import Step, Stream
from unembed.errors import InputError, PromptTooLong
from unembed.prompts import Prompt, PromptEncoder, check_text
from unembed.results.generation import Generation, assistant_message
from unembed.settings.call import EXPLORING, MAX_TEXT_CHARACTERS, SEED_COUNT, Settings, checked, overridden

if TYPE_CHECKING:
    from unembed.decoding.tree import Tree

log = logging.getLogger(__name__)
_RESERVED_ANSWER_TOKENS = 512  # or a quarter of the context, if that is less


class ChatModel(Protocol):
    """The part of a Model that a conversation uses."""

    prompts: PromptEncoder
    max_positions: int

    def stream(self, prompt: Prompt, *args: Any, **settings: Any) -> Stream: ...

    def explore(self, prompt: Prompt, *args: Any, **settings: Any) -> "Tree": ...


class Conversation:
    """A chat, as `Model.chat` returns it. `messages` has its history.

    A turn is a user's message and the answer to it. Earlier turns stay in the prefix cache and aren't computed again.
    """

    def __init__(self, model: ChatModel, session: Path | None, settings: dict[str, Any]) -> None:
        self._model = model
        self._file = SessionFile(session) if session else None
        self.messages: list[Message] = list(self._file.messages) if self._file else []
        self.settings: dict[str, Any] = {}
        self._turns_dropped = 0
        self._answers = 0  # generated so far; answer n uses seed + n
        self._last_ids: list[int] | None = None  # of the last answer, unless it came from the session file
        model.prompts.placeholder(Settings(chat=True))
        self._change(settings)

    def _change(self, changes: dict[str, Any]) -> None:
        kept = {name: value for name, value in self.settings.items() if changes.get(name, value) is not None}
        settings = overridden(kept, checked(changes))
        settings.pop("chat", None)
        system = settings.pop("system", None)
        Settings(**settings)
        self.settings = settings
        if "system" in changes:
            rest = self.messages[1:] if self.messages and self.messages[0]["role"] == "system" else self.messages
            self.messages = rest if system is None else [{"role": "system", "content": system}, *rest]

    @expand_keywords
    def set(self, **settings: Unpack[GenerateKeywords]) -> None:
        """Change settings for later answers. Passing None resets a setting to its default."""
        self._change(dict(settings))
        if "system" in settings:
            self._save(self.messages)

    def _save(self, messages: list[Message]) -> None:
        self.messages = messages
        if self._file:
            self._file.save(messages)

    def _turn_starts(self, messages: list[Message]) -> list[int]:
        return [i for i, message in enumerate(messages) if message["role"] == "user"]

    def _without_first_turns(self, messages: list[Message], count: int) -> list[Message]:
        starts = self._turn_starts(messages)
        return messages[: starts[0]] + messages[starts[min(count, len(starts) - 1)] :] if starts else messages

    def _fits(self, messages: list[Message], tokens: int) -> bool:
        if character_count(messages) > MAX_TEXT_CHARACTERS:
            return False
        try:
            return len(self._model.prompts.encode_for_generation(messages, Settings(**self.settings)).ids) <= tokens
        except PromptTooLong:
            return False

    def _truncated(self, messages: list[Message]) -> list[Message]:
        """Drop the oldest turns if they leave no room in the context for an answer.

        Dropping a turn means prefilling the rest again, so enough are dropped at once to make room for several more.
        """
        limit = self._model.max_positions
        room = min(self.settings.get("max_tokens", _RESERVED_ANSWER_TOKENS), limit // 4)
        most = max(0, len(self._turn_starts(messages)) - 1)
        count = min(self._turns_dropped, most)
        if not self._fits(self._without_first_turns(messages, count), limit - room):
            count += bisect_left(
                range(count, most), True, key=lambda n: self._fits(self._without_first_turns(messages, n), limit // 2)
            )
        if count > self._turns_dropped and self._fits(self._without_first_turns(messages, count), limit):
            turns = "turn 1" if count == 1 else f"turns 1 to {count}"
            log.warning("The context of %d tokens is full, so the model no longer sees %s.", limit, turns)
            self._turns_dropped = count
        return self._without_first_turns(messages, count)

    def _answer(self, messages: list[Message]) -> Stream:
        settings = dict(self.settings)
        if "seed" in settings:
            settings["seed"] = (settings["seed"] + self._answers) % SEED_COUNT
        stream = self._model.stream(self._truncated(messages), **settings)
        self._answers += 1

        def events() -> Generator[Step | Generation]:
            steps: list[tuple[int, str, str]] = []  # a whole Step would keep its logits alive
            result = None
            try:
                with closing(stream):
                    for event in stream:
                        if isinstance(event, Generation):
                            result = event
                        else:
                            steps.append((event.token.id, event.text, event.reasoning))
                            yield event
            finally:  # an answer that is stopped is kept as far as it got
                if steps or result:
                    self._last_ids = [token for token, _, _ in steps if token not in stream.prompt.end_ids]
                    text, reasoning = "".join(step[1] for step in steps), "".join(step[2] for step in steps)
                    self._save([*messages, result.message if result else assistant_message(text, reasoning, None)])
            assert result
            yield result

        return Stream(stream.prompt, events(), stream.before)

    def say(self, text: str) -> Stream:
        """Stream the answer to a message, as `Model.stream` does. The turn is kept once the stream ends."""
        return self._answer([*self.messages, {"role": "user", "content": check_text(text)}])

    def give_results(self, results: Mapping[str, object]) -> Stream:
        """Stream the answer to the results of the last answer's tool calls.

        `results` maps each call's `id` to its result, which is sent as JSON unless it is a string.
        """
        ids = [call.get("id") for call in self.messages[-1].get("tool_calls") or ()] if self.messages else []
        if not ids:
            raise InputError("The last answer has no tool calls.")
        if not isinstance(results, Mapping) or set(results) != set(ids):
            raise InputError(
                f"Give a result for each of the last answer's calls, by its id: {', '.join(map(str, ids))}."
            )
        texts = (each if isinstance(each, str) else to_json(to_json_data(each)) for each in map(results.get, ids))
        replies = [{"role": "tool", "tool_call_id": id, "content": text} for id, text in zip(ids, texts, strict=True)]
        return self._answer([*self.messages, *replies])

    def clear(self) -> None:
        """Forget every turn. The system message and the settings stay."""
        self._last_ids = None
        self._turns_dropped = 0
        self._save([message for message in self.messages[:1] if message["role"] == "system"])

    def _last_answer_start(self) -> int:
        """Return how many messages the last answer replies to, which can end in tools' results."""
        start = self._last_turn_start()
        return (
            max((i for i, each in enumerate(self.messages) if i > start and each["role"] == "tool"), default=start) + 1
        )

    def _last_turn_start(self) -> int:
        starts = self._turn_starts(self.messages)
        if not starts:
            raise InputError("Nothing has been said yet.")
        return starts[-1]

    def retry(self) -> Stream:
        """Stream a new answer to the last message, which replaces the old one."""
        return self._answer(self.messages[: self._last_answer_start()])

    def undo(self) -> str:
        """Take back the last turn, and return its message."""
        start = self._last_turn_start()
        text: str = self.messages[start]["content"]
        self._last_ids = None
        self._turns_dropped = 0  # they may fit again
        self._save(self.messages[:start])
        return text

    def explore(self) -> "Tree":
        """Return the tree of answers to the last message, positioned at the end of the current answer."""
        start = self._last_answer_start()
        settings = {name: value for name, value in self.settings.items() if name in EXPLORING}
        if "think_tokens" in self.settings and self._model.prompts.chat.template.has_thinking_switch:
            settings.setdefault("think", self.settings["think_tokens"] > 0)
        tree = self._model.explore(self._truncated(self.messages[:start]), **settings)
        if self._last_ids is not None:
            for token in self._last_ids:
                tree.forward(token)
        elif self.messages[start:]:
            tree.write(self.messages[-1]["content"])
        return tree

    def take_answer(self, tree: "Tree") -> None:
        """Replace the last answer by the current text of a `tree` from `explore`."""
        text = tree.text.removeprefix(" ") if tree.prompt.strips_space else tree.text
        parser = AnswerParser(tree.prompt.answer_format, tree.settings, id_seed=tree.prompt.text)
        whole = parser.push(text, final=True)
        self._last_ids = [token.id for token in tree.tokens]
        answer = assistant_message(whole.text, whole.reasoning, parser.calls)
        self._save([*self.messages[: self._last_answer_start()], answer])

import json
import os
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from support.checkpoints import save_random
from support.running import ON_WINDOWS, count_rows, error_message, json_lines, run
from support.terminal import Terminal

import unembed
from unembed.chat.session import SessionFile

TEMPLATE = "{% for m in messages %}<|eot|>{{ m.role[0] }}:{{ m.content }}<|end|>{% endfor %}<|eot|>a:"
LETTERS = {"regex": "[xyzq]{12}"}


@pytest.fixture(scope="module")
def talker(tmp_path_factory):
    folder = save_random(tmp_path_factory.mktemp("talker"))
    (folder / "chat_template.jinja").write_text(TEMPLATE)
    return unembed.load(folder)


@pytest.fixture
def chat(talker, tmp_path):
    return "unembed", "chat", "-m", talker.checkpoint.folder, "--session", tmp_path / "talk.json"


def saved(tmp_path):
    return json.loads((tmp_path / "talk.json").read_text("utf-8"))


def test_piped_lines_are_turns_and_a_session_goes_on(chat, talker, tmp_path):
    answers = run(*chat, "-t", 0, "--regex", LETTERS["regex"], "-s", "Be brief", stdin="one\n\n/etc is\n").out.split()
    [last] = json_lines(run(*chat, "-t", 0, "-n", 5, "--format", "json", stdin="three").out)
    messages = saved(tmp_path)
    assert [m["content"] for m in messages] == [
        "Be brief",
        "one",
        answers[0],
        "/etc is",
        answers[1],
        "three",
        last["text"],
    ]
    assert last["text"] == talker.generate(messages[:-1], temperature=0, max_tokens=5).text
    assert ON_WINDOWS or (tmp_path / "talk.json").stat().st_mode & 0o777 == 0o600


def test_a_turn_computes_only_its_new_tokens(talker, monkeypatch):
    conversation = talker.chat(speculate=False, **LETTERS)
    passes = count_rows(talker, monkeypatch)
    for text in ("The cat " * 20, "one", "two"):
        *_, result = conversation.say(text)
    assert sum(passes) < result.usage.total_tokens


def test_retry_undo_and_set(talker):
    conversation = talker.chat(seed=1, **LETTERS)
    first, second = list(conversation.say("hi"))[-1], list(conversation.retry())[-1]
    assert (first.seed, second.seed, first.prompt) == (1, 2, second.prompt)
    assert [m["content"] for m in conversation.messages] == ["hi", second.text]
    conversation.set(regex=None, max_tokens=2, ignore_eos=True)
    assert list(conversation.say("more"))[-1].finish_reason == "length"
    assert (conversation.undo(), conversation.undo(), conversation.messages) == ("more", "hi", [])
    with pytest.raises(unembed.InputError, match="Nothing has been said"):
        conversation.retry()


def test_at_the_contexts_end_it_says_which_turns_it_leaves_out(talker, caplog):
    conversation = talker.chat(system="Stay", **LETTERS)
    for i in range(9):
        *_, result = conversation.say(f"{i}" * 40)
        assert (result.matched, "Stay" in result.prompt) == (True, True)
    assert len(caplog.messages) < 3  # and not at every turn, which would mean reading all again each time
    notice = caplog.messages[-1]
    left_out = int(notice.removesuffix(".").split()[-1])
    assert [f"{i}" * 40 in result.prompt for i in range(9)] == [i >= left_out for i in range(9)]
    with pytest.raises(unembed.InputError, match="Shorten it"):
        conversation.say("z" * 500)
    assert len(conversation.messages) == 19


@pytest.mark.parametrize("content", ["My essay", '{"a": 1}', '[{"role": "user"}]', '[{"role": "user", "content": "a"'])
def test_a_file_that_is_not_a_session_is_left_alone(chat, tmp_path, content):
    (tmp_path / "talk.json").write_text(content)
    assert "not a session" in error_message(*chat, stdin="hi")
    assert (tmp_path / "talk.json").read_text("utf-8") == content


def test_a_session_is_whole_whenever_saving_is_cut_off_and_two_chats_lose_nothing(talker, tmp_path, monkeypatch):
    one, other = (talker.chat(tmp_path / "talk.json", **LETTERS) for _ in range(2))
    list(one.say("first"))
    before = saved(tmp_path)
    list(other.say("other"))
    [aside] = tmp_path.glob("talk-*.json")
    assert (saved(tmp_path), json.loads(aside.read_text("utf-8"))) == (before, other.messages)
    monkeypatch.setattr(os, "fsync", lambda descriptor: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        list(one.say("second"))
    assert saved(tmp_path) == before


def test_in_a_terminal_ctrl_c_stops_the_answer_and_commands_work(smollm, tmp_path):
    with Terminal("unembed", "chat", "--session", tmp_path / "talk.json", "--ignore-eos", "-t", 0, rows=60) as terminal:

        def type_in(keys, then):
            terminal.wait_for_prompt()
            terminal.press(keys)
            terminal.wait_for(then)

        type_in("Name a colourX\x7f.\r", "drawn")
        terminal.press("\x03")
        terminal.wait_for("Stopped.")
        assert saved(tmp_path)[0]["content"] == "Name a colour."
        assert saved(tmp_path)[1]["content"]
        type_in("/set max-tokens 3\r/retry\r", "cut at the limit of 3")
        type_in("/explore\r", "token 4")
        terminal.press("\x1b[Dq")
        terminal.wait_for("The answer is now")
        assert "im_start" not in terminal.raw.decode(errors="replace")
        assert len(smollm.tokenizer.encode(saved(tmp_path)[1]["content"])) == 2
        type_in("/markup\r", "will be shown")
        type_in("\x1b[A" * 5 + "\r", "<|im_start|>assistant")
        type_in("/undo\r", "Took back: Name a colour.")
        type_in("/nope\r", "No command /nope")
        terminal.wait_for_prompt()
        terminal.press("\x04")
        assert terminal.finish() == 0
    assert len(saved(tmp_path)) == 2


@pytest.mark.parametrize(("options", "shown"), [([], "user: hi\n\nassistant: x"), (["--markup"], "<|eot|>u:hi<|end|>")])
def test_generate_shows_the_messages_and_the_markup_on_request(talker, options, shown):
    with Terminal("generate", "hi", "--chat", "--choice", "x", "-m", talker.checkpoint.folder, *options) as terminal:
        terminal.finish()
    assert terminal.text.startswith(shown)


def test_turns_that_were_left_out_come_back_after_undo(talker):
    conversation = talker.chat(**LETTERS)
    list(conversation.say("first"))
    while "first" in list(conversation.say("The cat " * 5))[-1].prompt:
        pass
    while len(conversation.messages) > 2:
        conversation.undo()
    assert "first" in list(conversation.say("again"))[-1].prompt


def test_set_takes_digits_as_a_stop_and_removes_the_system_message(chat, tmp_path):
    typed = "/set stop 5\n/set system\n/set\n//undo\n// note\n"
    assert 'stop ["5"]' in run(*chat, "-s", "Be brief", "-n", 2, stdin=typed).err
    assert [m["content"] for m in saved(tmp_path)[::2]] == ["/undo", "// note"]


def test_a_turn_that_could_not_be_saved_is_saved_with_the_next(talker, tmp_path):
    (folder := tmp_path / "gone").mkdir()
    conversation = talker.chat(folder / "talk.json", **LETTERS)
    folder.rmdir()
    with pytest.raises(unembed.UnembedError, match=r"talk\.json"):
        list(conversation.say("one"))
    folder.mkdir()
    list(conversation.say("two"))
    assert [m["content"] for m in saved(folder)[::2]] == ["one", "two"]


def test_the_live_view_does_not_erase_a_notice(chat, tmp_path):
    with Terminal(*chat, "--regex", LETTERS["regex"]) as terminal:
        terminal.wait_for_prompt()
        (tmp_path / "talk.json").write_text("[]")
        terminal.press("hi\r")
        terminal.wait_for("Something else")
        terminal.wait_for_prompt()
        terminal.press("\x04")
        terminal.finish()
    assert "Something else has changed" in "".join(terminal.screen.display)


def test_two_conversations_that_save_at_the_same_moment_are_both_kept(tmp_path):
    def save(session, text):
        barrier.wait()
        session.save([{"role": "user", "content": text}])

    barrier = threading.Barrier(2)
    for attempt in range(20):
        sessions = [SessionFile(tmp_path / f"{attempt}.json") for _ in range(2)]
        with ThreadPoolExecutor(2) as pool:
            list(pool.map(save, sessions, "ab"))
        assert [json.loads(each.path.read_text())[0]["content"] for each in sessions] == ["a", "b"]


def test_what_a_killed_save_left_is_cleaned_up(tmp_path):
    (leftover := tmp_path / ".unembed-0123456789ab.part").write_text("[")
    SessionFile(tmp_path / "talk.json")
    assert not leftover.exists()


def test_a_session_longer_than_any_one_text_may_be_goes_on(talker, tmp_path):
    turn = [{"role": "user", "content": "The cat " * 120}, {"role": "assistant", "content": "sat"}]
    (tmp_path / "talk.json").write_text(json.dumps(turn * 9000))
    list(talker.chat(tmp_path / "talk.json", max_tokens=1).say("Hi"))
    assert len(saved(tmp_path)) == 18_002

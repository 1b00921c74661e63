import asyncio
import subprocess
import time

import pytest
from support.running import count_rows, cpu_seconds, error_message
from support.terminal import Terminal

from unembed.views.explorer import Explorer

PROMPT = "The cat sat on the"


def drive(walk, script, size=(80, 24)):
    async def main():
        app = Explorer(walk, 5, walk.prompt_text)
        async with app.run_test(size=size) as pilot:
            await script(app, pilot.press)
        return app.return_value

    return asyncio.run(main())


def shown(app):
    return "\n".join(app.canvas.render_line(y).text for y in range(app.canvas.size.height))


def test_arrows_walk_the_tree_and_visited_nodes_need_no_forward_pass(model, monkeypatch):
    passes = count_rows(model, monkeypatch)
    walk = model.explore(PROMPT)

    async def script(app, press):
        first, second = (found.id for found in app.candidates[:2])
        await press("right", "right", "right")
        greedy = walk.ids
        await press("left", "left", "left", "left", "down", "right")
        assert (greedy[-3], walk.ids[len(walk.prompt.ids) :]) == (first, [second])
        await press("tab")
        assert walk.ids == greedy
        walk.peek(app.candidates[0].id)
        computed = len(passes)
        await press("left", "left", "left", "right", "right", "right")
        assert (walk.ids, len(passes)) == (greedy, computed)
        assert max(passes[1:]) == 1  # never the prompt again
        await press("q")

    assert drive(walk, script) is True
    assert walk.text == model.generate(PROMPT, temperature=0, max_tokens=3).text


def test_typing_and_sampling_lead_to_the_models_real_distribution(model):
    walk = model.explore(PROMPT, seed=1)

    async def script(app, press):
        await press("right", "left", "t", "space", "m", "a", "t", "q", "enter")
        assert walk.text == " matq"
        expected = model.inspect(f"{PROMPT} matq", top=5).positions[0].top_logprobs
        assert [found.logprob for found in app.candidates] == [found.logprob for found in expected]
        before = len(walk.tokens)
        await press("space", "a")
        assert len(walk.tokens) == before + 11
        await press("t", "x", "escape")
        assert len(walk.tokens) == before + 11
        await press("escape")

    assert drive(walk, script) is False


@pytest.mark.parametrize("size", [(40, 14), (200, 50)])
def test_the_temperature_moves_the_bars(smollm, size):
    async def script(app, press):
        await press("down", "up")
        before = shown(app)
        await press(*["minus"] * 6)
        assert "temperature 0.2" in shown(app)
        assert shown(app).count("█") > before.count("█")
        assert "esc quit" in shown(app)

    drive(smollm.explore(PROMPT), script, size)


def test_the_tree_walked_fills_the_empty_rows(smollm):
    async def script(app, press):
        assert "walked so far" not in shown(app)
        await press("right", "right", "left", "left", "down", "right")
        first, second = (each.token for each in smollm.inspect(PROMPT).positions[0].top_logprobs[:2])
        root, one, other = map(str.rstrip, shown(app).rstrip().splitlines()[-3:])
        assert (root, one[: 2 + len(first)], other) == ("●", f"├─{first}", f"└─{second}◂")

    drive(smollm.explore(PROMPT), script, (80, 40))


def test_a_full_context_is_a_notice(model):
    async def script(app, press):
        await press("right", "right", "right")
        assert "context of 400 tokens is full" in shown(app)

    drive(model.explore("z" * 399), script)


def test_in_a_terminal_it_idles_and_then_prints_the_choice_to_a_pipe(smollm):
    with Terminal("unembed", "explore", "--echo", stdin=subprocess.PIPE, stdout=subprocess.PIPE) as terminal:
        terminal.process.stdin.write(f"{PROMPT} ".encode())
        terminal.process.stdin.close()
        terminal.wait_for("token 1")
        terminal.press("\x1b[C")
        terminal.wait_for("token 2")
        terminal.press("t at qat\r")  # all at once, as if pasted
        terminal.wait_for("bed at qat")
        time.sleep(0.3)
        before = cpu_seconds(terminal.process.pid)
        time.sleep(1)
        assert cpu_seconds(terminal.process.pid) - before < 0.05
        terminal.press("q")
        assert terminal.finish() == 0
        assert terminal.process.stdout.read() == b"The cat sat on the bed at qat\n"


def test_without_a_terminal_it_is_an_error(tiny):
    assert "must be a terminal" in error_message("unembed", "explore", "hi", "-m", tiny)

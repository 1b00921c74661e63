"""Time `unembed ui` in headless Chromium, on the default model: python benchmarks/page.py

A delay runs from the browser's own timestamp of a real click until the frame that shows the answer has been drawn.
The browser shares the model's cores. Needs Playwright, and `chromium` on the PATH.
"""

import random
import re
import shutil
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import numpy as np
from common import argv, scratch
from playwright.sync_api import sync_playwright

LONG = 2000
CANDIDATES, TEXT = ".tab-candidates .result", ".sheet .text"

# This starts to wait for a click, and then for an element that matches `added` to appear inside `parent`.
WATCH = """([parent, added]) => { window.delay = new Promise((resolve) => {
  addEventListener("click", (click) => {
    const observer = new MutationObserver((changes) => {
      if (!changes.some((change) => [...change.addedNodes].some((node) => node.matches?.(added)))) return;
      observer.disconnect();
      requestAnimationFrame(() => setTimeout(() => resolve(performance.now() - click.timeStamp)));
    });
    observer.observe(document.querySelector(parent), { childList: true, subtree: true });
  }, { once: true, capture: true });
}); }"""
RECORD_FRAMES = """() => {
  window.times = [];
  const frame = (time) => { times.push(time); window.recording = requestAnimationFrame(frame); };
  requestAnimationFrame(frame);
}"""


@contextmanager
def opened_page():
    with scratch() as folder:
        preset = Path(folder) / "endless.toml"
        preset.write_text("logit_bias = { 0 = -inf }\n")  # The end token is banned, so that texts reach their length.
        command = argv("unembed", "ui", "--port", 0, "--no-open", "--config", preset)
        with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server, sync_playwright() as driver:
            try:
                url = next(found[0] for line in server.stderr if (found := re.search(r"http://\S+/", line)))
                browser = driver.chromium.launch(executable_path=shutil.which("chromium"))
                page = browser.new_page(viewport={"width": 1440, "height": 900})
                page.set_default_timeout(300_000)
                page.goto(url)
                yield page
            finally:
                server.kill()


def wait_until_written(page):
    page.wait_for_function(f"() => document.querySelector('{TEXT}[aria-busy=false] .drawn')", polling=200)
    page.wait_for_timeout(100)


def delay_of_click(page, target, parent, added):
    target.scroll_into_view_if_needed()
    box = target.evaluate("(element) => [...element.getClientRects()].at(-1).toJSON()")
    page.evaluate(WATCH, [parent, added])
    page.mouse.click(box["x"] + box["width"] / 2, box["y"] + box["height"] / 2)
    return page.evaluate("() => delay")


def choose(page, index):
    return delay_of_click(page, page.locator(".drawn:not(.break, :empty)").nth(index), CANDIDATES, ".candidates")


def some_tokens(page, count, among):
    """Pick different tokens from the last `among`."""
    total = page.locator(".drawn:not(.break, :empty)").count()
    return random.Random(0).sample(range(max(1, total - among), total), count)


def clicks(page, count, among):
    delays = []
    for index in some_tokens(page, count, among):
        delays.append(choose(page, index))
        page.wait_for_timeout(100)
    return delays


def branch(page, index):
    choose(page, index)
    page.wait_for_timeout(100)  # No one picks a candidate sooner.
    delay = delay_of_click(page, page.locator("button.candidate:not(:has(.mark))").first, TEXT, ".drawn")
    page.keyboard.press("Escape")
    return delay


def frame_gaps(page, work):
    page.evaluate(RECORD_FRAMES)
    work()
    return np.diff(page.evaluate("() => (cancelAnimationFrame(recording), times)"))


def report(work, milliseconds, target):
    """`target` is a bound on the 95th percentile. A miss is told on stderr, apart from the table."""
    median, high, worst = np.percentile(milliseconds, [50, 95, 100])
    print(f"| {work} | {len(milliseconds):,} | {median:.0f} ms | {high:.0f} ms | {worst:.0f} ms |", flush=True)
    if high > target:
        print(f"Missed: {work} should be within {target} ms", file=sys.stderr, flush=True)


def clicks_and_branches(page, when):
    report(f"A click shows its candidates, {when}", clicks(page, 40, LONG), 50)
    places = sorted(some_tokens(page, 20, 200), reverse=True)
    report(f"A branch shows its first token, {when}", [branch(page, i) for i in places], 150)


def write_long_text(page):
    page.get_by_role("button", name="Write", exact=True).click()
    page.wait_for_timeout(500)
    wait_until_written(page)


def clicks_while_writing(page):
    page.get_by_label("Length").fill(str(4 * LONG))
    page.get_by_role("button", name="Write", exact=True).click()
    page.wait_for_timeout(2000)
    page.locator(TEXT).hover()
    page.mouse.wheel(0, -200)  # The text now stays still.
    delays = clicks(page, 30, 100)
    assert page.get_by_role("button", name="Stop").is_visible()
    return delays


def scroll(page):
    page.locator(TEXT).hover()
    for distance in [-100] * 100 + [100] * 100:
        page.mouse.wheel(0, distance)


def main():
    print("| Work | Count | Median | 95th percentile | Worst |\n|---|---|---|---|---|")
    with opened_page() as page:
        wait_until_written(page)
        clicks_and_branches(page, "in the example")
        page.get_by_text("More settings").click()
        page.get_by_label("Length").fill(str(LONG))
        report(f"Between frames, while {LONG:,} tokens stream", frame_gaps(page, lambda: write_long_text(page)), 20)
        assert page.locator(".drawn").count() == LONG
        report("Between frames, while they scroll", frame_gaps(page, lambda: scroll(page)), 20)
        clicks_and_branches(page, f"in {LONG:,} tokens")
        page.get_by_label("Temperature").press("ArrowRight")  # The candidates must now come from the server.
        report("A click shows its candidates, under new settings", clicks(page, 40, LONG), 50)
        report("A click shows its candidates, while the text streams", clicks_while_writing(page), 50)


if __name__ == "__main__":
    main()

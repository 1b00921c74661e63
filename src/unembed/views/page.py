"""Makes a result into one self-contained web page, for a file or a notebook, from the modules of `unembed ui`."""

import base64
import hashlib
import html
import posixpath
import re
from functools import cache
from pathlib import Path
from typing import Any

from unembed.results.base import Result, ThemeName
from unembed.results.page_records import page_json, page_record
from unembed.views.escape import one_line
from unembed.views.page_sections import notes_of, sections_of

_WEB = Path(__file__).parents[1] / "web"
_STYLES = "style charts writing/tokens output/output inside/inside reading/reading saved/saved"
_IMPORT = re.compile(r'^import \{([^}]*)\} from "(.+?)";$', re.MULTILINE)
_EXPORT = re.compile(r"^export (?=(?:async )?(?:function|const|class) (\w+))", re.MULTILINE)
_COMMENT = re.compile(r"^ */\*\*(?:(?!\*/).)*\*/\n", re.MULTILINE | re.DOTALL)
_MAX_NOTEBOOK_CHARACTERS = 5_000_000
# The frame can't reach the notebook, so it is asked for its height, and answers whenever that changes.
_FIT_FRAME = (
    "window.addEventListener('message', event => { if (event.source === this.contentWindow) "
    "this.style.height = Number(event.data) + 'px' }); this.contentWindow.postMessage('height', '*')"
)


def _link(name: str, linked: dict[str, str]) -> None:
    """Add a module to `linked` after those that it imports, as a function whose result holds its exports."""

    def imported(match: re.Match[str]) -> str:
        other = posixpath.normpath(posixpath.join(posixpath.dirname(name), match[2]))
        if other not in linked:
            _link(other, linked)
        return f'const {{{match[1].replace(" as ", ": ")}}} = modules["{other}"];'

    source = _IMPORT.sub(imported, _COMMENT.sub("", (_WEB / name).read_text("utf-8")))
    exports = ", ".join(_EXPORT.findall(source))
    linked[name] = f'modules["{name}"] = (() => {{\n{_EXPORT.sub("", source)}return {{ {exports} }};\n}})();\n'


@cache
def _script_and_style() -> tuple[str, str]:
    linked: dict[str, str] = {}
    _link("saved/main.js", linked)
    style = "".join((_WEB / f"{name}.css").read_text("utf-8") for name in _STYLES.split())
    return "const modules = {};\n" + "".join(linked.values()), style


def _digest(source: str) -> str:
    return f"'sha256-{base64.b64encode(hashlib.sha256(source.encode()).digest()).decode()}'"


def _data(result: Result, models: list[str]) -> dict[str, Any]:
    """Gather what `web/saved/main.js` draws. A batch row's own fields may be private, and aren't shown."""
    return {
        "kind": type(result).__name__,
        "models": models,
        "result": {name: value for name, value in page_record(result).items() if name != "fields"},
        "before": getattr(result, "display_prompt", None) or getattr(result, "context", None) or "",
        "notes": notes_of(result),
        "sections": sections_of(result),
    }


def html_page(result: Result, models: list[str], theme: ThemeName | None) -> str:
    """Return the page, whose policy lets it run only its own script and load nothing. `models` are names to show."""
    script, style = _script_and_style()
    policy = f"default-src 'none'; script-src {_digest(script)}; style-src {_digest(style)}; base-uri 'none'; "
    policy += "form-action 'none'; require-trusted-types-for 'script'; trusted-types 'none'"
    data = page_json(_data(result, models)).replace("<", "\\u003c")  # so that no token can end the element
    return f"""<!doctype html>
<html lang="en" data-theme="{theme or "auto"}">
<head>
<meta charset="utf-8">
<meta http-equiv="Content-Security-Policy" content="{policy}">
<meta name="viewport" content="width=device-width, initial-scale=1">
<title>{html.escape(" and ".join(models))}</title>
<style>{style}</style>
</head>
<body>
<noscript>This page needs JavaScript.</noscript>
<script type="application/json" id="data">{data}</script>
<script type="module">{script}</script>
</body>
</html>
"""


def notebook_frame(result: Result, models: list[str]) -> str:
    """Put the page in a sandboxed frame. The result's repr stands in for it where a notebook's frames are removed."""
    page, summary = html_page(result, models, None), html.escape(one_line(repr(result)))
    ignored = 'class="mathjax_ignore tex2jax_ignore"'  # or Jupyter would read $ as mathematics
    if len(page) > _MAX_NOTEBOOK_CHARACTERS:
        advice = f'Its page has {len(page) / 1e6:.0f} MB, which is too much for a notebook. Use save("result.html").'
        return f"<p {ignored}><code>{summary}</code><br>{advice}</p>"
    look = "display:block;width:100%;height:32rem;border:0;border-radius:0.75rem"
    frame = f'title="The result" sandbox="allow-scripts" style="{look}" onload="{_FIT_FRAME}"'
    return f'<div {ignored}><iframe {frame} srcdoc="{html.escape(page)}">{summary}</iframe></div>'

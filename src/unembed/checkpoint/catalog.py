"""Locate the packaged `configs/` folder, and read the model aliases and defaults in it."""

import tomllib
from functools import cache
from pathlib import Path
from typing import Any

_PACKAGE = Path(__file__).parents[1]
# A wheel holds the folder inside the package; an editable install leaves it at the top of the checkout.
CONFIGS = _PACKAGE / "configs" if (_PACKAGE / "configs").is_dir() else _PACKAGE.parents[1] / "configs"
MODELS = CONFIGS / "models.toml"


@cache
def _catalog() -> dict[str, Any]:
    return tomllib.loads(MODELS.read_text(encoding="utf-8"))


def aliases() -> dict[str, str]:
    return dict(_catalog()["aliases"])


def default_draft(repo: str) -> str | None:
    """Return the name of the draft model that goes with a repository on the Hub, if any does."""
    drafts: dict[str, str] = _catalog()["drafts"]
    return next((draft for alias, draft in drafts.items() if aliases()[alias].lower() == repo.lower()), None)


def default_model(chat: bool = False) -> str:
    return str(_catalog()["default_chat" if chat else "default"])

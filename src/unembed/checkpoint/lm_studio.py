"""Find models in LM Studio's store, which is only ever read. It has a folder OWNER/REPO for each download."""

from contextlib import suppress
from pathlib import Path

from unembed.checkpoint.config import read_json
from unembed.errors import CheckpointError

PREFIX = "lmstudio:"


def store() -> Path:
    """Return the folder that LM Studio downloads to. A user can move both it and the program's own folder."""
    home = Path.home() / ".lmstudio"
    with suppress(OSError, UnicodeError):
        home = Path((Path.home() / ".lmstudio-home-pointer").read_text("utf-8").strip() or home)
    with suppress(OSError, CheckpointError):
        if isinstance(moved := read_json(home / "settings.json").get("downloadsFolder"), str) and moved:
            return Path(moved)
    return home / "models"


def folders() -> dict[str, Path]:
    """Map the name of every download, with `lmstudio:` before it, to its folder."""
    return {f"{PREFIX}{path.parent.name}/{path.name}": path for path in sorted(store().glob("[!.]*/[!.]*/"))}

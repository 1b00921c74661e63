"""Choose among GGUF files by their names, as llama.cpp's `-hf` does.

A tag is the part of a file's name that gives its quantisation, such as Q4_K_M. In these functions, `names` lists the
files of a folder or Hub repository, with `/` after any subfolder, and `where` is what errors call that place.
"""

import re
from collections.abc import Collection
from pathlib import Path

from unembed.errors import CheckpointError, InputError

SUFFIX = ".gguf"
_PART = re.compile(r"(.+)-(\d{5})-of-(\d{5})\.gguf")
_FINAL_TAG = re.compile(r"[-.]((?:UD-)?\w+)(?:-\d{5}-of-\d{5})?\.gguf$", re.ASCII)
_DEFAULT_TAGS = ("Q4_K_M", "Q4_K", "Q8_0")
# These mark a vision projector, a quantiser's statistics, and llama.cpp's kinds of draft head.
_COMPANION_MARKS = ("mmproj", "imatrix", "mtp-", "dflash-", "eagle3-", "dspark-")


def names_under(folder: Path) -> list[str]:
    """List the GGUF files in a folder and its subfolders."""
    return [path.relative_to(folder).as_posix() for path in folder.rglob(f"*{SUFFIX}") if path.is_file()]


def part_names(name: str) -> list[str]:
    """Return the names of all the parts of a split file, given any one of them. A whole file is its only part."""
    if not (match := _PART.fullmatch(name)) or not 0 < int(match[2]) <= int(match[3]):
        return [name]
    return [f"{match[1]}-{number:05}-of-{match[3]}{SUFFIX}" for number in range(1, int(match[3]) + 1)]


def first_parts(names: Collection[str]) -> list[str]:
    """List the GGUF files in order, with a split one as its first part, even if only another part is there."""
    return sorted({part_names(name)[0] for name in names if name.endswith(SUFFIX) and "/." not in f"/{name}"})


def models(names: Collection[str]) -> list[str]:
    """List the first parts of the files that hold a model, and not something that goes with one."""
    return [name for name in first_parts(names) if not any(mark in Path(name).name for mark in _COMPANION_MARKS)]


def matching(names: Collection[str], tag: str) -> str | None:
    """Return the file that a tag names, or the default one if the tag is empty. A file's own name is a tag too."""
    if tag.endswith(SUFFIX):
        return min((name for name in first_parts(names) if f"/{name}".endswith(f"/{tag}")), key=len, default=None)
    candidates = models(names)
    for each in [tag] if tag else _DEFAULT_TAGS:
        for name in candidates:
            if re.search(f"(^|[-./]){re.escape(each)}[.-]", name, re.IGNORECASE):
                return name
    return candidates[0] if candidates and not tag else None


def tag_of(name: str, names: Collection[str]) -> str:
    """Return a tag that selects the file `name` among `names`."""
    match = _FINAL_TAG.search(name)
    return match[1] if match and matching(names, match[1]) == name else name


def choose(where: str, names: Collection[str], tag: str) -> list[str]:
    """Return the parts of the file that a tag names, or raise an error that lists the tags that there are."""
    if (first := matching(names, tag)) is None:
        tags = ", ".join(tag_of(name, names) for name in models(names))
        hint = f"Its tags are {tags}." if tags else "It has no model in that format."
        raise InputError(f"{where} has no GGUF file for the tag {tag!r}. {hint}")
    return checked_parts(where, names, first)


def checked_parts(where: str, names: Collection[str], name: str) -> list[str]:
    """Return the names of a file's parts, which must all be among `names`."""
    parts = part_names(name)
    if missing := set(parts).difference(names):
        raise CheckpointError(f"{where} lacks {min(missing)}, a part of a split GGUF file. Fetch or copy it again.")
    return parts

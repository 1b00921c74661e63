"""Download models from the Hugging Face Hub.

The client is slow to import, so each function imports what it needs. Its `snapshot_download` isn't used, because that
moves a branch's ref before the files arrive: an interrupted update would leave no model that runs.
"""

import logging
import re
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from huggingface_hub import constants

from unembed.checkpoint import files, gguf_names, hub_cache
from unembed.checkpoint.catalog import aliases
from unembed.checkpoint.config import Config, read_json
from unembed.checkpoint.families import read_spec
from unembed.checkpoint.files import Parts
from unembed.errors import InputError, UnembedError

log = logging.getLogger(__name__)
_TIMEOUT_SECONDS = 30
_OPTIONAL_TIMEOUT_SECONDS = 5  # This applies to files that the model can run without.
_RETRY_DELAYS_SECONDS = (0.5, 1, 2)
_CONVERSION_BOT = "SFconvertbot"
_CONVERSION_TITLE = "Adding `safetensors` variant of this model"
_PEEK_BYTES = 4096
# In a GGUF header, this key is followed by the type of a string, and its length. The rest must not be cut off.
_ARCHITECTURE_ENTRY = re.compile(rb"general\.architecture\x08\0{3}(.)\0{7}(?=.{256})", re.DOTALL)
_RETRY_STATUSES = (408, 429, 500, 502, 503, 504)
_LONGEST_TIMEOUT_SECONDS = 24 * 60 * 60

# A huge timeout is how people ask for none, but one of over 24 days overflows the system call that awaits a connection.
constants.HF_HUB_ETAG_TIMEOUT = min(constants.HF_HUB_ETAG_TIMEOUT, _LONGEST_TIMEOUT_SECONDS)
constants.HF_HUB_DOWNLOAD_TIMEOUT = min(constants.HF_HUB_DOWNLOAD_TIMEOUT, _LONGEST_TIMEOUT_SECONDS)


def offline() -> bool:
    return constants.HF_HUB_OFFLINE


def no_such_model_error(name: str, why: str = "") -> InputError:
    return InputError(
        f"No model {name!r}{why}. Give a folder, a GGUF file, a name under checkpoints/, a Hub id such as owner/name, "
        f"ollama:NAME, or one of {', '.join(aliases())}."
    )


def _http_error(repo: str, status: int) -> UnembedError:
    if status == 429:
        return UnembedError(
            f"Could not download {repo}: the Hub is limiting requests (HTTP 429). Wait, or run `hf auth login`."
        )
    if status in (401, 403, 404):
        return InputError(
            f"Could not download {repo}: the Hub answered HTTP {status}. Check the name, or run `hf auth login`. "
            f"The short names are {', '.join(aliases())}."
        )
    return UnembedError(f"Could not download {repo}: the Hub is failing (HTTP {status}). Try again later.")


@contextmanager
def _translate_errors(repo: str, revision: str) -> Iterator[None]:
    from huggingface_hub import errors

    try:
        yield
    except UnembedError:
        raise
    except errors.GatedRepoError as error:
        raise InputError(
            f"{repo} is gated. Accept its terms at https://huggingface.co/{repo}, then run `hf auth login`."
        ) from error
    except errors.RevisionNotFoundError as error:
        raise InputError(f"{repo} has no revision {revision!r}.") from error
    except (errors.RepositoryNotFoundError, errors.HFValidationError) as error:
        raise no_such_model_error(repo, " on disk or on the Hub (a private one needs `hf auth login`)") from error
    except Exception as error:  # The client lets its HTTP library's errors through, and wraps some of its own.
        for cause in (error, error.__cause__):
            if isinstance(cause, errors.HfHubHTTPError):
                raise _http_error(repo, cause.response.status_code) from error
        raise UnembedError(
            f"Could not download {repo} ({str(error) or type(error).__name__}). "
            "Check the network and the disk, or name a folder that holds the model."
        ) from error


def _list_files(repo: str, revision: str, timeout: float) -> tuple[str, list[str]]:
    """Return a revision's commit and its files. The client retries downloads, but not this request."""
    from huggingface_hub import errors, model_info

    delays = list(_RETRY_DELAYS_SECONDS)
    while True:
        try:
            info = model_info(repo, revision=revision, timeout=timeout)
        except errors.HfHubHTTPError as error:
            if not delays or error.response.status_code not in _RETRY_STATUSES:
                raise
            time.sleep(delays.pop(0))
        else:
            return info.sha or revision, [file.rfilename for file in info.siblings or []]


def _find_conversion(repo: str, commit: str) -> str | None:
    """Return the commit in which the Hub's bot converted `commit` to safetensors, if there already is one."""
    from huggingface_hub import errors, get_repo_discussions, list_repo_commits

    with suppress(errors.HfHubHTTPError):  # A mirror may have no discussions.
        for request in get_repo_discussions(
            repo, author=_CONVERSION_BOT, discussion_type="pull_request", discussion_status="open"
        ):
            if request.author == _CONVERSION_BOT and request.title == _CONVERSION_TITLE and request.git_reference:
                history = [each.commit_id for each in list_repo_commits(repo, revision=request.git_reference)]
                if history[1:2] == [commit]:
                    return history[0]
    return None


def _top_level(names: list[str]) -> list[str]:
    return [name for name in names if "/" not in name]


def _wants_gguf(names: list[str], parts: Parts) -> bool:
    """Return whether a repository's GGUF files are all that it has of these `parts`."""
    top_level = _top_level(names)
    has_other = files.tokenizer_files(top_level) if parts == Parts.TOKENIZER else files.has_safetensors(top_level)
    return not has_other and bool(gguf_names.models(names))


def _check_architecture(repo: str, commit: str, name: str) -> None:
    """Reject a GGUF file before fetching gigabytes, if its first bytes name an architecture that isn't implemented."""
    from huggingface_hub import get_session, hf_hub_url
    from huggingface_hub.utils import build_hf_headers  # type: ignore[attr-defined]

    from unembed.checkpoint.gguf.architectures import check_architecture

    url, headers = hf_hub_url(repo, name, revision=commit), build_hf_headers() | {"Range": f"bytes=0-{_PEEK_BYTES - 1}"}
    with get_session().stream("GET", url, headers=headers, follow_redirects=True, timeout=_TIMEOUT_SECONDS) as response:
        start = next(response.iter_bytes(_PEEK_BYTES), b"")  # If this is an error, the download will report it.
    if match := _ARCHITECTURE_ENTRY.search(start):
        check_architecture(f"{name} in {repo}", start[match.end() :][: ord(match[1])].decode(errors="replace"))


def download(
    repo: str, revision: str = "main", tag: str = "", into: Path | None = None, parts: Parts = Parts.ALL
) -> Path:
    """Download the `parts` of a model to the Hub's cache, or to the folder `into`, and return their folder.

    If there is a `tag`, or the repository has only GGUF files, download a GGUF file and return its first part.
    """
    if offline():
        name = f"{repo}:{tag}" if tag else repo
        raise UnembedError(f"{name} is not on disk, and HF_HUB_OFFLINE forbids downloading it. Unset that once.")
    from huggingface_hub import hf_hub_download

    with _translate_errors(repo, revision):
        commit, names = _list_files(repo, revision, _TIMEOUT_SECONDS)

        def fetch(name: str) -> Path:
            # Fetch by commit. By branch, the first file would move the ref away from the last complete snapshot.
            return Path(hf_hub_download(repo, name, revision=commit, local_dir=into))

        if tag or _wants_gguf(names, parts):
            wanted = gguf_names.choose(repo, names, tag)
            if Parts.CONFIG in parts:
                _check_architecture(repo, commit, wanted[0])
            log.info("Downloading %s from %s", wanted[0], repo)
            first, *_ = map(fetch, wanted)
            if into is None:
                for each in (tag, gguf_names.tag_of(wanted[0], names)):
                    hub_cache.write_ref(repo, hub_cache.gguf_ref(revision, each), commit)
            return first
        if "config.json" in names and Parts.CONFIG in parts:
            read_spec(Config(read_json(fetch("config.json"))))  # Reject the model before fetching gigabytes.
        ref = revision
        has_only_pickles = files.has_only_pickles(_top_level(names))
        if Parts.WEIGHTS in parts and has_only_pickles and (converted := _find_conversion(repo, commit)):
            log.info("%s has only pickles, so the Hub's own conversion to safetensors is used.", repo)
            commit, names = _list_files(repo, converted, _TIMEOUT_SECONDS)
            ref = hub_cache.conversion_ref(revision)
        wanted = files.needed_files(repo, _top_level(names), parts)
        log.info("Downloading %s", repo if Parts.WEIGHTS in parts else f"the tokenizer of {repo}")
        folder = [fetch(name) for name in wanted][-1].parent
        if files.INDEX in wanted:
            for name in files.shard_names(folder / files.INDEX):
                fetch(name)
        if into is None:
            hub_cache.mark_absent(folder, (name for name in files.CONFIG_FILES if name not in names))
            hub_cache.write_ref(repo, ref, commit)
    return folder


def fetch_missing(repo: str, folder: Path, needed: Sequence[str]) -> None:
    """Fetch the config files that a cached snapshot lacks, if one of the `needed` files may be among them.

    Another tool may have downloaded only some of them, and the model would then silently use the wrong defaults.
    """
    unknown = hub_cache.unknown_files(folder, needed)
    if not unknown or offline():
        return
    from huggingface_hub import hf_hub_download

    try:
        with _translate_errors(repo, folder.name):
            commit, names = _list_files(repo, folder.name, _OPTIONAL_TIMEOUT_SECONDS)
            for name in hub_cache.unknown_files(folder, files.CONFIG_FILES):
                if name in names:
                    hf_hub_download(repo, name, revision=commit)
                else:
                    hub_cache.mark_absent(folder, [name])
    except UnembedError:
        log.warning(
            "The Hub can't be asked whether %s has %s. Set HF_HUB_OFFLINE=1 to stop asking.", repo, " or ".join(unknown)
        )

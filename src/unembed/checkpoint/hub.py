"""Fetching models from the Hugging Face Hub."""

import logging
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from huggingface_hub import constants

from unembed.checkpoint import files, hub_cache
from unembed.checkpoint.catalog import aliases
from unembed.checkpoint.config import Config, read_json
from unembed.checkpoint.families import read_spec
from unembed.checkpoint.files import Parts
from unembed.errors import InputError, UnembedError

log = logging.getLogger(__name__)
_PATIENCE = 30  # seconds for the Hub to answer at all
_PATIENCE_FOR_EXTRAS = 5  # the same, when the model can run without what is asked for
_WAITS = (0.5, 1, 2)  # seconds before each further try
_CONVERTER = "SFconvertbot"
_CONVERSION_TITLE = "Adding `safetensors` variant of this model"
_PASSING_FAULTS = (408, 429, 500, 502, 503, 504)


def offline() -> bool:
    return constants.HF_HUB_OFFLINE


def no_such_model(name: str, why: str = "") -> InputError:
    return InputError(
        f"No model {name!r}{why}. Give a folder, a name under checkpoints/, a Hub id such as owner/name, "
        f"or one of {', '.join(aliases())}."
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
def _explained(repo: str, revision: str) -> Iterator[None]:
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
        raise no_such_model(repo, " on disk or on the Hub (a private one needs `hf auth login`)") from error
    except Exception as error:  # the client lets its HTTP library's errors through, and wraps some of its own
        for cause in (error, error.__cause__):
            if isinstance(cause, errors.HfHubHTTPError):
                raise _http_error(repo, cause.response.status_code) from error
        raise UnembedError(
            f"Could not download {repo} ({error or type(error).__name__}). "
            "Check the network and the disk, or name a folder that holds the model."
        ) from error


def _listing(repo: str, revision: str, patience: float) -> tuple[str, list[str]]:
    """The client retries downloads by itself, but not this request."""
    from huggingface_hub import errors, model_info

    waits = list(_WAITS)
    while True:
        try:
            info = model_info(repo, revision=revision, timeout=patience)
        except errors.HfHubHTTPError as error:
            if not waits or error.response.status_code not in _PASSING_FAULTS:
                raise
            time.sleep(waits.pop(0))
        else:
            return info.sha or revision, [file.rfilename for file in info.siblings or [] if "/" not in file.rfilename]


def _conversion(repo: str, commit: str) -> str | None:
    """The pull request in which the Hub's own bot converted this commit's pickles. None is ever asked for."""
    from huggingface_hub import errors, get_repo_discussions, list_repo_commits

    with suppress(errors.HfHubHTTPError):  # a mirror may have no discussions
        for request in get_repo_discussions(
            repo, author=_CONVERTER, discussion_type="pull_request", discussion_status="open"
        ):
            if request.author == _CONVERTER and request.title == _CONVERSION_TITLE and request.git_reference:
                history = [each.commit_id for each in list_repo_commits(repo, revision=request.git_reference)]
                if history[1:2] == [commit]:
                    return history[0]
    return None


def _wanted(repo: str, names: list[str], parts: Parts) -> list[str]:
    """Weights come last, so a snapshot that has them has everything."""
    tokenizer = files.tokenizer_files(names)
    settings = [name for name in files.SETTINGS if name in names]
    if parts != Parts.TOKENIZER and files.is_adapter(repo, names, published=True):
        files.check_adapter(repo, names)
        return [*settings, *tokenizer, files.ADAPTER_CONFIG, files.ADAPTER_WEIGHTS]
    weights = [files.main_weights(repo, names, published=True)] if Parts.WEIGHTS in parts else []
    if Parts.TOKENIZER in parts and not tokenizer:
        raise files.no_tokenizer(repo)
    return [*settings, *tokenizer, *weights]


def download(repo: str, revision: str = "main", into: Path | None = None, parts: Parts = Parts.ALL) -> Path:
    """Fetch only what running the model needs, into the Hub's cache or a folder."""
    if offline():
        raise UnembedError(f"{repo} is not on disk, and HF_HUB_OFFLINE forbids downloading it. Unset that once.")
    from huggingface_hub import hf_hub_download

    with _explained(repo, revision):
        commit, names = _listing(repo, revision, _PATIENCE)

        def fetch(name: str) -> Path:
            # Asked for by branch, the first file would already turn the branch away from the snapshot that works.
            return Path(hf_hub_download(repo, name, revision=commit, local_dir=into))

        if "config.json" in names and Parts.CONFIG in parts:
            read_spec(Config(read_json(fetch("config.json"))))  # refuse before fetching gigabytes
        ref = revision
        if Parts.WEIGHTS in parts and files.has_only_pickles(names) and (converted := _conversion(repo, commit)):
            log.info("%s has only pickles, so the Hub's own conversion to safetensors is used.", repo)
            commit, names = _listing(repo, converted, _PATIENCE)
            ref = hub_cache.conversion_ref(revision)
        wanted = _wanted(repo, names, parts)
        log.info("Downloading %s", repo if Parts.WEIGHTS in parts else f"the tokenizer of {repo}")
        folder = [fetch(name) for name in wanted][-1].parent
        if files.INDEX in wanted:
            for name in files.shard_names(folder / files.INDEX):
                fetch(name)
        if into is None:
            hub_cache.mark_absent(folder, (name for name in files.SETTINGS if name not in names))
            hub_cache.point(repo, ref, commit)
    return folder


def complete(repo: str, folder: Path, needed: Sequence[str]) -> None:
    """Another tool may have left settings out of a snapshot. If it could be any of these, fetch them all."""
    unknown = hub_cache.never_asked_for(folder, needed)
    if not unknown or offline():
        return
    from huggingface_hub import hf_hub_download

    try:
        with _explained(repo, folder.name):
            commit, names = _listing(repo, folder.name, _PATIENCE_FOR_EXTRAS)
            for name in hub_cache.never_asked_for(folder, files.SETTINGS):
                if name in names:
                    hf_hub_download(repo, name, revision=commit)
                else:
                    hub_cache.mark_absent(folder, [name])
    except UnembedError:
        log.warning(
            "The Hub can't be asked whether %s has %s. Set HF_HUB_OFFLINE=1 to stop asking.", repo, " or ".join(unknown)
        )

"""Models on the Hugging Face Hub and in its cache on disk."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from huggingface_hub import constants

from unembed.checkpoint import files
from unembed.checkpoint.config import Config, read_json
from unembed.checkpoint.families import read_spec
from unembed.errors import CheckpointError, InputError, UnembedError

log = logging.getLogger(__name__)
_PATIENCE = 30  # seconds for the Hub to answer at all


def cached(repo: str, revision: str = "main") -> Path | None:
    """The snapshot of a model, if all of it is on disk.

    This reads the cache's documented layout, since importing the client takes longer than a whole warm run.
    """
    root = Path(constants.HF_HUB_CACHE) / f"models--{repo.replace('/', '--')}"
    ref = root / "refs" / revision
    folder = root / "snapshots" / (ref.read_text().strip() if ref.is_file() else revision)
    try:
        files.weight_files(folder)
    except (CheckpointError, FileNotFoundError):
        return None
    return folder


def offline() -> bool:
    return constants.HF_HUB_OFFLINE


def cached_repos() -> list[str]:
    folders = sorted(Path(constants.HF_HUB_CACHE).glob("models--*"))
    return [folder.name.removeprefix("models--").replace("--", "/") for folder in folders]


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
        raise InputError(
            f"No model {repo!r} on disk or on the Hub. Check the name, or run `hf auth login` if it is private."
        ) from error
    except errors.HfHubHTTPError as error:
        status = error.response.status_code
        kind = InputError if status in (401, 403, 404) else UnembedError
        raise kind(f"No model {repo!r} on disk, and the Hub answered HTTP {status}. Check the name.") from error
    except Exception as error:  # the client lets its HTTP library's errors through
        raise UnembedError(
            f"Could not download {repo} ({error or type(error).__name__}). "
            "Check the network and the disk, or give --model a folder."
        ) from error


def download(repo: str, revision: str = "main", into: Path | None = None) -> Path:
    """Fetch only what running the model needs, into the Hub's cache or a folder."""
    if offline():
        raise UnembedError(f"{repo} is not on disk, and HF_HUB_OFFLINE forbids downloading it. Unset that once.")
    from huggingface_hub import hf_hub_download, model_info

    def fetch(name: str) -> Path:
        return Path(hf_hub_download(repo, name, revision=revision, local_dir=into))

    with _explained(repo, revision):
        listing = model_info(repo, revision=revision, timeout=_PATIENCE).siblings or []
        names = [file.rfilename for file in listing if "/" not in file.rfilename]
        if "config.json" in names:
            read_spec(Config(read_json(fetch("config.json"))))  # refuse before fetching gigabytes
        main = files.main_weights(repo, names)
        log.info("Downloading %s", repo)
        # Weights come last, so a snapshot that has them has everything.
        for name in (*files.tokenizer_files(repo, names), *(name for name in files.SETTINGS if name in names)):
            fetch(name)
        path = fetch(main)
        for name in files.shard_names(path) if main == files.INDEX else ():
            fetch(name)
    return path.parent

"""Names and files on the Hugging Face hub."""

import os
from pathlib import Path

from jsparse.offline import is_offline

_FILE_ENDINGS = ".safetensors", ".nfv1", ".delta", ".bin"


def is_hub_name(source: str) -> bool:
    """`owner/model` or `owner/model@revision`. A file or folder of that name wins."""
    if os.path.lexists(source) or source.lower().endswith(_FILE_ENDINGS):
        return False
    from huggingface_hub.utils import validate_repo_id  # A slow import, which most commands are spared.

    try:
        validate_repo_id(source.partition("@")[0])
    except ValueError:
        return False
    return True


def download(name: str, file: str, revision: str | None, *, pinned: bool = True) -> Path | None:
    """A model's file, or `None` if it has none. A `pinned` revision is a commit, whose files never change.

    The library retries, resumes, and falls back on its cache when the hub does not answer.
    """
    from huggingface_hub import errors, hf_hub_download, try_to_load_from_cache

    cached = try_to_load_from_cache(name, file, revision=revision)
    if offline_switch() or (pinned and cached is not None):
        return Path(cached) if isinstance(cached, str) else None
    try:
        return Path(hf_hub_download(name, file, revision=revision))
    except errors.RemoteEntryNotFoundError:
        return None
    except Exception as error:  # Its HTTP library, and so the type of its errors, changes between releases.
        named = isinstance(error, errors.RepositoryNotFoundError | errors.RevisionNotFoundError)
        if not named and getattr(getattr(error.__cause__ or error, "response", None), "status_code", None) == 404:
            return None  # A mirror's answer, without the header that tells the library what is missing.
        cause = explain(error, "model", revision)
    raise ValueError(f"it is no folder or file, and its {file} could not be downloaded: {cause}")


def explain(error: Exception, kind: str, revision: str | None) -> str:
    """Why a model or a data set could not be fetched, and what to do."""
    from huggingface_hub import errors

    log_in = "run hf auth login or set HF_TOKEN"
    if isinstance(error, errors.GatedRepoError):
        return f"the {kind} is gated; accept its terms on its page, then {log_in}"
    if isinstance(error, errors.RepositoryNotFoundError):
        return f"the hub shows no such {kind}; correct the name, or for a private one {log_in}"
    if isinstance(error, errors.RevisionNotFoundError):
        return f"the {kind} has no revision {revision}; give a branch, a tag or a commit"
    reason = " ".join(str(error.__cause__ or error).split())[:300]
    return f"{reason}; check the name and the network, or set JSPARSE_OFFLINE=1 to use only the cache"


def offline_switch() -> str | None:
    """The variable that forbids downloads, if one does."""
    from huggingface_hub import constants

    return "JSPARSE_OFFLINE" if is_offline() else "HF_HUB_OFFLINE" if constants.HF_HUB_OFFLINE else None

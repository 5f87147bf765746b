"""Names and files on the Hugging Face hub."""

import json
import os
from contextlib import suppress
from pathlib import Path

from jsparse.offline import is_offline

TIMEOUT_SECONDS = 30

_FILE_ENDINGS = ".safetensors", ".nfv1", ".delta", ".bin"
_PROMPT_FILES = "tokenizer_config.json", "chat_template.jinja"


def is_hub_name(source: str) -> bool:
    """Tell whether `source` is `owner/model` or `owner/model@revision`. A file or folder of that name wins."""
    if os.path.lexists(source) or source.lower().endswith(_FILE_ENDINGS):
        return False
    from huggingface_hub.utils import validate_repo_id  # Most commands are spared this slow import.

    try:
        validate_repo_id(source.partition("@")[0])
    except ValueError:
        return False
    return True


def download(name: str, file: str, revision: str | None, *, pinned: bool = True) -> Path | None:
    """Return a model's file, or `None` if it has none. A `pinned` revision is a commit, whose files never change.

    The library retries, resumes, and falls back on its cache when the hub does not answer.
    """
    from huggingface_hub import errors, hf_hub_download, try_to_load_from_cache

    cached = try_to_load_from_cache(name, file, revision=revision)
    if cached is not None and (pinned or offline_switch()):
        return Path(cached) if isinstance(cached, str) else None
    snapshot = cached_snapshot(name, "model", revision or "main") if pinned else None
    listed = _listed_files(snapshot) if snapshot else None
    if listed is not None and file not in listed:
        return None
    if switch := offline_switch():
        if snapshot and _would_mislead(snapshot, file, is_listed=listed is not None):
            raise ValueError(f"its {file} is not in the Hugging Face cache, and {switch} is set; go online once")
        return None
    try:
        return Path(hf_hub_download(name, file, revision=revision))
    except errors.RemoteEntryNotFoundError:
        return None
    except Exception as error:  # Its HTTP library, and so the type of its errors, changes between releases.
        is_name_wrong = isinstance(error, errors.RepositoryNotFoundError | errors.RevisionNotFoundError)
        if not is_name_wrong and _status(error) == 404:  # A mirror omits the header that says what is missing.
            _mark_absent(snapshot, file)
            return None
        all_files = files_of(snapshot) if snapshot and not is_refusal(error) else None
        if all_files is not None and file not in all_files:
            return None
        cause = explain(error, "model", revision)
    raise ValueError(f"it is no folder or file, and its {file} could not be downloaded: {cause}")


def cache_of(name: str, kind: str) -> Path:
    """Return the folder of a model or a data set in Hugging Face's cache."""
    from huggingface_hub import constants

    return Path(constants.HF_HUB_CACHE, f"{kind}s--{name.replace('/', '--')}")


def cached_snapshot(name: str, kind: str, revision: str) -> Path | None:
    """Return the folder of the commit that `revision` meant when it was last downloaded."""
    reference = cache_of(name, kind) / "refs" / revision
    snapshot = cache_of(name, kind) / "snapshots" / (reference.read_text().strip() if reference.is_file() else revision)
    return snapshot if snapshot.is_dir() else None


def files_of(snapshot: Path) -> set[str] | None:
    """Return the names of all files of a commit, if the cache tells them. Only a whole download has .gitattributes."""
    listed = _listed_files(snapshot)
    if listed is None and (snapshot / ".gitattributes").is_file():
        return {path.relative_to(snapshot).as_posix() for path in snapshot.rglob("*") if path.is_file()}
    return listed


def is_refusal(error: Exception) -> bool:
    """Tell whether the hub has answered no, which is not the same as being out of reach."""
    return _status(error) in (401, 403, 404)


def _status(error: Exception) -> int | None:
    responses = (getattr(source, "response", None) for source in (error, error.__cause__))
    return next((response.status_code for response in responses if response is not None), None)


def _listed_files(snapshot: Path) -> set[str] | None:
    """Return the list that the library stores when it downloads a snapshot."""
    with suppress(OSError, ValueError, KeyError, TypeError):
        return set(json.loads((snapshot.parents[1] / "trees" / f"{snapshot.name}.json").read_bytes())["files"])
    return None


def _would_mislead(snapshot: Path, file: str, *, is_listed: bool) -> bool:
    """Tell whether taking a file that was never fetched for absent might change how the model is prompted."""
    if file not in _PROMPT_FILES or is_listed:
        return file in _PROMPT_FILES
    settings = snapshot / _PROMPT_FILES[0]
    return files_of(snapshot) is None and not (settings.is_file() and b'"chat_template"' in settings.read_bytes())


def _mark_absent(snapshot: Path | None, file: str) -> None:
    """Leave the mark by which the library's cache knows that a commit has no such file."""
    if snapshot:
        mark = snapshot.parents[1] / ".no_exist" / snapshot.name / file
        with suppress(OSError):
            mark.parent.mkdir(parents=True, exist_ok=True)
            mark.touch()


def explain(error: Exception, kind: str, revision: str | None) -> str:
    """Say why a model or a data set could not be fetched, and what to do."""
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
    """Return the variable that forbids downloads, if one does."""
    from huggingface_hub import constants

    if is_offline():
        return "JSPARSE_OFFLINE"
    return "HF_HUB_OFFLINE" if constants.HF_HUB_OFFLINE else None

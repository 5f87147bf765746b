"""The files of a Hugging Face model: in a folder, or on the hub and all of one commit."""

import functools
import json
import os
from pathlib import Path
from typing import Any

from jsparse.offline import is_offline

CONFIG, GENERATION = "config.json", "generation_config.json"
WEIGHTS, INDEX = "model.safetensors", "model.safetensors.index.json"
TOKENIZER = "tokenizer.json"

_BESIDE_TOKENIZER = "tokenizer_config.json", "special_tokens_map.json", "chat_template.jinja"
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


class HubFiles:
    """Errors do not name `source`: the caller does."""

    def __init__(self, source: str) -> None:
        self.name: str | None = None
        if is_hub_name(source):
            self.name, _, revision = source.partition("@")
            self.folder = _snapshot(self.name, revision or None)
            return
        self.folder = Path(source).expanduser()
        if not self.folder.is_dir():
            raise ValueError("it is neither a folder nor a model's name, such as openai-community/gpt2")
        if (self.folder / "adapter_config.json").exists():
            raise ValueError("it has adapter_config.json, so it is a PEFT adapter; merge that into its model first")

    def find(self, file: str) -> Path | None:
        """The local path of `file`, which is downloaded if need be, or `None` if the model has none."""
        if (self.folder / file).is_file():
            return self.folder / file
        return None if self.name is None else _download(self.name, file, self.folder.name)

    def need(self, file: str, otherwise: str) -> Path:
        if path := self.find(file):
            return path
        if self.name is not None and (switch := _offline_switch()):
            raise ValueError(f"its weights are not all in the Hugging Face cache, and {switch} is set; go online once")
        raise ValueError(otherwise)

    def tokenizer_folder(self) -> Path | None:
        if self.find(TOKENIZER) is None:
            return None
        for file in _BESIDE_TOKENIZER:
            self.find(file)
        return self.folder.resolve()


def read_json(path: Path) -> Any:
    try:
        return json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{path.name} is not JSON ({error}); fetch it again") from None


@functools.cache
def _snapshot(name: str, revision: str | None) -> Path:
    """The cache's folder for the commit that `revision` means, whose hash is its name. A process asks only once."""
    if config := _download(name, CONFIG, revision):
        return config.parent
    if switch := _offline_switch():
        raise ValueError(f"it is no folder or file, and is not in the Hugging Face cache, and {switch} is set")
    raise ValueError(f"it is no folder or file, and its {CONFIG} could not be downloaded, as the hub has none")


def _download(name: str, file: str, revision: str | None) -> Path | None:
    """The library retries, resumes, and falls back on its cache when the hub does not answer."""
    from huggingface_hub import errors, hf_hub_download, try_to_load_from_cache

    cached = try_to_load_from_cache(name, file, revision=revision)
    if _offline_switch():
        return Path(cached) if isinstance(cached, str) else None
    if file != CONFIG and cached is not None:  # What a commit lacks, it lacks for good.
        return Path(cached) if isinstance(cached, str) else None
    try:
        return Path(hf_hub_download(name, file, revision=revision))
    except errors.RemoteEntryNotFoundError:
        return None
    except errors.GatedRepoError:
        cause = "the model is gated; accept its terms on its page, then run hf auth login or set HF_TOKEN"
    except errors.RepositoryNotFoundError:
        cause = "the hub shows no such model; correct the name, or for a private one run hf auth login or set HF_TOKEN"
    except errors.RevisionNotFoundError:
        cause = f"the model has no revision {revision}; give a branch, a tag or a commit"
    except Exception as error:  # Its HTTP library, and so the type of its errors, changes between releases.
        reason = error.__cause__ or error
        if getattr(getattr(reason, "response", None), "status_code", None) == 404:
            return None  # A mirror's answer, without the header that tells the library what is missing.
        cause = " ".join(str(reason).split())[:300]
        cause += "; check the name and the network, or set JSPARSE_OFFLINE=1 to use only the cache"
    raise ValueError(f"it is no folder or file, and its {file} could not be downloaded: {cause}")


def _offline_switch() -> str | None:
    from huggingface_hub import constants

    return "JSPARSE_OFFLINE" if is_offline() else "HF_HUB_OFFLINE" if constants.HF_HUB_OFFLINE else None

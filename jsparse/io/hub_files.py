"""The files of a Hugging Face model: in a folder, or on the hub and all of one commit."""

import contextlib
import functools
import json
from pathlib import Path
from typing import Any

from jsparse.data.hub import download, is_hub_name, offline_switch
from jsparse.data.tokenizers.hub_tokenizer import SENTENCEPIECE, SETTINGS_FILES

CONFIG, GENERATION = "config.json", "generation_config.json"
WEIGHTS, INDEX = "model.safetensors", "model.safetensors.index.json"
TOKENIZER = "tokenizer.json"
TOKEN_IDS = "bos_token_id", "eos_token_id", "pad_token_id"
"""The keys that both configs have."""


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
        return None if self.name is None else download(self.name, file, self.folder.name)

    def need(self, file: str, otherwise: str) -> Path:
        if path := self.find(file):
            return path
        if self.name is not None and (switch := offline_switch()):
            raise ValueError(f"its weights are not all in the Hugging Face cache, and {switch} is set; go online once")
        raise ValueError(otherwise)

    def tokenizer_folder(self) -> Path | None:
        if self.find(TOKENIZER) is None:
            return None
        for file in SETTINGS_FILES:
            self.find(file)
        with contextlib.suppress(ValueError):  # Only an export needs it, and that looks again.
            self.find(SENTENCEPIECE)
        return self.folder.resolve()


def with_commit(source: str) -> str:
    """A hub name as `NAME@COMMIT`, which means the same files for good. A path stays as it is."""
    if not is_hub_name(source):
        return source
    files = HubFiles(source)
    return f"{files.name}@{files.folder.name}"


def read_json(path: Path) -> Any:
    try:
        return json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{path.name} is not JSON ({error}); fetch it again") from None


@functools.cache
def _snapshot(name: str, revision: str | None) -> Path:
    """The cache's folder for the commit that `revision` means, whose hash is its name. A process asks only once."""
    if config := download(name, CONFIG, revision, pinned=False):
        return config.parent
    if switch := offline_switch():
        raise ValueError(f"it is no folder or file, and is not in the Hugging Face cache, and {switch} is set")
    raise ValueError(f"it is no folder or file, and its {CONFIG} could not be downloaded, as the hub has none")

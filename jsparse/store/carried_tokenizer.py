"""The tokenizer that an export of one file or an adapter carries, which may lack what its base has too."""

import copy
import hashlib
import json
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from jsparse.atomic import atomic_write
from jsparse.data.downloads import cache_folder
from jsparse.data.tokenizers.hub_tokenizer import SENTENCEPIECE, TOKENIZER
from jsparse.data.tokenizers.loading import SAVED_FILE, Tokenizer, load_tokenizer
from jsparse.io.weights import Header

_FROM_BASE = "from_base"
_VOCABULARIES = ("tokenizer", "ranks")
_SENTENCEPIECE = "sentencepiece"


def pack(tokenizer: Tokenizer, base_tokenizer: str | None) -> dict[str, Any]:
    """Return `Header.saved_tokenizer`. A vocabulary that the base has too is left out, but the template never is."""
    saved = tokenizer.as_json()
    if saved["kind"] == "huggingface" and "/" not in tokenizer.name:  # It is named after a folder, maybe a user's home.
        saved["name"] = TOKENIZER
    theirs = {} if base_tokenizer is None else load_tokenizer(base_tokenizer).as_json()
    shared = [key for key in _VOCABULARIES if key in saved and saved[key] == theirs.get(key)]
    if saved.get(_SENTENCEPIECE) == theirs.get(_SENTENCEPIECE):  # A Hugging Face export takes it from the base again.
        saved.pop(_SENTENCEPIECE, None)
    return {key: value for key, value in saved.items() if key not in shared} | {_FROM_BASE: shared}


def unpack(export: Path, header: Header, find_base_tokenizer: Callable[[], str | None]) -> str:
    """Return what `load_tokenizer` takes for the export's tokenizer: a folder in the cache, or just its name."""
    if header.saved_tokenizer is None:
        return header.tokenizer
    saved = dict(header.saved_tokenizer)
    shared = saved.pop(_FROM_BASE, [])
    if not isinstance(shared, list) or any(key not in _VOCABULARIES for key in shared):
        raise ValueError(f"{export} is damaged, as its tokenizer is misspelt; export it again")
    base_tokenizer = find_base_tokenizer() if shared else None
    theirs = {} if base_tokenizer is None else load_tokenizer(base_tokenizer).as_json()
    wrong = ValueError(f"the base of {export} lacks the tokenizer that it was trained with; give the right `base`")
    if any(key not in theirs for key in shared):
        raise wrong
    folder = in_cache({SAVED_FILE: json.dumps(saved | {key: theirs[key] for key in shared}).encode()})
    if shared and load_tokenizer(folder).fingerprint != header.tokenizer_fingerprint:
        raise wrong
    return folder


def in_cache(files: Mapping[str, bytes]) -> str:
    """Return a folder of the cache that holds these files of a tokenizer."""
    folder = cache_folder() / "tokenizers" / hashlib.sha256(b"\0".join(files.values())).hexdigest()[:32]
    for name, content in files.items():
        if not (folder / name).is_file():
            with atomic_write(folder / name) as file:
                file.write(content)
    return str(folder)


def with_sentencepiece(tokenizer: Tokenizer, base_tokenizer: str) -> Tokenizer:
    """Return `tokenizer` with its base's `tokenizer.model`, if the two have learnt the same vocabulary."""
    folder = Path(base_tokenizer)
    if folder.is_dir() and not any((folder / name).exists() for name in (SENTENCEPIECE, SAVED_FILE)):
        return tokenizer  # Most bases have none, and loading a tokenizer takes a while.
    theirs = load_tokenizer(base_tokenizer)
    if theirs.sentencepiece is None:
        return tokenizer
    ours, others = (one.as_json().get("tokenizer", {}).get("model") for one in (tokenizer, theirs))
    changed = copy.copy(tokenizer)
    changed.sentencepiece = theirs.sentencepiece if ours == others else None
    return changed

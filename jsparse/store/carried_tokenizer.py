"""The tokenizer inside an export of one file."""

import copy
import hashlib
import json
import tempfile
from pathlib import Path
from typing import Any

from jsparse.atomic import atomic_write
from jsparse.data.downloads import cache_folder
from jsparse.data.tokenizers.loading import SAVED_FILE, Tokenizer, load_tokenizer
from jsparse.io.weights import Header

_FROM_BASE = "from_base"
_VOCABULARIES = ("tokenizer", "ranks")
_SENTENCEPIECE = "sentencepiece"


def pack(tokenizer: Tokenizer, base_tokenizer: str | None = None) -> dict[str, Any]:
    """For `Header.saved_tokenizer`. A vocabulary that the base has too is left out; the template never is."""
    saved = _saved(tokenizer)
    theirs = {} if base_tokenizer is None else _saved(load_tokenizer(base_tokenizer))
    shared = [key for key in _VOCABULARIES if key in saved and saved[key] == theirs.get(key)]
    if saved.get(_SENTENCEPIECE) == theirs.get(_SENTENCEPIECE):  # A Hugging Face export takes it from the base again.
        saved.pop(_SENTENCEPIECE, None)
    return {key: value for key, value in saved.items() if key not in shared} | {_FROM_BASE: shared}


def is_partial(header: Header) -> bool:
    return bool((header.saved_tokenizer or {}).get(_FROM_BASE))


def unpack(export: Path, header: Header, base_tokenizer: str | None) -> str:
    """Return what `load_tokenizer` takes for the export's tokenizer: a folder in the cache, or just its name."""
    if header.saved_tokenizer is None:
        return header.tokenizer
    saved = dict(header.saved_tokenizer)
    theirs = {} if base_tokenizer is None else _saved(load_tokenizer(base_tokenizer))
    shared = saved.pop(_FROM_BASE, [])
    wrong = ValueError(f"the base of {export} lacks the tokenizer that it was trained with; give the right `base`")
    if not isinstance(shared, list) or any(key not in _VOCABULARIES for key in shared):
        raise ValueError(f"{export} is damaged, as its tokenizer is misspelt; export it again")
    if any(key not in theirs for key in shared):
        raise wrong
    content = json.dumps(saved | {key: theirs[key] for key in shared}).encode()
    folder = cache_folder() / "tokenizers" / hashlib.sha256(content).hexdigest()[:32]
    if not (folder / SAVED_FILE).is_file():
        with atomic_write(folder / SAVED_FILE) as file:
            file.write(content)
    if shared and load_tokenizer(folder).fingerprint != header.tokenizer_fingerprint:
        raise wrong
    return str(folder)


def with_sentencepiece(tokenizer: Tokenizer, base_tokenizer: str) -> Tokenizer:
    """`tokenizer` with its base's `tokenizer.model`, if the two have learnt the same vocabulary."""
    theirs = load_tokenizer(base_tokenizer)
    if theirs.sentencepiece is None:
        return tokenizer
    ours, others = (_saved(one).get("tokenizer", {}).get("model") for one in (tokenizer, theirs))
    changed = copy.copy(tokenizer)
    changed.sentencepiece = theirs.sentencepiece if ours == others else None
    return changed


def _saved(tokenizer: Tokenizer) -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as folder:
        tokenizer.save(folder)
        return json.loads(Path(folder, SAVED_FILE).read_bytes())

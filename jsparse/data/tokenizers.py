"""One interface over bytes, tiktoken's encodings and Hugging Face's `tokenizer.json`."""

import abc
import base64
import functools
import hashlib
import json
import os
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import tiktoken
import tokenizers
from numpy.typing import ArrayLike

from jsparse.data import downloads, tiktoken_sources
from jsparse.data.decoding import read_text
from jsparse.data.documents import END_OF_TEXT
from jsparse.formats.atomic import atomic_write

SAVED_FILE = "jsparse_tokenizer.json"
SAVED_VERSION = 1

_USUAL_END_TOKENS = (END_OF_TEXT, "<|end_of_text|>", "</s>", "<eos>", "[SEP]")


class Tokenizer(abc.ABC):
    """Text to ids and back. Text stays text: it is not searched for the spellings of special tokens."""

    name: str
    vocab_size: int
    end_of_text: int | None

    @abc.abstractmethod
    def encode(self, text: str) -> np.ndarray:
        """The ids of `text`, int32 [n], with nothing added before or after."""

    @abc.abstractmethod
    def decode(self, ids: ArrayLike) -> str:
        """The text of `ids` [n]. Half a character, or an id without a token, reads as U+FFFD or as nothing."""

    @abc.abstractmethod
    def _definition(self) -> dict[str, Any]:
        """All that decides the ids, as JSON values."""

    @functools.cached_property
    def separator(self) -> np.ndarray:
        """What stands between two documents: int32 [1], or [0] without an end-of-text token."""
        return np.array([] if self.end_of_text is None else [self.end_of_text], np.int32)

    @functools.cached_property
    def fingerprint(self) -> str:
        """A hash of the vocabulary and its rules, whatever their name or place."""
        return hashlib.sha256(json.dumps(self._definition(), sort_keys=True).encode()).hexdigest()

    def save(self, folder: str | os.PathLike[str]) -> None:
        """Write one file into `folder`, from which `load_tokenizer(folder)` gives this tokenizer without a network."""
        with atomic_write(Path(folder) / SAVED_FILE) as file:
            file.write(json.dumps({"version": SAVED_VERSION, "name": self.name, **self._definition()}).encode())


class ByteTokenizer(Tokenizer):
    """The 256 bytes of UTF-8, and one more id that ends a document."""

    name, vocab_size, end_of_text = "bytes", 257, 256

    def encode(self, text: str) -> np.ndarray:
        return np.frombuffer(text.encode(), np.uint8).astype(np.int32)

    def decode(self, ids: ArrayLike) -> str:
        pieces = (bytes([i]) if 0 <= i < 256 else END_OF_TEXT.encode() if i == 256 else b"" for i in _as_list(ids))
        return b"".join(pieces).decode(errors="replace")

    def _definition(self) -> dict[str, Any]:
        return {"kind": "bytes"}


class TiktokenTokenizer(Tokenizer):
    """Byte-pair encoding in tiktoken, from the arguments of `tiktoken.Encoding`."""

    def __init__(
        self, name: str, *, pat_str: str, mergeable_ranks: dict[bytes, int], special_tokens: dict[str, int]
    ) -> None:
        ids = set(mergeable_ranks.values())
        if len(ids) < len(mergeable_ranks) or any(bytes([byte]) not in mergeable_ranks for byte in range(256)):
            raise ValueError(f"the vocabulary of {name} lacks a byte or gives an id twice; copy it again")
        self._pattern, self._ranks, self._special = pat_str, mergeable_ranks, special_tokens
        self._known = ids | set(special_tokens.values())
        self._encoding = tiktoken.Encoding(
            name, pat_str=pat_str, mergeable_ranks=mergeable_ranks, special_tokens=special_tokens
        )
        self.name, self.vocab_size = name, self._encoding.n_vocab
        self.end_of_text = special_tokens.get(END_OF_TEXT)

    def encode(self, text: str) -> np.ndarray:
        try:
            return self._encoding.encode_to_numpy(text, disallowed_special=()).view(np.int32)
        except ValueError as error:
            if "stack size" not in str(error):
                raise
        # tiktoken's regular expression gives up on a run of a million blanks, but not on half of one.
        return np.concatenate([self.encode(text[: len(text) // 2]), self.encode(text[len(text) // 2 :])])

    def decode(self, ids: ArrayLike) -> str:
        return self._encoding.decode([i for i in _as_list(ids) if i in self._known])

    def _definition(self) -> dict[str, Any]:
        ranks = {base64.b64encode(token).decode(): rank for token, rank in self._ranks.items()}
        return {"kind": "tiktoken", "pattern": self._pattern, "special_tokens": self._special, "ranks": ranks}


class HuggingFaceTokenizer(Tokenizer):
    """The content of a `tokenizer.json`, without its padding, truncation and added start or end tokens."""

    def __init__(self, name: str, content: dict[str, Any], end_token: str | None) -> None:
        self._tokenizer: Any
        self._options = {"add_special_tokens": False}
        try:
            self._tokenizer = tokenizers.Tokenizer.from_str(json.dumps(content | {"padding": None, "truncation": None}))
            if hasattr(self._tokenizer, "compile"):  # From version 1.0 of the library on.
                self._tokenizer = self._tokenizer.compile()
                self._options["encode_special_tokens"] = True
            else:
                self._tokenizer.encode_special_tokens = True
        except Exception as error:  # Before 1.0 it raises no narrower class.
            raise ValueError(error) from None
        vocabulary = self._tokenizer.get_vocab()
        self.name, self.vocab_size, self._content = name, max(vocabulary.values()) + 1, content
        self._end_token = next((token for token in (end_token, *_USUAL_END_TOKENS) if token in vocabulary), None)
        self.end_of_text = vocabulary.get(self._end_token)

    def encode(self, text: str) -> np.ndarray:
        try:
            return np.array(self._tokenizer.encode(text, **self._options).ids, np.int32)
        except Exception as error:
            raise ValueError(f"--tokenizer {self.name} cannot encode the text ({error}); choose another") from None

    def decode(self, ids: ArrayLike) -> str:
        known = [i for i in _as_list(ids) if 0 <= i < self.vocab_size]
        return self._tokenizer.decode(known, skip_special_tokens=False)

    def _definition(self) -> dict[str, Any]:
        return {"kind": "huggingface", "end_token": self._end_token, "tokenizer": self._content}


def load_tokenizer(name_or_path: str | os.PathLike[str]) -> Tokenizer:
    """`bytes`, a tiktoken encoding, a `tokenizer.json` or its folder, or a folder written by `Tokenizer.save`.

    A name wins over a folder of that name; write `./gpt2` for the folder.
    """
    if name_or_path == "bytes":
        return ByteTokenizer()
    names = tiktoken.list_encoding_names()
    if isinstance(name_or_path, str) and name_or_path in names:
        return _load_encoding(name_or_path)
    path = Path(name_or_path).expanduser()
    for file in (path / SAVED_FILE, path / "tokenizer.json", path):
        if file.is_file():
            return _load_file(file)
    raise ValueError(
        f"--tokenizer {name_or_path} is not a tokenizer; "
        f"give a tokenizer.json, a folder that holds one, or one of: bytes, {', '.join(names)}"
    )


def _load_encoding(name: str) -> Tokenizer:
    cached = downloads.cache_folder() / "tokenizers" / name
    try:
        if name == "gpt2":
            return TiktokenTokenizer(name, **tiktoken_sources.gpt2_definition())
        with suppress(ValueError, OSError):
            return _load_file(cached / SAVED_FILE)
        tokenizer = TiktokenTokenizer(name, **tiktoken_sources.definition(name))
    except downloads.Unavailable as error:
        raise downloads.Unavailable(
            f"--tokenizer {name} is not in the cache and could not be downloaded ({error}); "
            "go online once, or give a tokenizer.json or --tokenizer bytes"
        ) from error
    with suppress(OSError):
        tokenizer.save(cached)
    return tokenizer


def _load_file(path: Path) -> Tokenizer:
    try:
        content = _read_json(path)
        if "kind" not in content:
            name = path.absolute().parent.name if path.name == "tokenizer.json" else path.name
            return HuggingFaceTokenizer(name, content, _declared_end_token(path.parent))
        if content["version"] == SAVED_VERSION:
            return _restore(content)
    except (ValueError, KeyError, TypeError, AttributeError, OverflowError, RecursionError) as error:
        raise ValueError(f"{path} is damaged or is not a tokenizer ({error}); copy it again") from None
    raise ValueError(
        f"{path} has version {content['version']}, and this jsparse reads {SAVED_VERSION}; upgrade jsparse"
    )


def _restore(saved: dict[str, Any]) -> Tokenizer:
    match saved["kind"]:
        case "bytes":
            return ByteTokenizer()
        case "huggingface":
            return HuggingFaceTokenizer(saved["name"], saved["tokenizer"], saved["end_token"])
        case "tiktoken":
            ranks = {base64.b64decode(token): rank for token, rank in saved["ranks"].items()}
            return TiktokenTokenizer(
                saved["name"], pat_str=saved["pattern"], mergeable_ranks=ranks, special_tokens=saved["special_tokens"]
            )
    raise ValueError(f"unknown kind {saved['kind']!r}")


def _declared_end_token(folder: Path) -> str | None:
    for path in (folder / "tokenizer_config.json", folder / "special_tokens_map.json"):
        if path.is_file() and (token := _read_json(path).get("eos_token")):
            return token["content"] if isinstance(token, dict) else token
    return None


def _read_json(path: Path) -> Any:
    return json.loads("".join(read_text(path)))


def _as_list(ids: ArrayLike) -> list[int]:
    return np.asarray(ids, np.int64).ravel().tolist()

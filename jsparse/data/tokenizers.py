"""One interface over bytes, tiktoken's encodings and Hugging Face's `tokenizer.json`."""

import abc
import base64
import copy
import functools
import hashlib
import json
import operator
import os
import uuid
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path
from typing import Any, Self

import numpy as np
import tiktoken
import tokenizers
from numpy.typing import ArrayLike

from jsparse.data import downloads, hub_tokenizer, tiktoken_sources
from jsparse.data.chat import ChatEncoder
from jsparse.data.chat_template import PLAIN, ChatTemplate
from jsparse.data.documents import END_OF_TEXT
from jsparse.data.instructions import check_whole, clean_messages
from jsparse.formats.atomic import atomic_write

SAVED_FILE = "jsparse_tokenizer.json"
SAVED_VERSION = 2
MAX_VOCABULARY = 1 << 24

_USUAL_END_TOKENS = (END_OF_TEXT, "<|end_of_text|>", "</s>", "<eos>", "[SEP]")
_COMPILES = hasattr(tokenizers.Tokenizer, "compile")  # From version 1.0 of the library on.


class Tokenizer(abc.ABC):
    """Text to ids and back. Text stays text: it is not searched for the spellings of special tokens."""

    name: str
    vocab_size: int
    special_tokens: Mapping[str, int]
    named_tokens: Mapping[str, str]
    """The spellings that a template knows as `eos_token`, `bos_token` and so on."""
    end_of_text: int | None
    begin_of_text: int | None = None
    """The token that the model expects before every text."""
    chat_template: str | None = None
    """Jinja source. Without one, chats are written with `plain_template`."""

    @abc.abstractmethod
    def encode(self, text: str) -> np.ndarray:
        """The ids of `text`, int32 [n], with nothing added before or after."""

    @abc.abstractmethod
    def decode(self, ids: ArrayLike) -> str:
        """The text of `ids` [n]. Half a character, or an id without a token, reads as U+FFFD or as nothing."""

    @abc.abstractmethod
    def _definition(self) -> dict[str, Any]:
        """All that decides the ids, as JSON values."""

    @abc.abstractmethod
    def _hub_content(self) -> dict[str, Any]:
        """The content of a `tokenizer.json` that gives the same ids."""

    def _encode_parts(self, parts: Sequence[str]) -> np.ndarray:
        """The ids of texts and special tokens, which take turns in `parts`."""
        arrays = [[self.special_tokens[part]] if i % 2 else self.encode(part) for i, part in enumerate(parts)]
        return np.concatenate(arrays).astype(np.int32)

    @functools.cached_property
    def opening(self) -> np.ndarray:
        """What stands before a document: int32 [1], or [0] if the model expects nothing there."""
        return np.array([] if self.begin_of_text is None else [self.begin_of_text], np.int32)

    @functools.cached_property
    def separator(self) -> np.ndarray:
        """What stands between two documents: int32 [1], or [0] without an end-of-text token."""
        return np.array([] if self.end_of_text is None else [self.end_of_text], np.int32)

    @functools.cached_property
    def fingerprint(self) -> str:
        """A hash of the vocabulary and its rules, whatever their name or place."""
        return hashlib.sha256(json.dumps(self._definition(), sort_keys=True).encode()).hexdigest()

    @property
    def plain_template(self) -> str:
        return ("" if self.begin_of_text is None else "{{ bos_token }}") + PLAIN

    @functools.cached_property
    def chat(self) -> ChatEncoder:
        template = ChatTemplate(self.chat_template or self.plain_template, self.named_tokens)
        return ChatEncoder(template, self.special_tokens, self._encode_parts, self.decode)

    @property
    def stop_ids(self) -> tuple[int, ...]:
        """The ids that end an answer: the end of a text, and what the template writes after a turn."""
        endings = sorted(self.special_tokens[token] for token in self.chat.endings())
        return tuple(dict.fromkeys([*self.separator.tolist(), *endings]))

    def encode_chat(self, messages: Sequence[Mapping[str, Any]]) -> np.ndarray:
        """The ids of `messages` up to where the assistant's answer begins, int32 [n]."""
        return self.chat.prompt(clean_messages(messages))

    def with_template(self, chat_template: str | None) -> Self:
        """A copy with another template. The fingerprint stays, as the ids mean the same."""
        changed = copy.copy(self)
        vars(changed).pop("chat", None)
        changed.chat_template = chat_template
        return changed

    def save(self, folder: str | os.PathLike[str]) -> None:
        """Write one file into `folder`, from which `load_tokenizer(folder)` gives this tokenizer without a network."""
        head = {"version": SAVED_VERSION, "name": self.name}
        settings = {"named_tokens": self.named_tokens, "chat_template": self.chat_template}
        with atomic_write(Path(folder) / SAVED_FILE) as file:
            file.write(json.dumps(head | settings | self._definition()).encode())

    def hub_files(self) -> dict[str, bytes]:
        """The files for Transformers' `AutoTokenizer`, by name. `chat_template.jinja` is there if a template is."""
        try:
            content = self._hub_content()
        except ValueError as error:
            raise ValueError(
                f"the tokenizer {self.name} has no exact Hugging Face form, as {error}; "
                "train with gpt2, bytes or a tokenizer.json"
            ) from None
        origin = None if isinstance(self, HuggingFaceTokenizer) else self.name
        return hub_tokenizer.files(content, hub_tokenizer.Settings(dict(self.named_tokens), self.chat_template, origin))


class ByteTokenizer(Tokenizer):
    """The 256 bytes of UTF-8, and one more id that ends a document."""

    name, vocab_size, end_of_text = "bytes", 257, 256

    def __init__(self) -> None:
        self.special_tokens, self.named_tokens = {END_OF_TEXT: 256}, {"eos_token": END_OF_TEXT}

    def encode(self, text: str) -> np.ndarray:
        return np.frombuffer(text.encode(), np.uint8).astype(np.int32)

    def decode(self, ids: ArrayLike) -> str:
        pieces = (bytes([i]) if 0 <= i < 256 else END_OF_TEXT.encode() if i == 256 else b"" for i in _as_list(ids))
        return b"".join(pieces).decode(errors="replace")

    def _definition(self) -> dict[str, Any]:
        return {"kind": "bytes"}

    def _hub_content(self) -> dict[str, Any]:
        return hub_tokenizer.byte_level({bytes([byte]): byte for byte in range(256)}, self.special_tokens)


class TiktokenTokenizer(Tokenizer):
    """Byte-pair encoding in tiktoken, from the arguments of `tiktoken.Encoding`."""

    def __init__(
        self, name: str, *, pat_str: str, mergeable_ranks: dict[bytes, int], special_tokens: dict[str, int]
    ) -> None:
        ids = set(mergeable_ranks.values())
        if len(ids) < len(mergeable_ranks) or any(bytes([byte]) not in mergeable_ranks for byte in range(256)):
            raise ValueError(f"the vocabulary of {name} lacks a byte or gives an id twice; copy it again")
        self._pattern, self._ranks, self.special_tokens = pat_str, mergeable_ranks, special_tokens
        self._known = ids | set(special_tokens.values())
        self._encoding = tiktoken.Encoding(
            name, pat_str=pat_str, mergeable_ranks=mergeable_ranks, special_tokens=special_tokens
        )
        self.name, self.vocab_size = name, self._encoding.n_vocab
        self.end_of_text = special_tokens.get(END_OF_TEXT)
        self.named_tokens = {} if self.end_of_text is None else {"eos_token": END_OF_TEXT}

    def encode(self, text: str) -> np.ndarray:
        try:
            with _encoding_errors(self.name):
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
        return {"kind": "tiktoken", "pattern": self._pattern, "special_tokens": self.special_tokens, "ranks": ranks}

    def _hub_content(self) -> dict[str, Any]:
        if self._pattern != tiktoken_sources.GPT2_PATTERN:
            raise ValueError("it does not cut words as GPT-2 does")
        return hub_tokenizer.byte_level(self._ranks, self.special_tokens)


class HuggingFaceTokenizer(Tokenizer):
    """The content of a `tokenizer.json`, without its padding, truncation and dropout."""

    def __init__(self, name: str, content: dict[str, Any], named_tokens: Mapping[str, str]) -> None:
        self.name, self._content, self._tokenizer = name, content, _compile(content)
        vocabulary = self._tokenizer.get_vocab()
        self.vocab_size = max(vocabulary.values()) + 1
        named = {name: token for name, token in named_tokens.items() if token in vocabulary}
        if end_token := next((t for t in (named.get("eos_token"), *_USUAL_END_TOKENS) if t in vocabulary), None):
            named["eos_token"] = end_token
        self.end_of_text = vocabulary.get(end_token)
        with suppress(ValueError):  # Only the post-processor knows, and a tiny vocabulary may lack the word.
            bare, framed = self.encode("a"), self._ids(self._tokenizer, "a", add_special_tokens=True)
            if len(bare) and framed[0] != bare[0]:
                self.begin_of_text = int(framed[0])
                named.setdefault("bos_token", self._tokenizer.id_to_token(self.begin_of_text))
        marked = [token["content"] for token in content.get("added_tokens") or () if token.get("special")]
        self.named_tokens = named
        self.special_tokens = {token: vocabulary[token] for token in (*marked, *named.values()) if token in vocabulary}

    def encode(self, text: str) -> np.ndarray:
        return self._ids(self._tokenizer, text)

    def decode(self, ids: ArrayLike) -> str:
        known = [i for i in _as_list(ids) if 0 <= i < self.vocab_size]
        return self._tokenizer.decode(known, skip_special_tokens=False)

    def _definition(self) -> dict[str, Any]:
        return {"kind": "huggingface", "end_token": self.named_tokens.get("eos_token"), "tokenizer": self._content}

    def _hub_content(self) -> dict[str, Any]:
        return self._content

    def _encode_parts(self, parts: Sequence[str]) -> np.ndarray:
        """In one call, since the blanks and the start mark of a text can depend on the special tokens around it."""
        tokenizer, aliases, true_ids = self._aliased
        return true_ids[self._ids(tokenizer, "".join(aliases[p] if i % 2 else p for i, p in enumerate(parts)))]

    @functools.cached_property
    def _aliased(self) -> tuple[Any, dict[str, str], np.ndarray]:
        """A twin that knows each special token by an alias that no text holds; the aliases; and its ids as ours."""
        aliases = {token: f"<{uuid.uuid4().hex}>" for token in self.special_tokens}
        given = {token["content"]: token for token in self._content.get("added_tokens") or ()}
        added = [
            tokenizers.AddedToken(
                alias,
                normalized=False,
                **{side: given.get(token, {}).get(side, False) for side in ("lstrip", "rstrip")},
            )
            for token, alias in aliases.items()
        ]
        tokenizer = _compile(self._content, added)
        true_ids = np.arange(self.vocab_size + len(aliases), dtype=np.int32)
        if not set(self._tokenizer.get_vocab().values()).isdisjoint(map(tokenizer.token_to_id, aliases.values())):
            raise ValueError(f"--tokenizer {self.name} has gaps among its ids; for chats, upgrade tokenizers")
        for token, alias in aliases.items():
            true_ids[tokenizer.token_to_id(alias)] = self.special_tokens[token]
        return tokenizer, aliases, true_ids

    def _ids(self, tokenizer: Any, text: str, *, add_special_tokens: bool = False) -> np.ndarray:
        options = {"encode_special_tokens": True} if _COMPILES else {}
        with _encoding_errors(self.name):
            return np.array(tokenizer.encode(text, add_special_tokens=add_special_tokens, **options).ids, np.int32)


@contextmanager
def _library_errors(message: str = "{}") -> Iterator[None]:
    """Before 1.0 `tokenizers` raises plain `Exception`, and a panic in either library's Rust is not even that."""
    try:
        yield
    except BaseException as error:
        if not isinstance(error, Exception) and type(error).__name__ != "PanicException":
            raise
        raise ValueError(str(error).join(message.rsplit("{}", 1))) from None


def _encoding_errors(name: str) -> AbstractContextManager[None]:
    return _library_errors(f"--tokenizer {name} cannot encode the text ({{}}); choose another")


def _compile(content: dict[str, Any], added: Sequence[tokenizers.AddedToken] = ()) -> Any:
    # With dropout, the same text would get other ids each time.
    model = {key: value for key, value in content["model"].items() if key != "dropout"}
    plain = content | {"model": model, "padding": None, "truncation": None}
    with _library_errors():
        tokenizer: Any = tokenizers.Tokenizer.from_str(json.dumps(plain))
        tokenizer.add_tokens(list(added))
        if _COMPILES:
            return tokenizer.compile()
        tokenizer.encode_special_tokens = True
    return tokenizer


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
    for file in (path / SAVED_FILE, path / hub_tokenizer.TOKENIZER, path):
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
    content = hub_tokenizer.read_json(path)
    settings = None if "kind" in content else hub_tokenizer.read_settings(path.parent)
    try:
        version = SAVED_VERSION if settings else operator.index(content["version"])
        if version in (1, SAVED_VERSION):
            name = path.absolute().parent.name if path.name == hub_tokenizer.TOKENIZER else path.name
            tokenizer = _from_hub(name, content, settings) if settings else _restore(content)
            template = settings.chat_template if settings else content.get("chat_template")
            check_whole(tokenizer.name + ("" if template is None else template))
            if tokenizer.vocab_size > MAX_VOCABULARY:
                raise ValueError(f"its ids pass the limit of {MAX_VOCABULARY:,}")
            return tokenizer.with_template(template)
    except (ValueError, KeyError, TypeError, AttributeError, OverflowError, RecursionError) as error:
        cause = f"it lacks {error}" if isinstance(error, KeyError) else error
        raise ValueError(f"{path} is damaged or is not a tokenizer ({cause}); copy it again") from None
    raise ValueError(f"{path} has version {version}, and this jsparse reads up to {SAVED_VERSION}; upgrade jsparse")


def _from_hub(name: str, content: dict[str, Any], settings: hub_tokenizer.Settings) -> Tokenizer:
    """Files that `hub_files` made from another kind give that kind again, and so its fingerprint, unless edited."""
    if settings.origin:
        with suppress(ValueError):
            special = {token["content"]: token["id"] for token in content["added_tokens"]}
            ranks = hub_tokenizer.ranks_of({t: i for t, i in content["model"]["vocab"].items() if t not in special})
            definition = {"pat_str": tiktoken_sources.GPT2_PATTERN, "mergeable_ranks": ranks, "special_tokens": special}
            origin = ByteTokenizer() if settings.origin == "bytes" else TiktokenTokenizer(settings.origin, **definition)
            if (origin._hub_content(), origin.named_tokens) == (content, settings.named_tokens):
                return origin
    return HuggingFaceTokenizer(name, content, settings.named_tokens)


def _restore(saved: dict[str, Any]) -> Tokenizer:
    match saved["kind"]:
        case "bytes":
            return ByteTokenizer()
        case "huggingface":
            named = saved.get("named_tokens", {}) | {"eos_token": saved["end_token"]}
            return HuggingFaceTokenizer(saved["name"], saved["tokenizer"], named)
        case "tiktoken":
            ranks = {base64.b64decode(token): rank for token, rank in saved["ranks"].items()}
            return TiktokenTokenizer(
                saved["name"], pat_str=saved["pattern"], mergeable_ranks=ranks, special_tokens=saved["special_tokens"]
            )
    raise ValueError(f"unknown kind {saved['kind']!r}")


def _as_list(ids: ArrayLike) -> list[int]:
    return np.asarray(ids, np.int64).ravel().tolist()

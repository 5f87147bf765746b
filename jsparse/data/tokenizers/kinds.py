"""The three kinds of tokenizer: bytes, tiktoken's encodings and Hugging Face's `tokenizer.json`."""

import base64
import functools
import json
import uuid
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from typing import Any

import numpy as np
import tiktoken
import tokenizers
from numpy.typing import ArrayLike
from tiktoken_ext.openai_public import r50k_pat_str

from jsparse.data.readers.documents import END_OF_TEXT
from jsparse.data.tokenizers import hub_tokenizer
from jsparse.data.tokenizers.base import Tokenizer

MAX_VOCABULARY = 1 << 24

USUAL_END_TOKENS = (END_OF_TEXT, "<|end_of_text|>", "</s>", "<eos>", "[SEP]")
_COMPILES = hasattr(tokenizers.Tokenizer, "compile")  # From version 1.0 of the library on.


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
        _check_ids(self._known)
        self._encoding = tiktoken.Encoding(
            name, pat_str=pat_str, mergeable_ranks=mergeable_ranks, special_tokens=special_tokens
        )
        self.name, self.vocab_size = name, self._encoding.n_vocab
        self.end_of_text = special_tokens.get(END_OF_TEXT)
        self.named_tokens = {} if self.end_of_text is None else {"eos_token": END_OF_TEXT}

    @functools.cached_property
    def ids(self) -> np.ndarray:
        return np.array(sorted(self._known))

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
        if self._pattern != r50k_pat_str:
            raise ValueError("it does not cut words as GPT-2 does")
        return hub_tokenizer.byte_level(self._ranks, self.special_tokens)


class HuggingFaceTokenizer(Tokenizer):
    """The content of a `tokenizer.json`, without its padding, truncation and dropout.

    `added` are the tokens that its config adds. They are saved apart, so that a delta can leave `content` to its base.
    """

    _converted = False

    def __init__(
        self,
        name: str,
        content: dict[str, Any],
        named_tokens: Mapping[str, str],
        added: Sequence[Mapping[str, Any]] = (),
    ) -> None:
        self._sources = {"tokenizer": content, "added_tokens": hub_tokenizer.missing_tokens(content, added)}
        content = hub_tokenizer.with_added(content, added)
        self.name, self._content, self._tokenizer = name, content, _compile(content)
        vocabulary = self._tokenizer.get_vocab()
        self.vocab_size = max(vocabulary.values()) + 1
        named = {name: token for name, token in named_tokens.items() if token in vocabulary}
        if end_token := next((t for t in (named.get("eos_token"), *USUAL_END_TOKENS) if t in vocabulary), None):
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

    @property
    def added_ids(self) -> frozenset[int]:
        added = (self._tokenizer.token_to_id(token["content"]) for token in self._content.get("added_tokens") or ())
        return super().added_ids.union(added)

    @functools.cached_property
    def ids(self) -> np.ndarray:
        return np.unique(list(self._tokenizer.get_vocab().values()))

    def encode(self, text: str) -> np.ndarray:
        return self._ids(self._tokenizer, text)

    def decode(self, ids: ArrayLike) -> str:
        known = [i for i in _as_list(ids) if 0 <= i < self.vocab_size]
        return self._tokenizer.decode(known, skip_special_tokens=False)

    def _definition(self) -> dict[str, Any]:
        return {"kind": "huggingface", "end_token": self.named_tokens.get("eos_token"), "tokenizer": self._content}

    def _saved_form(self) -> dict[str, Any]:
        return self._definition() | self._sources

    def _hub_content(self) -> dict[str, Any]:
        # Chats match a special token as it is spelled, and not as the normaliser would spell it.
        special = (t for t in self._content.get("added_tokens") or () if t["content"] in self.special_tokens)
        return hub_tokenizer.with_added(self._content, [token | {"normalized": False} for token in special])

    def _encode_parts(self, parts: Sequence[str]) -> np.ndarray:
        # It takes one call, as the blanks and the start mark of a text can depend on the special tokens around it.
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
            raise ValueError(f"`tokenizer` {self.name} has gaps among its ids; for chats, upgrade tokenizers")
        for token, alias in aliases.items():
            true_ids[tokenizer.token_to_id(alias)] = self.special_tokens[token]
        return tokenizer, aliases, true_ids

    def _ids(self, tokenizer: Any, text: str, *, add_special_tokens: bool = False) -> np.ndarray:
        options = {"encode_special_tokens": True} if _COMPILES else {}
        with _encoding_errors(self.name):
            return np.array(tokenizer.encode(text, add_special_tokens=add_special_tokens, **options).ids, np.int32)


@contextmanager
def _library_errors(message: str = "{}") -> Iterator[None]:
    """Raise a `ValueError` for the plain `Exception` of `tokenizers`, and for a panic in either library's Rust."""
    try:
        yield
    except BaseException as error:
        if not isinstance(error, Exception) and type(error).__name__ != "PanicException":
            raise
        raise ValueError(str(error).join(message.rsplit("{}", 1))) from None


def _encoding_errors(name: str) -> AbstractContextManager[None]:
    return _library_errors(f"`tokenizer` {name} cannot encode the text ({{}}); choose another")


def _compile(content: dict[str, Any], added: Sequence[tokenizers.AddedToken] = ()) -> Any:
    # With dropout, the same text would get other ids each time.
    model = {key: value for key, value in content["model"].items() if key != "dropout"}
    plain = content | {"model": model, "padding": None, "truncation": None}
    _check_ids(model["vocab"].values() if isinstance(model["vocab"], dict) else ())
    _check_ids(token["id"] for token in content.get("added_tokens") or ())
    with _library_errors():
        tokenizer: Any = tokenizers.Tokenizer.from_str(json.dumps(plain))
        tokenizer.add_tokens(list(added))
        if _COMPILES:
            return tokenizer.compile()
        tokenizer.encode_special_tokens = True
    return tokenizer


def _check_ids(ids: Iterable[int]) -> None:
    # `tokenizers` makes a table as long as the largest id, and ends the process if that does not fit.
    if max(ids, default=0) >= MAX_VOCABULARY:
        raise ValueError(f"its ids pass the limit of {MAX_VOCABULARY:,}")


def _as_list(ids: ArrayLike) -> list[int]:
    return np.asarray(ids, np.int64).ravel().tolist()

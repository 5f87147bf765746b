"""What every tokenizer can do: text, chats, and writing itself to files."""

import abc
import copy
import functools
import hashlib
import json
import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike

from jsparse.atomic import atomic_write
from jsparse.data.chat import ChatEncoder
from jsparse.data.chat_template import PLAIN, ChatTemplate
from jsparse.data.messages import clean_messages
from jsparse.data.tokenizers import hub_tokenizer

SAVED_FILE = "jsparse_tokenizer.json"
SAVED_VERSION = 2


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
    _converted = True  # Whether `_hub_content` is a translation.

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

    def encode_spelled(self, text: str) -> np.ndarray:
        """As `encode`, but a special token that `text` spells becomes its id."""
        return self._encode_parts(self.spellings.split(text))

    @functools.cached_property
    def spellings(self) -> re.Pattern[str]:
        """Matches any special token, as its one group."""
        return re.compile(f"({'|'.join(map(re.escape, sorted(self.special_tokens, key=len, reverse=True))) or '(?!)'})")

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
        return ChatEncoder(template, self.spellings, self._encode_parts, self.decode)

    @property
    def stop_ids(self) -> tuple[int, ...]:
        """The ids that end an answer: the end of a text, and what the template writes after a turn."""
        endings = sorted(self.special_tokens[token] for token in self.chat.endings)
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
        origin = self.name if self._converted else None
        return hub_tokenizer.files(content, hub_tokenizer.Settings(dict(self.named_tokens), self.chat_template, origin))

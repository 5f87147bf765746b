"""What every tokenizer can do: text, chats, and writing itself to files."""

import abc
import base64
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

from jsparse import migrations
from jsparse.atomic import atomic_write
from jsparse.data.chat.encoding import ChatEncoder
from jsparse.data.chat.template import PLAIN
from jsparse.data.records.messages import clean_messages
from jsparse.data.tokenizers import hub_tokenizer

SAVED_FILE = "jsparse_tokenizer.json"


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
    options: Mapping[str, Any] = {}
    """Settings of `tokenizer_config.json` that change no id, such as `padding_side`."""
    generation: Mapping[str, Any] = {}
    """The `generation_config.json` of the model that it serves."""
    sentencepiece: bytes | None = None
    """The `tokenizer.model` that came with it. Only exports use that, since llama.cpp and Ollama read it."""
    _converted = True  # Whether `_hub_content` is a translation.

    @abc.abstractmethod
    def encode(self, text: str) -> np.ndarray:
        """Return the ids of `text`, int32 [n], with nothing added before or after."""

    @abc.abstractmethod
    def decode(self, ids: ArrayLike) -> str:
        """Return the text of `ids` [n]. Half a character, or an id without a token, reads as U+FFFD or as nothing."""

    @abc.abstractmethod
    def _definition(self) -> dict[str, Any]:
        """Return all that decides the ids, as JSON values."""

    @abc.abstractmethod
    def _hub_content(self) -> dict[str, Any]:
        """Return the content of a `tokenizer.json` that gives the same ids."""

    def decode_after(self, before: Sequence[int] | np.ndarray, ids: Sequence[int] | np.ndarray) -> str:
        """Return the text that `ids` add to those `before` them. Some tokenizers drop the blank that begins a text."""
        head, whole = self.decode(before), self.decode([*before, *ids])
        # With byte fallback, a stray byte also garbles the bytes before it.
        return whole[len(head) :] if whole.startswith(head) else self.decode(ids)

    def _saved_form(self) -> dict[str, Any]:
        return self._definition()

    @functools.cached_property
    def ids(self) -> np.ndarray:
        """The ids that have a token, ascending. There may be gaps."""
        return np.arange(self.vocab_size)

    @property
    def added_ids(self) -> frozenset[int]:
        """The ids of the special tokens, and of others that were added to the learned vocabulary."""
        return frozenset(self.special_tokens.values())

    def _encode_parts(self, parts: Sequence[str]) -> np.ndarray:
        """Return the ids of texts and special tokens, which take turns in `parts`."""
        arrays = [[self.special_tokens[part]] if i % 2 else self.encode(part) for i, part in enumerate(parts)]
        return np.concatenate(arrays).astype(np.int32)

    def encode_spelled(self, text: str) -> np.ndarray:
        """Encode `text` such that a special token which it spells becomes its id."""
        return self._encode_parts(self.spellings.split(text))

    @functools.cached_property
    def spellings(self) -> re.Pattern[str]:
        """Matches any special token, as its one group."""
        alternatives = "|".join(map(re.escape, sorted(self.special_tokens, key=len, reverse=True)))
        return re.compile(f"({alternatives or '(?!)'})")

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

    @property
    def has_own_template(self) -> bool:
        """Whether the model is asked through a chat template, other than the plain one."""
        return self.chat_template not in (None, self.plain_template)

    def marker_in(self, text: str, *, anywhere: bool = True) -> str | None:
        """Return a special token which suggests that `text` has been through a template.

        That is any at the start or the end of a line, and with `anywhere` one of the chat template's in any place.
        """
        for match in self.spellings.finditer(text):
            start, end = match.span()
            at_an_edge = text[start - 1 : start] in ("", "\n") or text[end : end + 1] in ("", "\n")
            if at_an_edge or (anywhere and self.has_own_template and match[0] in self.chat.markers):
                return match[0]
        return None

    @functools.cached_property
    def chat(self) -> ChatEncoder:
        template, special_ids = self.chat_template or self.plain_template, self.special_tokens.values()
        return ChatEncoder(template, self.named_tokens, self.spellings, special_ids, self._encode_parts, self.decode)

    @property
    def end_ids(self) -> tuple[int, ...]:
        """The ids that end a text: the model's `eos_token_id`, and the end-of-text token."""
        return tuple(dict.fromkeys([*eos_ids(self.generation), *self.separator.tolist()]))

    @property
    def stop_ids(self) -> tuple[int, ...]:
        """The ids that end an answer: those that end a text, and what the template writes after a turn."""
        endings = sorted(self.special_tokens[token] for token in self.chat.endings)
        return tuple(dict.fromkeys([*self.end_ids, *endings]))

    def encode_chat(self, messages: Sequence[Mapping[str, Any]]) -> np.ndarray:
        """Return the ids of `messages` up to where the assistant's answer begins, int32 [n]."""
        return self.chat.prompt(clean_messages(messages))

    def check_rows(self, ids: Sequence[int], rows: int, user: str) -> None:
        """Refuse a token among `ids` that lies past a model's `rows` of embeddings. `user` names what holds them."""
        largest = int(max(ids, default=0))
        if rows <= largest < self.vocab_size:
            raise ValueError(
                f"{user} needs the token {self.decode([largest])!r:.40} of id {largest:,}, and the model has only "
                f"{rows:,} ids; tune it with `grow_embeddings`, or give the `tokenizer` that it was trained with"
            )

    def with_template(self, chat_template: str | None) -> Self:
        """Return a copy with another template. The fingerprint stays, as the ids mean the same."""
        changed = copy.copy(self)
        vars(changed).pop("chat", None)
        changed.chat_template = chat_template
        return changed

    def with_generation(self, generation: Mapping[str, Any]) -> Self:
        changed = copy.copy(self)
        eos_ids(generation)
        changed.generation = dict(generation)
        return changed

    def save(self, folder: str | os.PathLike[str]) -> None:
        """Write one file into `folder`, from which `load_tokenizer(folder)` gives this tokenizer without a network."""
        with atomic_write(Path(folder) / SAVED_FILE) as file:
            file.write(json.dumps(self.as_json()).encode())

    def as_json(self) -> dict[str, Any]:
        """Return what `save` writes."""
        head = {"version": migrations.TOKENIZER.version, "name": self.name}
        settings: dict[str, Any] = {"named_tokens": self.named_tokens, "chat_template": self.chat_template}
        settings |= {"options": self.options, "generation": self.generation}
        if self.sentencepiece is not None:
            settings["sentencepiece"] = base64.b64encode(self.sentencepiece).decode()
        return head | settings | self._saved_form()

    def hub_files(self, model_type: str | None = None) -> dict[str, bytes]:
        """Return the files for Transformers' `AutoTokenizer` by name, to lie beside a model of that family."""
        try:
            content = self._hub_content()
        except ValueError as error:
            raise ValueError(
                f"the tokenizer {self.name} has no exact Hugging Face form, as {error}; "
                "train with gpt2, bytes or a tokenizer.json"
            ) from None
        origin = self.name if self._converted else None
        options = {**self.options, "add_bos_token": self.begin_of_text is not None}
        settings = hub_tokenizer.Settings(dict(self.named_tokens), self.chat_template, origin, options=options)
        return hub_tokenizer.files(content, settings, self.sentencepiece, model_type)


def eos_ids(generation: Mapping[str, Any]) -> list[int]:
    """Return the `eos_token_id` of a generation config, where it may be one id, a list of them, or null."""
    given = generation.get("eos_token_id")
    if given is None:
        return []
    ids = given if isinstance(given, list) else [given]
    if not all(type(id_) is int for id_ in ids):
        raise ValueError(f"eos_token_id is {given!r:.40}, and must be an id or a list of ids")
    return ids

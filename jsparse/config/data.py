"""The options that say which data to read, and how."""

import io
import math
import os
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal

from jsparse.checks import check_choices, check_range

CHAT_FIELDS = ("messages", "conversations", "conversation")
MASK_FIELDS = ("completion_mask", "assistant_masks", "assistant_mask", "loss_mask")
SYSTEM_FIELDS = ("system", "system_prompt", "system_message")
PASSAGE_FIELDS = ("input", "context")
SIDES = ("chosen", "rejected")
LABEL = "label"
"""Under an objective of `PREFERENCES`, this field is 1 for a chosen or good answer, and 0 for any other."""
PREFERENCES = ("dpo", "kto")
RECORD_FORMS = (
    ("text",),
    *((name,) for name in (*CHAT_FIELDS, "tokens", "input_ids")),
    ("prompt", "completion"),
    ("instruction", "output"),
)
"""For each kind of record, the fields that it must have."""
FIELDS = (
    *(name for form in RECORD_FORMS for name in form),
    *(*PASSAGE_FIELDS, "response", "history", *SYSTEM_FIELDS, "tools", "functions", "chat_template_kwargs"),
    *(*SIDES, LABEL, "kto_tag"),
    *("labels", *MASK_FIELDS, "attention_mask", "position_ids", "seq_lengths"),
)
"""Every field of a record that is read."""


@dataclass(frozen=True)
class SourceConfig:
    """The settings that decide which tokens some data becomes."""

    data: tuple[str, ...] = ()
    """Files, folders or globs of text, JSON, CSV, Parquet or Arrow; hf://datasets/OWNER/NAME; or prepared tokens."""
    tokenizer: str = "gpt2"
    """A hub name, a tokenizer.json or its folder, a tiktoken encoding, or `bytes`. A prepared folder has its own."""
    encoding: str | None = None
    """The encoding of files without a byte-order mark, such as cp1252. Default: UTF-8."""
    text_field: str = "text"
    """The field of a record that holds its text, or its list of token ids."""
    chat_template: str | None = None
    """A file with the Jinja template for records of `messages`. Default: the tokenizer's, else a plain one."""
    columns: tuple[str, ...] = ()
    """Your names for the fields of a record, such as: prompt=question completion=answer."""
    ignore_fields: tuple[str, ...] = ()
    """Fields to leave out of every record, such as: label context."""
    objective: Literal["auto", "sft", "dpo", "kto", "custom"] = "auto"
    """auto is dpo for records with chosen and rejected, and else sft, which takes only the chosen answer of a pair.
    kto is for answers with a true or false label, and custom stands for a `loss` that is given in Python."""
    prompt_format: Literal["auto", "chat", "plain"] = "auto"
    """Write a prompt and its completion as a chat, or join them as they are; auto goes by the model and the file."""
    whole_chats: bool = False
    """Write each chat once, even if the template then drops its reasoning or departs from the prompt of sampling."""
    parse_special_tokens: bool = False
    """Read a special token that the data spells, such as <|im_end|>, as that token and not as text."""
    special_tokens_as_text: bool = False
    """Read a special token that a text or a prompt spells as text, even if it is one of the chat template's."""
    skip_bad_records: bool = False
    """Count and list the records that cannot be read, instead of stopping at the first."""

    def __post_init__(self) -> None:
        object.__setattr__(self, "data", _paths(self.data, "`data`"))
        check_choices(self)
        _check_encoding(self.encoding)
        if not self.tokenizer:
            raise ValueError("`tokenizer` is empty; give a name such as gpt2, or a tokenizer.json")
        if self.chat_template == "":
            raise ValueError("`chat_template` is empty; give a file that holds a Jinja template")
        if not self.text_field:
            raise ValueError("`text_field` is empty; name the field that holds a record's text")
        object.__setattr__(self, "columns", _pairs(self.columns))
        ignored = self.ignore_fields
        object.__setattr__(self, "ignore_fields", (ignored,) if isinstance(ignored, str) else tuple(ignored))
        if self.parse_special_tokens and self.special_tokens_as_text:
            raise ValueError("`parse_special_tokens` and `special_tokens_as_text` contradict each other; give one")
        if self.text_field != "text" and "text" in self.renamed.values():
            raise ValueError("`text_field` and `columns` both name the text; give one of them")

    @property
    def renamed(self) -> dict[str, str]:
        """The names in `columns`, each with the field that it stands for."""
        return {name: field for field, _, name in (pair.partition("=") for pair in self.columns)}


@dataclass(frozen=True)
class DataConfig(SourceConfig):
    """The data of a run."""

    data_weights: tuple[float, ...] = ()
    """A number for each entry of --data, in proportion to which it fills the batches. Each gets a validation loss."""
    val_fraction: float | None = None
    """Share of the data that is held out for validation; 0 keeps none. If None: 0.1, but at most 500,000 tokens."""
    val_data: tuple[str, ...] = ()
    """Validation data of its own, in any form that --data takes. Then the rest of --data trains."""
    val_split: Literal["content", "position"] = "content"
    """content draws held-out records from all over the data; position takes its end, or --val_data, as it stands."""
    short_block_size: int | None = None
    """Row length for text and for the records that fit it. Longer ones, up to --block_size, get steps of their own."""
    pack: bool = False
    """Let short instructions and token lists share a row of --block_size tokens, without seeing each other."""
    pack_min_rows: int = 1
    """Make packed rows shorter if the data would fill fewer than this many, so that an epoch keeps enough steps."""
    allow_changed_data: bool = False
    """Let --resume go on although the data gives other tokens than those that the run was trained on."""

    def __post_init__(self) -> None:
        super().__post_init__()
        check_range(self, "pack_min_rows short_block_size", 1)
        object.__setattr__(self, "val_data", _paths(self.val_data, "`val_data`"))
        if not all(0 < weight < math.inf for weight in (*self.data_weights, sum(self.data_weights, 1))):
            shown = " ".join(f"{weight:g}" for weight in self.data_weights)
            raise ValueError(f"`data_weights` is {shown}; give numbers above 0, and leave out the data that gets none")
        if self.val_fraction is not None and not 0 <= self.val_fraction < 1:
            raise ValueError(f"`val_fraction` is {self.val_fraction}; give a share of at least 0 and under 1")
        if self.val_fraction is not None and self.val_data:
            raise ValueError("`val_fraction` and `val_data` both choose the validation data; give one of them")


def _check_encoding(encoding: str | None) -> None:
    try:
        io.TextIOWrapper(io.BytesIO(), "utf-8" if encoding is None else encoding)
    except LookupError:
        raise ValueError(f"`encoding` {encoding!r} is unknown; try cp1252, latin-1, shift_jis or utf-16-le") from None


def _pairs(value: object) -> tuple[str, ...]:
    """Return `columns` as a tuple of FIELD=NAME. It may be given as one pair, several or a mapping."""
    if isinstance(value, Mapping):
        value = [f"{field}={name}" for field, name in value.items()]
    pairs = tuple(map(str, value if isinstance(value, tuple | list) else [value]))
    split = [pair.partition("=")[::2] for pair in pairs]
    for pair, (field, name) in zip(pairs, split, strict=True):
        if field not in FIELDS or not name:
            raise ValueError(f"`columns` has {pair!r:.80}; write FIELD=YOUR_NAME, with one of {', '.join(FIELDS)}")
    if any(len(set(side)) < len(pairs) for side in zip(*split, strict=True)):
        raise ValueError(f"`columns` has a name twice in {' '.join(pairs)}; give each once")
    return pairs


def _paths(value: object, flag: str) -> tuple[str, ...]:
    """Return one path or several, as a tuple of strings."""
    paths = value if isinstance(value, tuple | list) else [value]
    if not all(isinstance(path, str | os.PathLike) and path != "" for path in paths):
        raise ValueError(f"{flag} is {value!r}; give the paths of files or folders")
    return tuple(map(str, paths))

"""The options that say which data to read, and how."""

import os
from dataclasses import dataclass

from jsparse.checks import check_encoding


@dataclass(frozen=True)
class SourceConfig:
    """What decides the tokens."""

    data: tuple[str, ...] = ()
    """Files, folders or globs of plain text or JSON Lines (gzip too), a prepared folder, or nanoGPT's .bin files."""
    tokenizer: str = "gpt2"
    """A tiktoken encoding, a Hugging Face tokenizer.json or its folder, or `bytes`. A prepared folder has its own."""
    encoding: str | None = None
    """The encoding of files that are not UTF-8 and have no byte-order mark, such as cp1252."""
    text_field: str = "text"
    """The field of a JSON Lines record that holds its text, or its list of token ids."""
    chat_template: str | None = None
    """A file with the Jinja template for records of `messages`. Default: the tokenizer's, else a plain one."""

    def __post_init__(self) -> None:
        object.__setattr__(self, "data", _paths(self.data, "`data`"))
        check_encoding(self.encoding)
        if not self.tokenizer:
            raise ValueError("`tokenizer` is empty; give a name such as gpt2, or a tokenizer.json")
        if self.chat_template == "":
            raise ValueError("`chat_template` is empty; give a file that holds a Jinja template")
        if not self.text_field:
            raise ValueError("`text_field` is empty; name the field that holds a record's text")


@dataclass(frozen=True)
class DataConfig(SourceConfig):
    """The data of a run."""

    val_fraction: float | None = None
    """Share of the data, from its end, kept for validation; 0 keeps none. If None: 0.1, but at most 500,000 tokens."""
    val_data: tuple[str, ...] = ()
    """Validation data of its own, in any form that --data takes. Then the rest of --data trains."""

    def __post_init__(self) -> None:
        super().__post_init__()
        object.__setattr__(self, "val_data", _paths(self.val_data, "`val_data`"))
        if self.val_fraction is not None and not 0 <= self.val_fraction < 1:
            raise ValueError(f"`val_fraction` is {self.val_fraction}; give a share of at least 0 and under 1")
        if self.val_fraction is not None and self.val_data:
            raise ValueError("`val_fraction` and `val_data` both choose the validation data; give one of them")


def _paths(value: object, flag: str) -> tuple[str, ...]:
    """One path or several, as a tuple of strings."""
    paths = value if isinstance(value, tuple | list) else [value]
    if not all(isinstance(path, str | os.PathLike) and path != "" for path in paths):
        raise ValueError(f"{flag} is {value!r}; give the paths of files or folders")
    return tuple(map(str, paths))

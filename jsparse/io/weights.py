"""A model's weights in one file: `.nfv1`, or safetensors, whose header also describes the model."""

import dataclasses
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from jsparse import migrations
from jsparse.config.model import GPTConfig
from jsparse.config.settings import kinds, typed
from jsparse.io.nfv1 import MAGICS, open_nfv1
from jsparse.io.tensors import Safetensors, Tensors, spooled, write_safetensors

_KEY = "jsparse"


class Header(NamedTuple):
    """What the weights alone do not say."""

    model: GPTConfig
    tokenizer: str
    """The tokenizer's name."""
    tokenizer_fingerprint: str
    saved_tokenizer: dict[str, Any] | None = None
    """What `Tokenizer.save` writes, where the name is not enough to load it."""

    def as_json(self) -> dict[str, Any]:
        return self._asdict() | {"model": dataclasses.asdict(self.model)}

    @classmethod
    def from_json(cls, values: dict[str, Any]) -> "Header":
        header = cls(**values)._replace(model=GPTConfig(**typed(values["model"], kinds(GPTConfig))))
        if not isinstance(header.tokenizer, str) or not isinstance(header.saved_tokenizer, dict | None):
            raise TypeError("the tokenizer is misspelt")
        return header


def write_weights(path: Path, tensors: Mapping[str, np.ndarray], header: Header) -> None:
    metadata = {_KEY: json.dumps({"version": migrations.WEIGHTS.version, **header.as_json()})}
    write_safetensors(path, spooled(tensors.items(), path), metadata)


def open_export(path: Path) -> Tensors:
    """Open a file of weights or a delta. Its first bytes tell its format."""
    if not path.is_file():
        raise ValueError(
            f"{path} does not exist; give a run, an export, a Hugging Face folder or a name such as "
            "openai-community/gpt2"
        )
    with path.open("rb") as file:
        magic = file.read(4)
    if magic == b"GGUF":
        raise ValueError(
            f"{path} is a GGUF file, which jsparse cannot read; give the Hugging Face model that it was made from"
        )
    return open_nfv1(path) if magic in MAGICS else Safetensors(path, "give a file from jsparse export")


def read_header(file: Tensors) -> Header | None:
    """Return `None` for a file that has no room for a header, or that another program wrote."""
    if not isinstance(file, Safetensors):
        return None
    values = file.header(_KEY, migrations.WEIGHTS)
    with file.reporting_damage():
        return None if values is None else Header.from_json(values)


def is_export(path: Path) -> bool:
    """Return whether jsparse wrote the file, as weights or as a delta."""
    try:
        file = open_export(path)
    except ValueError:
        return False
    if isinstance(file, Safetensors):
        return any(key.startswith(_KEY) for key in file.metadata)
    return "blocks.0.mlp.c_fc.weight" in file

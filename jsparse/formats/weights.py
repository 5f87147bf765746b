"""A model's weights in one file: `.nfv1`, or safetensors, whose header also describes the model."""

import dataclasses
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np
import safetensors
import safetensors.numpy

from jsparse.formats.atomic import atomic_write
from jsparse.formats.nfv1 import MAGICS, read_nfv1, write_nfv1
from jsparse.models.config import GPTConfig

VERSION = 1
Format = Literal["safetensors", "nfv1"]

_KEY = "jsparse"


class Description(NamedTuple):
    """What the weights alone do not say."""

    model: GPTConfig
    tokenizer: str
    """What to give `load_tokenizer`."""
    tokenizer_fingerprint: str


def write_weights(path: Path, kind: Format, tensors: Mapping[str, np.ndarray], description: Description) -> None:
    if kind == "nfv1":
        return write_nfv1(path, tensors)
    header = {"version": VERSION, **description._asdict(), "model": dataclasses.asdict(description.model)}
    contiguous = {name: np.ascontiguousarray(tensor) for name, tensor in tensors.items()}
    with atomic_write(path) as file:
        file.write(safetensors.numpy.save(contiguous, {_KEY: json.dumps(header)}))


def read_weights(path: Path) -> dict[str, np.ndarray]:
    """The tensors by name. The file's first bytes tell its format."""
    if _is_nfv1(path):
        return read_nfv1(path)
    with _open(path) as file:
        try:
            return {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
        except (TypeError, AttributeError) as error:
            raise ValueError(f"{path} holds a type that NumPy lacks ({error}); save it in float32") from None


def read_description(path: Path) -> Description | None:
    """`None` for a file that has no room for one, or that another program wrote."""
    if _is_nfv1(path):
        return None
    with _open(path) as file:
        text = (file.metadata() or {}).get(_KEY)
    if text is None:
        return None
    try:
        header = json.loads(text)
        if (version := header["version"]) == VERSION:
            return Description(GPTConfig(**header["model"]), header["tokenizer"], header["tokenizer_fingerprint"])
    except (ValueError, KeyError, TypeError) as error:
        raise ValueError(f"{path} is damaged or from a newer jsparse ({error}); export it again") from None
    raise ValueError(f"{path} has version {version}, and this jsparse reads {VERSION}; upgrade jsparse")


def is_weights(path: Path) -> bool:
    """Whether the file is in one of the two formats."""
    try:
        read_description(path)
    except ValueError:
        return False
    return True


def _is_nfv1(path: Path) -> bool:
    if not path.is_file():
        raise ValueError(f"{path} does not exist or is not a file; give a run folder or a file from jsparse export")
    with path.open("rb") as file:
        return file.read(4) in MAGICS


def _open(path: Path) -> Any:
    try:
        return safetensors.safe_open(path, "numpy")
    except safetensors.SafetensorError as error:
        raise ValueError(
            f"{path} is cut off, or is neither safetensors nor .nfv1 ({error}); give a file from jsparse export"
        ) from None

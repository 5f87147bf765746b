"""Settings from a TOML file."""

import collections
import re
import tomllib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from jsparse.config.settings import Settings, typed
from jsparse.data.readers.decoding import read_text

_MAX_TOML_BYTES = 1 << 16


def read_toml(path: Path, known: Mapping[str, Any]) -> Settings:
    """The settings in a TOML file. Tables only group them, and `n-layer` means `n_layer`."""
    if not path.is_file():
        raise ValueError(f"`config` {path} is missing or is no file; give a TOML file")
    if path.stat().st_size > _MAX_TOML_BYTES:
        raise ValueError(f"`config` {path} is beyond the limit of {_MAX_TOML_BYTES:,} bytes; give a file of settings")
    try:
        text = "".join(read_text(path))
    except ValueError:
        raise ValueError(f"`config` {path} is not Unicode text; save it as UTF-8") from None
    try:
        pairs = list(_leaves(tomllib.loads(text)))
    except (ValueError, RecursionError) as error:
        line = re.search(r"at line (\d+)", str(error))
        quoted = text.split("\n")[int(line[1]) - 1 if line else -1][:80]
        raise ValueError(
            f"`config` {path} is not TOML: {error}, {quoted!r}; write lines such as steps = 100 or data = 'books'"
        ) from None
    if twice := [name for name, count in collections.Counter(name for name, _ in pairs).items() if count > 1]:
        raise ValueError(f"{path}: {twice[0]} is set twice; keep one")
    settings = typed(dict(pairs), known, path)
    for name, value in settings.items():
        if re.search(r"[\b\t\n\f\r]", "".join(map(str, value)) if isinstance(value, tuple) else str(value)):
            raise ValueError(f"{path}: {name} reads as {value!r:.80}; put a path with backslashes in single quotes")
    return settings


def _leaves(table: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
    for name, value in table.items():
        yield from _leaves(value) if isinstance(value, dict) else [(name.replace("-", "_"), value)]

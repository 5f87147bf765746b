"""A Hugging Face model in a folder or on the hub: its files, its settings, and its tensors under our names."""

import contextlib
import dataclasses
import functools
import json
import os
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from jsparse.data.hub import download, is_hub_name, offline_switch
from jsparse.data.tokenizers.base import eos_ids
from jsparse.data.tokenizers.hub_tokenizer import SENTENCEPIECE, SETTINGS_FILES
from jsparse.io.hub_config import parse_config
from jsparse.io.hub_names import source_of, without_prefix
from jsparse.io.tensors import Safetensors, Shapes, Tensors
from jsparse.models.families import FAMILIES

CONFIG, GENERATION, ADAPTER_CONFIG = "config.json", "generation_config.json", "adapter_config.json"
WEIGHTS, INDEX = "model.safetensors", "model.safetensors.index.json"
TOKENIZER = "tokenizer.json"
TOKEN_IDS = "bos_token_id", "eos_token_id", "pad_token_id"
"""The keys that both configs have."""

_PROVENANCE = "_from_model_config", "transformers_version"
_TABLES = "lm_head", "tok_emb"

_Stored = dict[str, tuple[Safetensors, str]]
"""For each tensor's name without its prefixes, its file and its name there."""


class HubModel:
    """The model in a folder, or of that name on the hub. `config` has the whole context.

    As in Transformers, a stored head that differs from the embedding is used, even if the config ties the two.
    """

    def __init__(self, source: str | os.PathLike[str]) -> None:
        self.source = str(source)
        self._hub_name: str | None = None
        with self._named():
            if is_hub_name(self.source):
                self._hub_name, self._folder = self.source.partition("@")[0], _snapshot(self.source)
            else:
                self._folder = _local_folder(self.source)
            settings = read_json(self._need(CONFIG, f"it has no {CONFIG}; give a folder that Transformers saved"))
            self.family, self.config = parse_config(settings)
        if self.config.weight_tying:
            with contextlib.suppress(ValueError, OSError):  # Faulty weights are named when they are read.
                if self._has_own_head(self._stored(download=False)):
                    self.config = dataclasses.replace(self.config, weight_tying=False)
        self._ids = {
            key: id_
            for key, id_ in ((settings.get("text_config") or {}) | settings).items()
            if key in TOKEN_IDS and id_ is not None
        }

    def generation(self) -> dict[str, Any]:
        """Its settings for generation, with the ids that those lack from `config.json`."""
        with self._named():
            settings = {} if (path := self._find(GENERATION)) is None else read_json(path)
            if not isinstance(settings, dict):
                raise ValueError(f"{GENERATION} holds no JSON object; fetch it again")
            own = {key: value for key, value in settings.items() if value is not None and key not in _PROVENANCE}
            eos_ids(self._ids | own)
        return self._ids | own

    def tokenizer_folder(self) -> str | None:
        """Return the local folder with the tokenizer's files, or `None` if the model has no tokenizer."""
        with self._named():
            if self._find(TOKENIZER) is None:
                return None
            for file in SETTINGS_FILES:
                self._find(file)
        with contextlib.suppress(ValueError):  # Only an export needs it, and that looks again.
            self._find(SENTENCEPIECE)
        return str(self._folder.resolve())

    def tensors(self, shapes: Shapes) -> Tensors:
        """In their stored types. `shapes` are those of `config`, without padding, and are checked at once."""
        sources = {name: source_of(name, self.family, self.config) for name in shapes}

        def read(name: str) -> np.ndarray:
            source = sources[name]
            pieces = [file[theirs] for file, theirs in map(stored.__getitem__, source.names)]
            return source.joined(pieces)

        def read_rows(name: str, rows: slice) -> np.ndarray:
            if (source := sources[name]).transposed or source.heads > 1:
                return read(name)[rows]
            within = source.rows_within(shapes[name][0], rows)
            return source.joined([stored[bare][0].rows(stored[bare][1], part) for bare, part in within.items()])

        with self._named():
            stored, (head, embedding) = self._stored(download=True), self._table_names()
            if self.config.weight_tying and self._has_own_head(stored):
                raise ValueError(
                    "its weights, which have only now been downloaded, hold a head of their own against "
                    f"tie_word_embeddings in {CONFIG}; try again, and that head is used"
                )
            if self.config.weight_tying and head in stored:
                # It was stored twice, or alone: of tied tensors, safetensors keeps the name that sorts first.
                stored.setdefault(embedding, stored.pop(head))
            wanted = {n: s for name, source in sources.items() for n, s in source.shapes(shapes[name]).items()}
            if missing := sorted(wanted.keys() - stored.keys()):
                raise ValueError(_lacking(missing, stored, head))
            for name, shape in wanted.items():
                file, theirs = stored[name]
                file.check_float(theirs)
                if file.shapes[theirs] != shape:
                    raise ValueError(f"the shape of {name} does not fit {CONFIG}; they do not belong together")
            extra = {name for name in stored.keys() - wanted.keys() if not name.endswith(FAMILIES[self.family].buffers)}
            if extra:
                raise ValueError(
                    f"its weights hold {min(extra)}, for which {CONFIG} has no place; they do not belong together"
                )
        return Tensors(shapes, read, read_rows)

    def _stored(self, *, download: bool) -> _Stored:
        paths = self._weight_files() if download else self._present_files()
        files = [Safetensors(path, "fetch it again") for path in paths]
        found = [(bare, (f, name)) for f in files for name in f if (bare := without_prefix(name, self.family))]
        if len(stored := dict(found)) < len(found):
            raise ValueError("its weights hold a tensor twice; fetch them again")
        return stored

    def _table_names(self) -> list[str]:
        return [source_of(f"{table}.weight", self.family, self.config).names[0] for table in _TABLES]

    def _has_own_head(self, stored: _Stored) -> bool:
        tables = [stored[name] for name in self._table_names() if name in stored]
        return len(tables) == 2 and _differ(*((file.path, name, file.path.stat().st_mtime_ns) for file, name in tables))

    def _present_files(self) -> list[Path]:
        """Those that are on this machine. Describing a model downloads no weights."""
        whole = self._folder / WEIGHTS
        return [whole] if whole.is_file() else sorted(self._folder.glob("model-*-of-*.safetensors"))

    def _weight_files(self) -> list[Path]:
        if whole := self._find(WEIGHTS):
            return [whole]
        pickled = f"it has no {WEIGHTS}, and pickled weights (.bin) are never loaded; convert them to safetensors"
        index = read_json(self._need(INDEX, pickled))
        if not isinstance(index, dict) or not isinstance(index.get("weight_map"), dict):
            raise ValueError(f"{INDEX} has no weight_map; fetch it again")
        paths = []
        for name in sorted(set(map(str, index["weight_map"].values()))):
            absent = f"{INDEX} names {name}, which is not beside it; fetch all of the model's files"
            if Path(name).name != name:
                raise ValueError(absent)
            paths.append(self._need(name, absent))
        return paths

    def _find(self, file: str) -> Path | None:
        """Return the local path of `file`, which is downloaded if need be, or `None` if the model has none."""
        if (self._folder / file).is_file():
            return self._folder / file
        return None if self._hub_name is None else download(self._hub_name, file, self._folder.name)

    def _need(self, file: str, complaint: str) -> Path:
        if path := self._find(file):
            return path
        switch = self._hub_name and offline_switch()
        if switch:
            raise ValueError(f"its weights are not all in the Hugging Face cache, and {switch} is set; go online once")
        raise ValueError(complaint)

    @contextlib.contextmanager
    def _named(self) -> Iterator[None]:
        try:
            yield
        except ValueError as error:
            raise ValueError(f"{self.source}: {error}") from None


def with_commit(source: str) -> str:
    """Return a hub name as `NAME@COMMIT`, which means the same files for good. A path stays as it is."""
    return f"{source.partition('@')[0]}@{_snapshot(source).name}" if is_hub_name(source) else source


def read_json(path: Path) -> Any:
    try:
        return json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{path.name} is not JSON ({error}); fetch it again") from None


@functools.cache
def _snapshot(source: str) -> Path:
    """Return the cache's folder for the commit that a hub name means, whose hash is its name. A process asks once."""
    name, _, revision = source.partition("@")
    if config := download(name, CONFIG, revision or None, pinned=False):
        return config.parent
    if switch := offline_switch():
        raise ValueError(f"it is no folder or file, and is not in the Hugging Face cache, and {switch} is set")
    raise ValueError(f"it is no folder or file, and its {CONFIG} could not be downloaded, as the hub has none")


def _local_folder(source: str) -> Path:
    folder = Path(source).expanduser()
    if not folder.is_dir():
        raise ValueError("it is neither a folder nor a model's name, such as openai-community/gpt2")
    if (folder / ADAPTER_CONFIG).exists():
        raise ValueError(f"it has {ADAPTER_CONFIG}, so it is a PEFT adapter; merge that into its model first")
    return folder


@functools.cache
def _differ(*tables: tuple[Path, str, int]) -> bool:
    """Each table is its file, its name there, and the file's time. A command opens a model often, and compares once."""

    def read(path: Path, name: str, _: int) -> np.ndarray:
        file = Safetensors(path, "fetch it again")
        file.check_float(name)
        return file[name]

    head, embedding = (read(*table) for table in tables)
    return not np.array_equal(head, embedding)


def _lacking(missing: list[str], stored: Collection[str], head: str) -> str:
    if missing == [head]:
        return f"its weights lack {head}; if the embedding serves as the head, set tie_word_embeddings in {CONFIG}"
    if longer := next((name for name in stored if name.endswith(f".{missing[0]}")), None):
        return (
            f"its weights have the prefix {longer.removesuffix(missing[0])!r:.80}; save the model without its wrapper"
        )
    return f"its weights lack {missing[0]}, and {len(missing) - 1} more; fetch them again"

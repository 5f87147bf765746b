"""A Hugging Face checkpoint's settings, and its tensors under our names. This needs no JAX."""

import contextlib
import dataclasses
import functools
import os
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from jsparse.data.tokenizers.base import eos_ids
from jsparse.io.hub_config import parse_config
from jsparse.io.hub_files import CONFIG, GENERATION, INDEX, TOKEN_IDS, WEIGHTS, HubFiles, read_json
from jsparse.io.hub_names import source_of, without_prefix
from jsparse.io.tensors import Safetensors, Shapes, Tensors
from jsparse.models.families import FAMILIES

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
        with self._named():
            self._files = HubFiles(self.source)
            path = self._files.need(CONFIG, f"it has no {CONFIG}; give a folder that Transformers saved")
            self.family, self.config = parse_config(settings := read_json(path))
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
            settings = {} if (path := self._files.find(GENERATION)) is None else read_json(path)
            if not isinstance(settings, dict):
                raise ValueError(f"{GENERATION} holds no JSON object; fetch it again")
            own = {key: value for key, value in settings.items() if value is not None and key not in _PROVENANCE}
            eos_ids(self._ids | own)
        return self._ids | own

    def tokenizer_folder(self) -> Path | None:
        with self._named():
            return self._files.tokenizer_folder()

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
        whole = self._files.folder / WEIGHTS
        return [whole] if whole.is_file() else sorted(self._files.folder.glob("model-*-of-*.safetensors"))

    def _weight_files(self) -> list[Path]:
        if whole := self._files.find(WEIGHTS):
            return [whole]
        pickled = f"it has no {WEIGHTS}, and pickled weights (.bin) are never loaded; convert them to safetensors"
        index = read_json(self._files.need(INDEX, pickled))
        if not isinstance(index, dict) or not isinstance(index.get("weight_map"), dict):
            raise ValueError(f"{INDEX} has no weight_map; fetch it again")
        paths = []
        for name in sorted(set(map(str, index["weight_map"].values()))):
            absent = f"{INDEX} names {name}, which is not beside it; fetch all of the model's files"
            if Path(name).name != name:
                raise ValueError(absent)
            paths.append(self._files.need(name, absent))
        return paths

    @contextlib.contextmanager
    def _named(self) -> Iterator[None]:
        try:
            yield
        except ValueError as error:
            raise ValueError(f"{self.source}: {error}") from None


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

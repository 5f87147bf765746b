"""A Hugging Face checkpoint's settings, and its tensors under our names. This needs no JAX."""

import contextlib
import os
from collections.abc import Iterator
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


class HubModel:
    """The model in a folder, or of that name on the hub. `config` has the whole context."""

    def __init__(self, source: str | os.PathLike[str]) -> None:
        self.source = str(source)
        with self._named():
            self._files = HubFiles(self.source)
            path = self._files.need(CONFIG, f"it has no {CONFIG}; give a folder that Transformers saved")
            self.family, self.config = parse_config(settings := read_json(path))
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
            files = [Safetensors(path, "fetch it again") for path in self._weight_files()]
            found = [(bare, (f, name)) for f in files for name in f if (bare := without_prefix(name, self.family))]
            if len(stored := dict(found)) < len(found):
                raise ValueError("its weights hold a tensor twice; fetch them again")
            (head,), (embedding,) = (source_of(f"{t}.weight", self.family, self.config).names for t in _TABLES)
            if self.config.weight_tying and head in stored and embedding not in stored:
                stored[embedding] = stored.pop(head)  # Of tied tensors, safetensors keeps the name that sorts first.
            wanted = {n: s for name, source in sources.items() for n, s in source.shapes(shapes[name]).items()}
            if missing := sorted(wanted.keys() - stored.keys()):
                raise ValueError(f"its weights lack {missing[0]}, and {len(missing) - 1} more; fetch them again")
            for name, shape in wanted.items():
                file, theirs = stored[name]
                file.check_float(theirs)
                if file.shapes[theirs] != shape:
                    raise ValueError(f"the shape of {name} does not fit {CONFIG}; they do not belong together")
            extra = {name for name in stored.keys() - wanted.keys() if not name.endswith(FAMILIES[self.family].buffers)}
            if head in extra:
                file, theirs = stored[head]
                file.check_float(theirs)
                if np.array_equal(file[theirs], read("tok_emb.weight")):
                    extra.remove(head)  # A tied head that was stored twice.
            if extra:
                raise ValueError(
                    f"its weights hold {min(extra)}, for which {CONFIG} has no place; they do not belong together"
                )
        return Tensors(shapes, read, read_rows)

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

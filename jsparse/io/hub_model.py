"""A Hugging Face model in a folder or on the hub: its files, its settings, and its tensors under our names."""

import contextlib
import dataclasses
import functools
import operator
import os
import re
from collections.abc import Collection, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from jsparse.data.hub import cached_snapshot, download, is_hub_name, offline_switch
from jsparse.data.tokenizers.base import eos_ids
from jsparse.data.tokenizers.hub_tokenizer import SENTENCEPIECE, SETTINGS_FILES, read_json
from jsparse.io.hub_card import CARD, read_metadata
from jsparse.io.hub_config import parse_config
from jsparse.io.hub_experts import FromMXFP4, Unfused
from jsparse.io.hub_fp8 import Widened, is_mxfp4, scheme_of
from jsparse.io.hub_names import pieces_of, unwrapped, without_prefix
from jsparse.io.hub_towers import PROCESSOR_FILES, Towers
from jsparse.io.tensors import Safetensors, Shapes, Tensors, stacked
from jsparse.models.families import FAMILIES

CONFIG, GENERATION, ADAPTER_CONFIG = "config.json", "generation_config.json", "adapter_config.json"
WEIGHTS, INDEX = "model.safetensors", "model.safetensors.index.json"
TOKENIZER = "tokenizer.json"
TOKEN_IDS = "bos_token_id", "eos_token_id", "pad_token_id"
"""The keys that both configs have."""

_PROVENANCE = "_", "transformers_version"
"""How the keys begin that only tell where a config came from. They may hold a path."""

_File = Safetensors | Widened | FromMXFP4 | Unfused
_Stored = dict[str, tuple[_File, str]]
"""For each tensor's name without its prefixes, its file and its name there."""


class HubFiles:
    """The files of a model or an adapter, in a folder or under that name on the hub."""

    def __init__(self, source: str | os.PathLike[str]) -> None:
        self.source = str(source)
        self._hub_name: str | None = None
        self._token_ids: dict[str, Any] = {}
        with self._named():
            if is_hub_name(self.source):
                self._hub_name, self._folder = self.source.partition("@")[0], _snapshot(self.source)
            else:
                self._folder = _local_folder(self.source)

    @property
    def has_towers(self) -> bool:
        return False

    @property
    def is_adapter(self) -> bool:
        with contextlib.suppress(ValueError):  # A model that is in the cache opens though the hub does not answer.
            return self._find(ADAPTER_CONFIG) is not None
        return False

    def generation(self) -> dict[str, Any]:
        """Return the model's settings for generation, with the token ids that they lack from `config.json`."""
        with self._named():
            path = self._find(GENERATION)
            settings = {} if path is None else read_json(path)
            own = {
                key: value for key, value in settings.items() if value is not None and not key.startswith(_PROVENANCE)
            }
            eos_ids(self._token_ids | own)
        return self._token_ids | own

    def tokenizer_folder(self) -> str | None:
        """Return the local folder with the tokenizer's files, or `None` if the model has no tokenizer."""
        with self._named():
            if self._find(TOKENIZER) is None:
                return None
            for file in SETTINGS_FILES:
                self._find(file)
        for file in (SENTENCEPIECE, CARD, *(PROCESSOR_FILES if self.has_towers else ())):
            with contextlib.suppress(ValueError):  # Only an export needs it, which may be offline, and looks again.
                self._find(file)
        return str(self._folder.resolve())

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


class HubModel(HubFiles):
    """The model in a folder, or of that name on the hub. `config` has the whole context.

    As in Transformers, a stored head that differs from the embedding is used, even if the config ties the two.
    """

    def __init__(self, source: str | os.PathLike[str]) -> None:
        super().__init__(source)
        with self._named():
            settings = read_json(self._need(CONFIG, f"it has no {CONFIG}; give a folder that Transformers saved"))
            self.family, self.config = parse_config(settings)
            self._settings = settings
            settings = (settings.get("text_config") or {}) | {k: v for k, v in settings.items() if v is not None}
            self._fp8, self._is_mxfp4 = scheme_of(settings), is_mxfp4(settings)
        self._head = pieces_of("lm_head.weight", self.family, self.config).names[0]
        self._embedding = pieces_of("tok_emb.weight", self.family, self.config).names[0]
        self._head_is_a_copy = False
        with contextlib.suppress(ValueError, OSError):  # Faulty weights are named when they are read.
            if self.config.weight_tying and self._has_own_head(self._stored(self._present_files())):
                self.config = dataclasses.replace(self.config, weight_tying=False)
        self._token_ids = {key: settings[key] for key in TOKEN_IDS if settings.get(key) is not None}

    def tensors(self, shapes: Shapes) -> Tensors:
        """Return the weights in their stored types. `shapes` are the unpadded ones of `config`, and are checked now."""
        pieces = {name: pieces_of(name, self.family, self.config) for name in shapes}
        with self._named():
            stored = self._stored(self._weight_files())
            wanted = {piece: shape for name in shapes for piece, shape in pieces[name].shapes(shapes[name]).items()}
            self._tie_head(stored)
            self._check_fit(stored, wanted)

        def read(name: str) -> np.ndarray:
            places = [stored[piece] for piece in pieces[name].names]
            if pieces[name].apart:
                return stacked(len(places), lambda index: operator.getitem(*places[index])).reshape(shapes[name])
            return pieces[name].joined([file[theirs] for file, theirs in places])

        def read_rows(name: str, rows: slice) -> np.ndarray:
            if pieces[name].transposed or pieces[name].heads > 1 or pieces[name].experts:
                return read(name)[rows]
            places = [(*stored[piece], part) for piece, part in pieces[name].rows_within(shapes[name][0], rows).items()]
            return pieces[name].joined([file.rows(theirs, part) for file, theirs, part in places])

        return Tensors(shapes, read, read_rows)

    def towers(self, parameters: Iterable[str]) -> Towers | None:
        """Return what the checkpoint holds beside our `parameters`, or `None` if it is a language model alone."""
        if not self.has_towers:
            return None
        with self._named():
            paths = self._weight_files()
            stored, files = self._stored(paths), {name: self._find(name) for name in PROCESSOR_FILES}
            self._tie_head(stored)
        ours = {piece for name in parameters for piece in pieces_of(name, self.family, self.config).names}
        unused = {None, *(name for name in stored.keys() - ours if name.endswith(FAMILIES[self.family].buffers))}
        others = {
            unwrapped(name): (file, name)
            for file in self._opened(paths)
            for name in file
            if without_prefix(name, self.family) in unused
        }
        shapes = {name: file.shapes[theirs] for name, (file, theirs) in others.items()}
        return Towers(
            self._settings,
            {piece: unwrapped(stored[piece][1]) for piece in ours},
            Tensors(shapes, lambda name: operator.getitem(*others[name])),
            {name: path.read_bytes() for name, path in files.items() if path},
        )

    @property
    def has_towers(self) -> bool:
        wrapper = FAMILIES[self.family].wrapper
        return wrapper is not None and wrapper.model_type == self._settings["model_type"]

    def _tie_head(self, stored: _Stored) -> None:
        """A tied head may be stored twice, or alone: of tied tensors, safetensors keeps the name that sorts first."""
        if not self.config.weight_tying or self._head not in stored:
            return
        if not self._head_is_a_copy and self._has_own_head(stored):
            raise ValueError(
                "its weights, which have only now been downloaded, hold a head of their own against "
                f"tie_word_embeddings in {CONFIG}; try again, and that head is used"
            )
        stored.setdefault(self._embedding, stored.pop(self._head))

    def _check_fit(self, stored: _Stored, wanted: Shapes) -> None:
        if missing := sorted(wanted.keys() - stored.keys()):
            raise ValueError(_lacking(missing, stored, self._head))
        for name, shape in wanted.items():
            file, theirs = stored[name]
            file.check_floats(theirs)
            if file.shapes[theirs] != shape:
                raise ValueError(f"the shape of {name} does not fit {CONFIG}; they do not belong together")
        buffers = FAMILIES[self.family].buffers
        if extra := [name for name in stored if name not in wanted and not name.endswith(buffers)]:
            raise ValueError(
                f"its weights hold {min(extra)}, for which {CONFIG} has no place; they do not belong together"
            )

    def _opened(self, paths: list[Path]) -> Sequence[_File]:
        files = [Safetensors(path, "fetch it again") for path in paths]
        if self._is_mxfp4:
            return [FromMXFP4(file, files) for file in files]
        wide: Sequence[_File] = files if self._fp8 is None else [Widened(file, files, self._fp8) for file in files]
        if not FAMILIES[self.family].names_each_expert:
            return wide
        return [Unfused(file, lambda name: without_prefix(name, self.family)) for file in wide]

    def _stored(self, paths: list[Path]) -> _Stored:
        stored: _Stored = {}
        for file in self._opened(paths):
            for name in file:
                bare = without_prefix(name, self.family)
                if bare in stored:
                    raise ValueError("its weights hold a tensor twice; fetch them again")
                if bare:
                    stored[bare] = file, name
        return stored

    def _has_own_head(self, stored: _Stored) -> bool:
        if self._head not in stored or self._embedding not in stored:
            return False
        tables = stored[self._head], stored[self._embedding]
        for file, name in tables:
            file.check_floats(name)
        head, embedding = (file[name] for file, name in tables)
        self._head_is_a_copy = np.array_equal(head, embedding)
        return not self._head_is_a_copy

    def _present_files(self) -> list[Path]:
        """Return the files of weights that are on this machine, since opening a model downloads none."""
        whole = self._folder / WEIGHTS
        return [whole] if whole.is_file() else sorted(self._folder.glob("model*-of-*.safetensors"))

    def _weight_files(self) -> list[Path]:
        if whole := self._find(WEIGHTS):
            return [whole]
        pickled = f"it has no {WEIGHTS}, and pickled weights (.bin) are never loaded; convert them to safetensors"
        index = read_json(self._need(INDEX, pickled))
        if not isinstance(index.get("weight_map"), dict):
            raise ValueError(f"{INDEX} has no weight_map; fetch it again")
        paths = []
        for name in sorted(set(map(str, index["weight_map"].values()))):
            absent = f"{INDEX} names {name}, which is not beside it; fetch all of the model's files"
            if Path(name).name != name:
                raise ValueError(absent)
            paths.append(self._need(name, absent))
        return paths


def with_commit(source: str) -> str:
    """Return a hub name as `NAME@COMMIT`, which means the same files for good. A path stays as it is."""
    return f"{source.partition('@')[0]}@{_snapshot(source).name}" if is_hub_name(source) else source


def published_as(source: str) -> tuple[str | None, str | None]:
    """Return the name and the revision of a model on the hub or in its cache. A local model has neither."""
    if cached := re.search(r"/models--([\w.-]+)/snapshots/([0-9a-f]{40})$", Path(source).as_posix()):
        return cached[1].replace("--", "/"), cached[2]
    name, _, revision = source.partition("@")
    return (name, revision or None) if is_hub_name(source) else (None, None)


def card_metadata(source: str) -> dict[str, Any]:
    """Return the metadata in the card of a folder or a hub name. It is empty if there is no card."""
    name, revision = published_as(source)
    card: Path | None = Path(source, CARD)
    if name is not None and not Path(source, CARD).is_file():
        card = download(name, CARD, revision, pinned=revision is not None)
        if card is None and (switch := offline_switch()):
            raise ValueError(f"its {CARD} is not in the Hugging Face cache, and {switch} is set")
    return read_metadata(card) if card and card.is_file() else {}


@functools.cache
def _snapshot(source: str) -> Path:
    """Return the cache's folder for the commit that a hub name means, whose hash is its name. A process asks once."""
    name, _, revision = source.partition("@")
    known = cached_snapshot(name, "model", revision or "main")  # Without the network, only a cached file is found.
    was_adapter = known is not None and (known / ADAPTER_CONFIG).is_file()
    for file in (ADAPTER_CONFIG, CONFIG) if was_adapter else (CONFIG, ADAPTER_CONFIG):
        if config := download(name, file, revision or None, pinned=False):
            return config.parent
    if switch := offline_switch():
        raise ValueError(f"it is no folder or file, and is not in the Hugging Face cache, and {switch} is set")
    raise ValueError(f"it is no folder or file, and its {CONFIG} could not be downloaded, as the hub has none")


def _local_folder(source: str) -> Path:
    folder = Path(source).expanduser()
    if not folder.is_dir():
        raise ValueError("it is neither a folder nor a model's name, such as openai-community/gpt2")
    return folder


def _lacking(missing: list[str], stored: Collection[str], head: str) -> str:
    if missing == [head]:
        return f"its weights lack {head}; if the embedding serves as the head, set tie_word_embeddings in {CONFIG}"
    if longer := next((name for name in stored if name.endswith(f".{missing[0]}")), None):
        return (
            f"its weights have the prefix {longer.removesuffix(missing[0])!r:.80}; save the model without its wrapper"
        )
    return f"its weights lack {missing[0]}, and {len(missing) - 1} more; fetch them again"

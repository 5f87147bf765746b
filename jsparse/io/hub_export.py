"""A model as a folder that Transformers loads."""

import contextlib
import itertools
import json
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from jsparse import migrations
from jsparse.atomic import atomic_folder, atomic_write, write_json
from jsparse.config.model import GPTConfig
from jsparse.io.hub_config import hub_settings
from jsparse.io.hub_model import CONFIG, GENERATION, INDEX, TOKEN_IDS, WEIGHTS
from jsparse.io.hub_names import pieces_of, with_prefix
from jsparse.io.hub_towers import Towers
from jsparse.io.tensors import HELD_BYTES, read_ahead, write_safetensors

MARKER = "jsparse_export.json"
SHARD_BYTES = HELD_BYTES

# Without a version, Transformers 4 takes a large tokenizer for a faulty one of Mistral's.
_VERSION_KEY = {"transformers_version": "5.0.0"}


def check_replaceable(folder: Path) -> None:
    """Only an empty folder, or an export in which nothing has been added or changed, may be replaced."""
    if not folder.exists():
        return
    if not folder.is_dir():
        raise ValueError(f"`path` {folder} is a file, and a Hugging Face export is a folder; give another name")
    if Path.cwd().is_relative_to(folder.resolve()):
        raise ValueError(f"`path` {folder} holds the working folder, and would be replaced; give a new folder")
    try:
        ours = {MARKER, *json.loads((folder / MARKER).read_bytes())["files"]}
    except (OSError, ValueError, KeyError, TypeError, RecursionError):
        ours = set()
    if others := sorted({path.name for path in folder.iterdir()} - ours):
        raise ValueError(f"`path` {folder} holds {others[0]}, which is not part of an export; give another folder")
    for path in sorted(set(folder.iterdir()) - {folder / MARKER}):
        if _touched(path) > (folder / MARKER).stat().st_mtime_ns:  # The marker is written last.
            raise ValueError(
                f"{path} has changed since it was exported, or is a copy; delete {folder}, or give another `path`"
            )


def write_hub_folder(
    folder: Path,
    tensors: Mapping[str, np.ndarray],
    config: GPTConfig,
    other_files: Mapping[str, bytes],
    *,
    begin_id: int | None,
    stop_ids: Sequence[int],
    generation: Mapping[str, Any] | None = None,
    towers: Towers | None = None,
) -> None:
    """Write unpadded `tensors` in their own types, beside `other_files`. The host holds one shard at a time.

    `generation` is the base's `generation_config.json`. Its own first token wins over `begin_id`. With the base's
    `towers`, the folder has the base's architecture and names.
    """
    settings = hub_settings(config)
    generation = generation_config(generation or {}, begin_id, stop_ids)
    ids = {key: generation.get(key) for key in TOKEN_IDS}
    if ids["pad_token_id"] not in range(config.vocab_size):  # Left out, it would be the family's, which may not exist.
        ids["pad_token_id"] = None
    with export_folder(folder, {**other_files, **(towers.files if towers else {})}) as partial:
        dtype = _write_shards(partial, tensors, settings["model_type"], config, towers)
        types = {"dtype": dtype, "torch_dtype": dtype}  # Transformers 4 has the longer name.
        settings = towers.around(settings, ids | types) if towers else settings | ids | types
        write_json(partial / CONFIG, settings | _VERSION_KEY, sort_keys=True)
        write_json(partial / GENERATION, generation, sort_keys=True)


def generation_config(generation: Mapping[str, Any], begin_id: int | None, stop_ids: Sequence[int]) -> dict[str, Any]:
    """Return the base's `generation_config.json` with these ids. Its own first token wins over `begin_id`."""
    end = list(stop_ids) if len(stop_ids) > 1 else next(iter(stop_ids), None)
    return {"bos_token_id": begin_id, **generation, "eos_token_id": end}


@contextlib.contextmanager
def export_folder(folder: Path, contents: Mapping[str, bytes]) -> Iterator[Path]:
    """Yield a folder that has the files of `contents`. When the block ends, it replaces `folder` as an export."""
    check_replaceable(folder)
    with atomic_folder(folder) as partial:
        for name, content in contents.items():
            with atomic_write(partial / name) as file:
                file.write(content)
        yield partial
        files = sorted(path.name for path in partial.iterdir())
        write_json(partial / MARKER, {"version": migrations.HUB_EXPORT.version, "files": files})
        check_replaceable(folder)


def _write_shards(
    folder: Path, tensors: Mapping[str, np.ndarray], family: str, config: GPTConfig, towers: Towers | None
) -> str:
    """Return the type of the layers' matrices, in which Transformers runs the model unless it is told otherwise."""
    shard: dict[str, np.ndarray] = {}
    written: list[list[str]] = []
    total, held = 0, 0

    def write() -> None:
        write_safetensors(folder / str(len(written)), shard, {"format": "pt"})
        written.append(list(shard))
        shard.clear()

    for name, tensor in itertools.chain(read_ahead(tensors), read_ahead(towers.tensors if towers else {})):
        if shard and held + tensor.nbytes > SHARD_BYTES:
            write()
            held = 0
        if name == "blocks.0.mlp.c_fc.weight":
            dtype = tensor.dtype.name
        if towers and name in towers.tensors:
            shard[name] = tensor
        else:
            for theirs, piece in pieces_of(name, family, config).split(tensor).items():
                shard[towers.names[theirs] if towers else with_prefix(theirs, family)] = piece
        total, held = total + tensor.nbytes, held + tensor.nbytes
    write()

    count = len(written)
    files = [WEIGHTS] if count == 1 else [f"model-{i + 1:05d}-of-{count:05d}.safetensors" for i in range(count)]
    for number, file in enumerate(files):
        (folder / str(number)).rename(folder / file)
    if count > 1:
        where = {name: file for file, names in zip(files, written, strict=True) for name in names}
        write_json(folder / INDEX, {"metadata": {"total_size": total}, "weight_map": where})
    return dtype


def _touched(path: Path) -> int:
    """A file that was moved in keeps its old modification time, but not its change time."""
    status = path.stat()
    return max(status.st_mtime_ns, status.st_ctime_ns)

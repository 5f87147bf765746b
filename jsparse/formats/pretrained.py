"""Hugging Face checkpoints of the GPT-2 and Llama families as our `GPT`."""

import contextlib
import json
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import numpy as np
import safetensors
from flax import nnx
from huggingface_hub import hf_hub_download, try_to_load_from_cache
from huggingface_hub.errors import HFValidationError, RemoteEntryNotFoundError
from huggingface_hub.utils import validate_repo_id
from jax.typing import DTypeLike

from jsparse.formats.hub_config import parse_config
from jsparse.formats.hub_names import is_buffer, source_of, without_prefix
from jsparse.layouts.names import named_leaves, replace_leaves
from jsparse.models.gpt import GPT
from jsparse.offline import is_offline

CONFIG, WEIGHTS, INDEX = "config.json", "model.safetensors", "model.safetensors.index.json"

Fetch = Callable[[str], Path | None]


def load_pretrained(name_or_folder: str | os.PathLike[str], *, dtype: DTypeLike | None = None) -> GPT:
    """The model in a folder, or of that name on the Hugging Face hub, on the default device and without dropout.

    `dtype` is the type of the activations and of the stored matrices: by default bfloat16 on an accelerator, and
    float32 on a CPU. The host holds one tensor at a time. Pickled weights, remote code and any setting that `GPT`
    cannot reproduce raise `ValueError`.
    """
    try:
        fetch = _fetcher(name_or_folder)
        if (path := fetch(CONFIG)) is None:
            raise ValueError(f"it has no {CONFIG}; give a folder that Transformers saved")
        family, config = parse_config(_read_json(path))
        abstract = nnx.eval_shape(lambda: GPT(config, dtype=dtype, rngs=nnx.Rngs(0)))
        with contextlib.ExitStack() as stack:
            files = [stack.enter_context(_open(path)) for path in _weight_files(fetch)]
            return _filled(abstract, family, {without_prefix(n): (file, n) for file in files for n in file.keys()})  # noqa: SIM118
    except ValueError as error:
        raise ValueError(f"{name_or_folder}: {error}") from None


def _filled(abstract: GPT, family: str, stored: dict[str, tuple[Any, str]]) -> GPT:
    graph, params = nnx.split(abstract)
    shapes, config = named_leaves(params), abstract.config
    sources = {name: source_of(name, family) for name in shapes}
    wanted = {theirs for source in sources.values() for theirs in source.names}
    if missing := sorted(wanted - stored.keys()):
        raise ValueError(f"its weights lack {missing[0]}, and {len(missing) - 1} more; fetch them again")

    def read(theirs: str) -> np.ndarray:
        file, name = stored[theirs]
        if (kind := file.get_slice(name).get_dtype()) not in ("F64", "F32", "F16", "BF16"):
            raise ValueError(f"{name} has type {kind}; use the model before it was quantised")
        return file.get_tensor(name)

    extra = {name for name in stored.keys() - wanted if not is_buffer(name)}
    if "lm_head.weight" in extra and np.array_equal(read("lm_head.weight"), read(*sources["tok_emb.weight"].names)):
        extra.remove("lm_head.weight")  # A tied head that was stored twice.
    if extra:
        raise ValueError(f"its weights hold {min(extra)}, for which {CONFIG} has no place; they do not belong together")

    leaves = {}
    for name, (names, transposed) in sources.items():
        shape = shapes[name].shape
        rows = config.vocab_size if name in ("tok_emb.weight", "lm_head.weight") else shape[0]
        pieces = [read(theirs).T if transposed else read(theirs) for theirs in names]
        if any(p.ndim != len(shape) or p.shape[1:] != shape[1:] for p in pieces) or sum(map(len, pieces)) != rows:
            raise ValueError(f"the shape of {' and '.join(names)} does not fit {CONFIG}; they do not belong together")
        leaf = np.zeros(shape, abstract.dtype if len(shape) == 2 else np.float32)
        np.concatenate(pieces, out=leaf[:rows], casting="unsafe")
        leaves[name] = jax.block_until_ready(jax.device_put(leaf))
    return nnx.merge(graph, replace_leaves(params, leaves))


def _weight_files(fetch: Fetch) -> list[Path]:
    if whole := fetch(WEIGHTS):
        return [whole]
    if (path := fetch(INDEX)) is None:
        raise ValueError(
            f"it has no {WEIGHTS}, and pickled weights (.bin) are never loaded; convert them to safetensors"
        )
    index = _read_json(path)
    if not isinstance(index, dict) or not isinstance(index.get("weight_map"), dict):
        raise ValueError(f"{INDEX} has no weight_map; fetch it again")
    files = []
    for name in sorted(set(map(str, index["weight_map"].values()))):
        if Path(name).name != name or (shard := fetch(name)) is None:
            raise ValueError(f"{INDEX} names {name}, which is not beside it; fetch all of the model's files")
        files.append(shard)
    return files


def _fetcher(origin: str | os.PathLike[str]) -> Fetch:
    """Gives the local path of one of the model's files, or `None` if it has no such file."""
    folder = Path(origin).expanduser()
    if folder.is_dir():
        return lambda name: folder / name if (folder / name).is_file() else None

    try:
        validate_repo_id(str(origin))
    except HFValidationError:
        raise ValueError("it is neither a folder nor a model's name, such as openai-community/gpt2") from None

    def download(name: str) -> Path | None:
        if is_offline():
            cached = try_to_load_from_cache(str(origin), name)
            if cached is None and name == CONFIG:
                raise ValueError("it is no folder and is not in the Hugging Face cache, and JSPARSE_OFFLINE is set")
            return Path(cached) if isinstance(cached, str) else None
        try:
            return Path(hf_hub_download(str(origin), name))
        except RemoteEntryNotFoundError:
            return None
        except Exception as error:  # Its HTTP library, and so the type of its errors, changes between releases.
            raise ValueError(f"it is no folder, and its {name} could not be downloaded ({error})") from None

    return download


def _read_json(path: Path) -> Any:
    try:
        return json.loads(path.read_bytes())
    except ValueError as error:
        raise ValueError(f"{path.name} is not JSON ({error}); fetch it again") from None


def _open(path: Path) -> Any:
    try:
        return safetensors.safe_open(path, "numpy")
    except safetensors.SafetensorError as error:
        raise ValueError(f"{path.name} is cut off or damaged ({error}); fetch it again") from None

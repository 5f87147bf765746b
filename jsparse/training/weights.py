"""A model's weights from a run folder or an export."""

import math
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import jax
import numpy as np
from flax import nnx

from jsparse.formats.weights import read_weights
from jsparse.layers.sharded import VocabularyTable
from jsparse.layouts.names import named_leaves, replace_leaves
from jsparse.models.config import GPTConfig
from jsparse.models.gpt import GPT
from jsparse.training.checkpoints import Checkpoints
from jsparse.training.run_folder import read_record

Arrays = dict[str, Any]


def load_weights(origin: Path, config: GPTConfig, say: Callable[[str], None]) -> Arrays:
    """Weights as the model holds them, with the vocabulary padded. A run gives its newest sound checkpoint."""
    tensors = run_weights(origin, say)[1] if origin.is_dir() else read_weights(origin)
    padded, bare = _shapes(config)
    faults = [f"{name} is missing" for name in bare if name not in tensors]
    for name, tensor in tensors.items():
        if name not in bare:
            faults.append(f"{name} is not in the model")
        elif tensor.shape != bare[name]:
            faults.append(f"{name} is {list(tensor.shape)} and not {list(bare[name])}")
        elif not np.isfinite(tensor).all():
            faults.append(f"{name} is not finite")
    if faults:
        more = f", and {len(faults) - 3} more" if len(faults) > 3 else ""
        raise ValueError(
            f"{origin} does not fit the model: {', '.join(faults[:3])}{more}; "
            "give the model flags and --tokenizer that it was trained with, or export it again if it is cut off"
        )
    return {name: _resized(tensors[name].astype(np.float32, copy=False), shape) for name, shape in padded.items()}


def run_weights(run: Path, say: Callable[[str], None]) -> tuple[int, Arrays]:
    """The step of the newest sound checkpoint, and its weights without the rows that pad the vocabulary."""
    padded, bare = _shapes(read_record(run).config.model)
    checkpoints = Checkpoints(run)
    if (step := checkpoints.newest(say)) is None:
        raise ValueError(f"{run} has no checkpoint yet; let it train to its first --save_interval")
    wanted = {f"params.{name}": jax.ShapeDtypeStruct(shape, np.float32) for name, shape in padded.items()}
    arrays = checkpoints.read(step, wanted)
    return step, {name: _resized(arrays[f"params.{name}"], shape) for name, shape in bare.items()}


def build_model(config: GPTConfig, weights: Mapping[str, np.ndarray], dtype: str | None = None) -> GPT:
    """The model with the weights from `load_weights`, on the default device."""
    graph, params = nnx.split(nnx.eval_shape(lambda: GPT(config, dtype=dtype, rngs=nnx.Rngs(0))))
    return nnx.merge(graph, replace_leaves(params, jax.device_put(dict(weights))))


def count_weights(config: GPTConfig) -> int:
    """Without the rows that pad the vocabulary."""
    return sum(map(math.prod, _shapes(config)[1].values()))


def _shapes(config: GPTConfig) -> tuple[dict[str, tuple[int, ...]], dict[str, tuple[int, ...]]]:
    """Of each parameter, with and without the padding."""
    model = nnx.eval_shape(lambda: GPT(config, rngs=nnx.Rngs(0)))
    tables = [path[0] for path, module in nnx.iter_modules(model) if isinstance(module, VocabularyTable)]
    padded = {name: leaf.shape for name, leaf in named_leaves(nnx.state(model)).items()}
    return padded, {n: (config.vocab_size, *s[1:]) if n.split(".")[0] in tables else s for n, s in padded.items()}


def _resized(tensor: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    missing = shape[0] - len(tensor)
    return np.pad(tensor, [(0, missing)] + [(0, 0)] * (tensor.ndim - 1)) if missing > 0 else tensor[: shape[0]]

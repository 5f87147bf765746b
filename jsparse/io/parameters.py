"""The parameters that a `GPTConfig` implies, and a `GPT` made of given ones."""

import functools
import math
from collections.abc import Mapping

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.typing import DTypeLike

from jsparse.config.model import GPTConfig
from jsparse.config.pruning import Pruning
from jsparse.io.tensors import Shapes, Tensors, resized
from jsparse.models.gpt import GPT, default_dtype
from jsparse.models.sparse import sparse_matrices
from jsparse.names import named_leaves, replace_leaves


def stored_shapes(config: GPTConfig) -> Shapes:
    """As files hold them: without the rows that pad the vocabulary."""
    held = held_shapes(config)
    return {n: (config.vocab_size, *s[1:]) if n.split(".")[0] in config.tables else s for n, s in held.items()}


def held_shapes(config: GPTConfig) -> Shapes:
    return {name: leaf.shape for name, leaf in named_leaves(nnx.state(abstract_model(config, "float32"))).items()}


def count_weights(config: GPTConfig, pruning: Pruning | None = None) -> int:
    """Count the weights, without the rows that pad the vocabulary and the zeros that `pruning` leaves in the end."""
    shapes = stored_shapes(config)
    sparse = sparse_matrices(shapes, pruning or Pruning())
    zeros = sum((matrix.cells - matrix.count) * matrix.block**2 for matrix in sparse)
    return sum(map(math.prod, shapes.values())) - zeros


def check_fit(tensors: Tensors, config: GPTConfig, source: str) -> None:
    """Refuse the stored `tensors` of `source` unless they have just the names and shapes of `config`."""
    wanted = stored_shapes(config)
    faults = [f"{name} is missing" for name in wanted if name not in tensors]
    for name, shape in tensors.shapes.items():
        if name not in wanted:
            faults.append(f"{name} is not in the model")
        elif shape != wanted[name]:
            faults.append(f"{name} is {list(shape)} and not {list(wanted[name])}")
    if faults:
        more = f", and {len(faults) - 3} more" if len(faults) > 3 else ""
        raise ValueError(
            f"{source} does not fit the model: {', '.join(faults[:3])}{more}; "
            "give the settings and the `tokenizer` that it was trained with, or export it again if it is cut off"
        )


def padded(tensors: Tensors, config: GPTConfig) -> Tensors:
    """Stored tensors as the model holds them."""
    longer = {name: shape for name, shape in held_shapes(config).items() if shape != tensors.shapes[name]}
    return tensors.replaced(longer, lambda name: resized(tensors[name], longer[name][0]))


def grown(tensors: Tensors, config: GPTConfig) -> Tensors:
    """Stored tensors with rows for all ids of `config`. A new row is the mean of the old, so it upsets no text."""
    short = {n for n, s in tensors.shapes.items() if n.split(".")[0] in config.tables and s[:1] < (config.vocab_size,)}

    def read(name: str) -> np.ndarray:
        tensor = tensors[name]
        mean = tensor.mean(axis=0, dtype=np.float64, keepdims=True).astype(tensor.dtype)
        return np.concatenate([tensor, mean.repeat(config.vocab_size - len(tensor), axis=0)])

    return tensors.replaced({name: (config.vocab_size, *tensors.shapes[name][1:]) for name in short}, read)


def build_model(
    config: GPTConfig,
    weights: Mapping[str, np.ndarray],
    dtype: DTypeLike | None = None,
    *,
    matrix_dtype: DTypeLike | None = None,
) -> GPT:
    """The model with `padded` weights on the default device. By default matrices take the type of the activations."""
    abstract = abstract_model(config, jnp.dtype(default_dtype() if dtype is None else dtype).name)
    graph, params = nnx.split(abstract)
    matrix_type = abstract.dtype if matrix_dtype is None else jnp.dtype(matrix_dtype)
    leaves = {
        name: jax.block_until_ready(
            jax.device_put(weights[name].astype(matrix_type if leaf.ndim == 2 else np.float32, copy=False))
        )
        for name, leaf in named_leaves(params).items()
    }
    return nnx.merge(graph, replace_leaves(params, leaves))


@functools.lru_cache(4)
def abstract_model(config: GPTConfig, dtype: str) -> GPT:
    """Tracing thirty blocks takes a second, and loading a model asks several times."""
    return nnx.eval_shape(lambda: GPT(config, dtype=dtype, rngs=nnx.Rngs(0)))

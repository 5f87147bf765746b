"""The parameters that a `GPTConfig` implies, and a `GPT` made of given ones."""

import functools
import math
from collections.abc import Mapping
from types import MappingProxyType

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.typing import DTypeLike

from jsparse.config.model import GPTConfig
from jsparse.config.pruning import Pruning
from jsparse.io.tensors import Shapes, Tensors, resized
from jsparse.layers.spec import LayerSpec
from jsparse.models.gpt import GPT, default_dtype
from jsparse.models.sparse import sparse_matrices
from jsparse.models.stacked_blocks import stacks_of
from jsparse.names import named_leaves, replace_leaves


@functools.lru_cache(4)
def held_shapes(config: GPTConfig) -> Shapes:
    """Return the shape of each parameter as the model holds it, with the rows that pad the vocabulary."""
    layers = LayerSpec(stacks=stacks_of(config))  # So that blocks which are alike are built once.
    leaves = named_leaves(nnx.state(nnx.eval_shape(lambda: GPT(config, layers=layers, rngs=nnx.Rngs(0)))))
    return MappingProxyType(layers.stacks.for_each_block({name: leaf.shape for name, leaf in leaves.items()}))


def stored_shapes(config: GPTConfig) -> Shapes:
    """Return the shape of each parameter as files hold it, without the padding."""
    return {
        name: (config.vocab_size, *shape[1:]) if has_a_row_for_each_token(name, config) else shape
        for name, shape in held_shapes(config).items()
    }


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
    """Return stored tensors as the model holds them, and in its order."""
    held = held_shapes(config)
    longer = {name: shape for name, shape in held.items() if shape != tensors.shapes[name]}
    result = tensors.replaced(longer, lambda name: resized(tensors[name], longer[name][0]))
    return Tensors(held, result.__getitem__, result.rows)


def grown(tensors: Tensors, config: GPTConfig) -> Tensors:
    """Return stored tensors with rows for all ids of `config`. A new row is the mean of the old, so it does no harm."""
    tables = [name for name in tensors if has_a_row_for_each_token(name, config)]
    short = [name for name in tables if tensors.shapes[name][:1] < (config.vocab_size,)]

    def read(name: str) -> np.ndarray:
        tensor = tensors[name]
        mean = tensor.mean(axis=0, dtype=np.float64, keepdims=True).astype(tensor.dtype)
        return np.concatenate([tensor, mean.repeat(config.vocab_size - len(tensor), axis=0)])

    return tensors.replaced({name: (config.vocab_size, *tensors.shapes[name][1:]) for name in short}, read)


def refitted(tensors: Tensors, own: GPTConfig, config: GPTConfig) -> Tensors:
    """Return the stored tensors of the model `own` for `config`, which may have another vocabulary or its own head."""
    if own.weight_tying and not config.weight_tying and "tok_emb.weight" in tensors:
        tied = tensors
        tensors = tied.replaced({"lm_head.weight": tied.shapes["tok_emb.weight"]}, lambda _: tied["tok_emb.weight"])
    if own.vocab_size <= config.vocab_size:
        return grown(tensors, config)
    tables = [name for name in tensors if has_a_row_for_each_token(name, config)]
    shapes = {name: (config.vocab_size, *tensors.shapes[name][1:]) for name in tables}
    return tensors.replaced(shapes, lambda name: tensors[name][: config.vocab_size])


def build_model(
    config: GPTConfig,
    weights: Mapping[str, np.ndarray],
    dtype: DTypeLike | None = None,
    *,
    matrix_dtype: DTypeLike | None = None,
) -> GPT:
    """Put `padded` weights on the default device as a model. By default matrices take the type of the activations."""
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
    """Build the model without its arrays, once. Tracing thirty layers takes a second, and loading asks many times."""
    return nnx.eval_shape(lambda: GPT(config, dtype=dtype, rngs=nnx.Rngs(0)))


def has_a_row_for_each_token(name: str, config: GPTConfig) -> bool:
    return name.split(".")[0] in (*config.tables, "layer_emb")

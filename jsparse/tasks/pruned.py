"""Predicting the next token with a `GPT` whose matrices are sparse."""

import functools
import math
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array

from jsparse.config.model import GPTConfig
from jsparse.config.pruning import Pruning
from jsparse.config.training import Execution
from jsparse.io.parameters import held_shapes
from jsparse.layers.spec import LayerSpec
from jsparse.layers.stacks import NO_STACKS
from jsparse.models.gpt import GPT
from jsparse.models.sparse import SparseMatrix, sparse_linear, sparse_matrices
from jsparse.names import named_leaves
from jsparse.sparse.layer import Connectivity
from jsparse.tasks.language import LanguageTask
from jsparse.tasks.task import Initializer


class PrunedTask(LanguageTask):
    """Its initialisers give each sparse layer values and a mask, and leave the pattern to the method."""

    shardable = False

    def __init__(self, pruning: Pruning, config: GPTConfig, *rows: Any, **options: Any) -> None:
        super().__init__(config, *rows, **options)
        self.pruning, self.matrices = pruning, sparse_matrices(held_shapes(config), pruning)
        self.stacks = NO_STACKS
        if pruning.stores_sparse and pruning.sparse_layers == "all":
            self.matmul_width = 0

    def build(self, layers: LayerSpec, execution: Execution, **factories: Any) -> GPT:
        if self.pruning.stores_sparse:
            which = "linear" if self.pruning.sparse_layers == "all" else "mlp_linear"
            factories[which] = functools.partial(sparse_linear, self.pruning, implementation=execution.backend)
        return super().build(layers, execution, **factories)

    def dense_model(self, layers: LayerSpec, execution: Execution) -> GPT:
        """Build the abstract model with ordinary matrices."""
        return nnx.eval_shape(lambda: LanguageTask(self.config).build(layers, execution))

    def initializers(self, model: GPT) -> Iterator[Initializer]:
        """Yield the dense model's initialisers, with their matrices pruned at random."""
        if not self.pruning.stores_sparse:
            yield from super().initializers(model)
            return
        by_name = {matrix.weight: matrix for matrix in self.matrices}
        functions: dict[Any, Any] = {}
        for dense in super().initializers(model):
            matrices = [by_name.get(name) for name in dense.names]
            names = [new for old in dense.names for new in (by_name[old].shapes if old in by_name else [old])]
            thinned = functions.setdefault(dense.function, functools.partial(_thinned, dense.function, matrices))
            yield Initializer(names, thinned, dense.index)
        indices = named_leaves(nnx.state(model, Connectivity))
        yield Initializer(list(indices), lambda key, index: [jnp.zeros(a.shape, a.dtype) for a in indices.values()], 0)


def language_task(pruning: Pruning, config: GPTConfig, *rows: Any, **options: Any) -> LanguageTask:
    """`rows` and `options` are the further arguments of `LanguageTask`."""
    return PrunedTask(pruning, config, *rows, **options) if pruning.prunes else LanguageTask(config, *rows, **options)


def _thinned(dense: Any, matrices: list[SparseMatrix | None], key: Array, index: Array) -> list[Array]:
    """The values are scaled up, so that a layer's outputs start as large as the dense layer's."""
    arrays: list[Array] = []
    for place, (matrix, array) in enumerate(zip(matrices, dense(key, index), strict=True)):
        if matrix is None:
            arrays.append(array)
            continue
        # The dense initialisers take the first two keys of the split.
        own = jax.random.fold_in(jax.random.fold_in(jax.random.split(key, 3)[2], index), place)
        arrays += matrix.stored(array * (matrix.cells / matrix.count) ** 0.5, _random_cells(own, matrix)).values()
    return arrays


def _random_cells(key: Array, matrix: SparseMatrix) -> Array:
    """Mark `[cells]` along random diagonals, which wrap around, of a grid whose rows and columns are shuffled.

    So all rows get as many cells, to within one, as do all columns. Of a few blocks, chance would leave some empty.
    """
    (height, width), cell = matrix.grid, jnp.arange(matrix.count)
    sizes = height, width, math.gcd(height, width)
    rows, columns, offsets = map(jax.random.permutation, jax.random.split(key, 3), sizes)
    at = rows[cell % height], columns[(cell + offsets[cell // math.lcm(height, width)]) % width]
    return jnp.zeros(matrix.grid, bool).at[at].set(True).ravel()

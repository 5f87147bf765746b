"""Someone's own NNX model, with their loss."""

import hashlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from fractions import Fraction
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array

from jsparse.config.training import Execution
from jsparse.layers.spec import LayerSpec
from jsparse.names import dotted, named_leaves
from jsparse.tasks.custom_batches import CustomBatches
from jsparse.tasks.task import Initializer, Roles


class CustomTask:
    """`loss(model, batch)` is the mean over the rows of a batch, which has the shapes of `example`."""

    shardable, user_built = False, True
    tokens_in_row, matmul_width = 1, 0

    def __init__(self, model: nnx.Module, loss: Callable[[Any, Any], Array], example: Any) -> None:
        self.model, self._loss, self._example = model, loss, example
        for name, leaf in self.weights.items():
            if isinstance(leaf, jax.ShapeDtypeStruct):
                raise ValueError(f"`model` is abstract, as its {name} has no values; build it outside nnx.eval_shape")
            if jnp.issubdtype(jax.typeof(leaf).dtype, jax.dtypes.prng_key):
                raise ValueError(f"`model` holds a bare random key as {name}, which no step renews; give it nnx.Rngs")

    @property
    def weights(self) -> Mapping[str, Any]:
        return named_leaves(nnx.state(self.model, nnx.Not(nnx.RngState)))

    @property
    def fingerprint(self) -> str:
        """A hash of the names and shapes of `weights`."""
        shapes = sorted((name, np.shape(leaf)) for name, leaf in self.weights.items())
        return hashlib.sha256(repr(shapes).encode()).hexdigest()

    def check_shards(self, shards: int) -> None:
        if shards > 1:
            raise ValueError("`tensor_parallel` cuts only jsparse's GPT; for your own model, give `data_parallel`")

    def check_chunk_size(self, chunk_size: int, shards: int) -> None:
        """The chunk layout checks each layer by itself."""

    def build(self, layers: LayerSpec, execution: Execution) -> nnx.Module:
        return layers.convert(self.model)

    def roles(self, model: nnx.Module) -> Roles:
        tables = [path for path, module in nnx.iter_modules(model) if isinstance(module, nnx.Embed)]
        embeddings = frozenset(dotted(*path, "embedding") for path in tables)
        return Roles(embeddings, frozenset(), jnp.dtype(jnp.float32), None, 1)

    def initializers(self, model: nnx.Module) -> Iterable[Initializer]:
        return ()

    def batch_shapes(self, rows: int) -> Any:
        return jax.tree.map(lambda x: jax.ShapeDtypeStruct((rows, *x.shape[1:]), x.dtype), self._example)

    def used_share(self, batch: Any) -> Fraction:
        return Fraction(1)

    def batches(self, held_out: CustomBatches, batch_size: int, rows: slice) -> Iterator[Any]:
        return (held_out(index, rows) for index in range(held_out.steps_per_epoch))

    def loss(self, model: nnx.Module, batch: Any, keys: Array, *, remat: bool) -> tuple[Array, dict[str, Array]]:
        return self._mean_loss(model, batch) * self.count(batch), {}

    def losses(self, model: nnx.Module, batch: Any) -> Array:
        """Only their mean is known, so each row gets that."""
        model.eval()
        return jnp.full(len(jax.tree.leaves(batch)[0]), self._mean_loss(model, batch))

    def real_tokens(self, batch: Any) -> None:
        return None

    def _mean_loss(self, model: nnx.Module, batch: Any) -> Array:
        value = self._loss(model, batch)
        if not isinstance(value, Array) or value.shape:
            found = f"shape {list(value.shape)}" if isinstance(value, Array) else f"a {type(value).__name__}"
            raise ValueError(f"`loss` must give one number, the mean over the batch, not {found}")
        return value.astype(jnp.float32)

    def count(self, batch: Any) -> Array:
        return jnp.int32(len(jax.tree.leaves(batch)[0]))

    def activation_bytes(self, model: nnx.Module, rows: int, shards: int, *, remat: bool, inputs_kept: float) -> int:
        """The activations of a user's model cannot be estimated."""
        return 0

"""A user's own NNX model, with their loss and their batches."""

import hashlib
import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sized
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array

from jsparse.config.training import Execution
from jsparse.data.batches import ALL_ROWS
from jsparse.layers.spec import LayerSpec
from jsparse.names import dotted, named_leaves
from jsparse.tasks.task import Roles, Task

_ADVICE = "give a list of batches, an iterator of them, or a function from the step to its batch"


class CustomBatches:
    """A `BatchSource`. A sequence is one epoch, taken in its order. An iterator is read on to the wanted step."""

    def __init__(self, batches: Any, setting: str) -> None:
        self.setting, self.steps_per_epoch = setting, 0
        """It is 0 where there are no epochs."""
        self._at: Callable[[int], Any]
        if isinstance(batches, str | bytes | dict) or hasattr(batches, "shape"):
            raise ValueError(f"with `loss`, `{setting}` cannot be a {type(batches).__name__}; {_ADVICE}")
        if isinstance(batches, Sized) and hasattr(batches, "__getitem__"):
            count = len(batches)
            if not count:
                raise ValueError(f"`{setting}` is empty; {_ADVICE}")
            self.steps_per_epoch, self._at = count, lambda step: batches[step % count]
        elif isinstance(batches, Iterable):
            self._at = _Reader(iter(batches), setting)
        elif callable(batches):
            self._at = batches
        else:
            raise ValueError(f"`{setting}` is of type {type(batches).__name__}; {_ADVICE}")
        self.first, self.shapes = self._arrays(0)
        rows = {shape[:1] for shape, _ in self.shapes[1]}
        if len(rows) != 1 or not any(row and row[0] for row in rows):
            raise ValueError(
                f"all arrays of a batch of `{setting}` must have its rows as their first axis, not {self.shapes[1]}"
            )
        self.batch_size = rows.pop()[0]

    def __call__(self, step: int, rows: slice = ALL_ROWS) -> Any:
        batch, shapes = self._arrays(step) if step else (self.first, self.shapes)
        if shapes != self.shapes:
            raise ValueError(
                f"batch {step} of `{self.setting}` holds {shapes[1]}, and the first {self.shapes[1]}; "
                "give all the same shapes, and drop or pad a short one"
            )
        return jax.tree.map(lambda array: array[rows], batch)

    def _arrays(self, step: int) -> tuple[Any, tuple[Any, list[tuple[tuple[int, ...], str]]]]:
        """Return the batch in JAX's types, with its structure and shapes."""
        leaves, structure = jax.tree.flatten(self._at(int(step)))
        arrays = [np.asarray(leaf) for leaf in leaves]
        odd = [array.dtype for array in arrays if array.dtype.kind in "OSU"]
        if odd:
            raise ValueError(f"batch {step} of `{self.setting}` holds {odd[0]}; give only arrays of numbers")
        arrays = [np.array(array, jax.dtypes.canonicalize_dtype(array.dtype)) for array in arrays]
        return jax.tree.unflatten(structure, arrays), (structure, [(array.shape, array.dtype.name) for array in arrays])


class _Reader:
    """An iterator as a function of rising steps. A resumed run passes over the batches that it has had."""

    def __init__(self, batches: Iterator[Any], setting: str) -> None:
        self.batches, self.setting, self.taken = batches, setting, 0

    def __call__(self, step: int) -> Any:
        for batch in itertools.islice(self.batches, step - self.taken, None):
            self.taken = step + 1
            return batch
        raise ValueError(
            f"`{self.setting}` ends before step {step + 1}; give fewer `steps`, or a list, which is repeated"
        )


class CustomTask(Task):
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

    def build(self, layers: LayerSpec, execution: Execution) -> nnx.Module:
        return layers.convert(self.model)

    def roles(self, model: nnx.Module) -> Roles:
        tables = [path for path, module in nnx.iter_modules(model) if isinstance(module, nnx.Embed)]
        embeddings = frozenset(dotted(*path, "embedding") for path in tables)
        return Roles(embeddings, frozenset(), jnp.dtype(jnp.float32), None, 1)

    def batch_shapes(self, rows: int) -> Any:
        return jax.tree.map(lambda x: jax.ShapeDtypeStruct((rows, *x.shape[1:]), x.dtype), self._example)

    def batches(self, held_out: CustomBatches, batch_size: int, rows: slice) -> Iterator[Any]:
        return (held_out(index, rows) for index in range(held_out.steps_per_epoch))

    def loss(self, model: nnx.Module, batch: Any, keys: Array, *, remat: bool) -> tuple[Array, dict[str, Array]]:
        return self._mean_loss(model, batch) * self.count(batch), {}

    def losses(self, model: nnx.Module, batch: Any) -> tuple[Array, dict[str, Array]]:
        """Only their mean is known, so each row gets that."""
        model.eval()
        return jnp.full(len(jax.tree.leaves(batch)[0]), self._mean_loss(model, batch)), {}

    def _mean_loss(self, model: nnx.Module, batch: Any) -> Array:
        value = self._loss(model, batch)
        if not isinstance(value, Array) or value.shape:
            found = f"shape {list(value.shape)}" if isinstance(value, Array) else f"a {type(value).__name__}"
            raise ValueError(f"`loss` must give one number, the mean over the batch, not {found}")
        return value.astype(jnp.float32)

    def count(self, batch: Any) -> Array:
        return jnp.int32(len(jax.tree.leaves(batch)[0]))

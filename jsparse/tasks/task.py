"""What the trainer asks of a model and its loss."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from fractions import Fraction
from typing import Any, NamedTuple, Protocol

import numpy as np
from flax import nnx
from jax import Array

from jsparse.config.training import Execution
from jsparse.parallel.axis import Axis


class Roles(NamedTuple):
    """What a model says of its parameters, beyond which are `ChunkLinear` layers."""

    embeddings: frozenset[str]
    """The embeddings and the head, which fine-tuning leaves as they are."""
    operands: frozenset[str]
    """Those that are only ever read in `compute_dtype`, so that a copy in that type may stand in for them."""
    compute_dtype: np.dtype
    frozen_dtype: np.dtype | None
    """Of a matrix that does not train, or has its master weights elsewhere. `None` keeps its own."""
    most_shards: int
    """Every number of tensor-parallel shards that the model allows divides this."""
    always_trained: frozenset[str] = frozenset()
    """Those that must be learnt from nothing. No method freezes them."""


class Initializer(NamedTuple):
    """`function(key, index)` gives the first values of `names`. Draws that share a function share one program."""

    names: Sequence[str]
    function: Callable[[Array, Array], Sequence[Array]]
    index: int  # type: ignore[assignment]


class Task(Protocol):
    """A batch is any pytree whose arrays have the batch's rows as their first axis."""

    shardable: bool
    """Whether the model takes a tensor-parallel axis."""

    def check_fit(self, chunk_size: int | None, shards: int) -> None:
        """Refuse sizes that the model cannot be cut by. `chunk_size` is `None` where no chunks are used."""

    def build(self, axis: Axis, execution: Execution) -> nnx.Module:
        """The model. It is only called under `nnx.eval_shape`."""

    def roles(self, model: Any) -> Roles: ...

    def initializers(self, model: Any) -> Iterable[Initializer]:
        """How to make the parameters that the trainer is not given."""

    def batch_shapes(self, rows: int) -> Any: ...

    def used_share(self, batch: Any) -> Fraction:
        """The share of the rows of `batch` that may carry a loss. They come first."""

    def batches(self, held_out: Any, batch_size: int, rows: slice) -> Iterable[Any]:
        """The given `rows` of each batch of `held_out`."""

    def loss(self, model: Any, batch: Any, keys: Array, *, remat: bool) -> Array:
        """The loss in training, summed over what `count` counts. `keys` `[rows]` are for dropout."""

    def losses(self, model: Any, batch: Any) -> Array:
        """float32 `[rows, ...]`: the terms of that sum in an evaluation, with zeros where nothing counts."""

    def count(self, batch: Any) -> Array: ...

    def real_tokens(self, batch: Any) -> Array | None:
        """bool, shaped like the leading axes of the layers' inputs: false for padding. `None` if there is none."""

    def activation_bytes(self, model: Any, rows: int, shards: int, *, remat: bool, inputs_kept: float) -> int:
        """An estimate of what the forward pass keeps, if the linear layers keep a share of their inputs."""

    @property
    def tokens_in_row(self) -> int: ...

    @property
    def weights(self) -> Mapping[str, Any]:
        """The first values that the model comes with."""

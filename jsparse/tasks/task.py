"""What the trainer asks of a model and its loss."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from fractions import Fraction
from typing import Any, NamedTuple, Protocol

import numpy as np
from flax import nnx
from jax import Array

from jsparse.config.training import Execution
from jsparse.layers.spec import LayerSpec
from jsparse.layers.stacks import NO_STACKS, Stacks


class Roles(NamedTuple):
    """What a model says of its parameters, beyond which are `ChunkLinear` layers."""

    embeddings: frozenset[str]
    """The embeddings and the head, which fine-tuning leaves as they are."""
    operands: frozenset[str]
    """The parameters that are only ever read in `compute_dtype`, so that a copy in that type may stand in for them."""
    compute_dtype: np.dtype
    frozen_dtype: np.dtype | None
    """The type of a matrix that is frozen, or has its master weights elsewhere. `None` keeps its own."""
    most_shards: int
    """Every number of tensor-parallel shards that the model allows divides this."""
    always_trained: frozenset[str] = frozenset()
    """The parameters that must be learnt from nothing. No method freezes them."""


class Initializer(NamedTuple):
    """`function(key, index)` gives the first values of `names`. Those that share a function share one program."""

    names: Sequence[str]
    function: Callable[[Array, Array], Sequence[Array]]
    index: int  # type: ignore[assignment]


class Task(Protocol):
    """A batch is any pytree whose arrays have the batch's rows as their first axis. A subclass gets the defaults."""

    tokens_in_row: int
    shardable: bool
    """Whether the model takes a tensor-parallel axis."""
    user_built: bool
    """Whether the model is a user's own, which may read its weights outside its layers."""
    matmul_width: int
    """The input width of most linear layers that could multiply in 8 bits, or 0 if `auto` should not ask them to."""
    strict_rounding: bool = False
    """Whether the step and an evaluation must round alike, as the loss subtracts one's results from the other's."""

    most_shards: int = 1
    """Every number of tensor-parallel shards that the model allows divides this."""
    stacks: Stacks = NO_STACKS
    """The stacks in which the model's blocks could be held."""

    def check_shards(self, shards: int) -> None:
        """Refuse a number of tensor-parallel shards that the model cannot be cut by."""

    def check_chunk_size(self, chunk_size: int, shards: int) -> None:
        """Refuse chunks that would lie across two matrices or two shards."""
        return

    def build(self, layers: LayerSpec, execution: Execution) -> nnx.Module:
        """Build the model. This is only called under `nnx.eval_shape`."""

    def roles(self, model: Any) -> Roles: ...

    def initializers(self, model: Any) -> Iterable[Initializer]:
        """Say how to make the parameters that the trainer is not given."""
        return ()

    def batch_shapes(self, rows: int) -> Any: ...

    def used_share(self, batch: Any) -> Fraction:
        """Return the share of the rows of `batch` that may carry a loss. They come first."""
        return Fraction(1)

    def batches(self, held_out: Any, batch_size: int, rows: slice) -> Iterable[Any]:
        """Yield the given `rows` of each batch of `held_out`."""

    def loss(self, model: Any, batch: Any, keys: Array, *, remat: bool) -> tuple[Array, dict[str, Array]]:
        """Return the training loss and the task's own metrics, each summed over the targets that `count` counts.

        It is a sum, so that the head can take its gradients while it has the logits. `keys` `[rows]` are for dropout.
        """

    def losses(self, model: Any, batch: Any) -> tuple[Array, dict[str, Array]]:
        """Return each token's term of that sum without dropout, and an evaluation's metrics, summed as in `loss`.

        The terms are float32 `[rows, ...]`, and zero for what does not count.
        """

    def prepared(self, batch: Any, total: Callable[[Callable[[Any, Any], Array]], Array]) -> Any:
        """Add to a replica's `batch` what its loss needs to know of the whole one, without a gradient.

        `total(function)` sums `function(model, part)` over all micro-batches and replicas.
        """
        return batch

    def reported(self, means: dict[str, float]) -> dict[str, float]:
        """Turn the means of the metrics over the targets into what the run reports."""
        return means

    def count(self, batch: Any) -> Array: ...

    def real_tokens(self, batch: Any) -> Array | None:
        """Mark what is not padding, along the leading axes of the layers' inputs. `None` means that all is real."""
        return None

    def activation_bytes(self, model: Any, rows: int, execution: Execution, inputs_kept: float) -> tuple[int, int]:
        """Estimate a micro-batch's peak on a device and on its host, if linear layers keep a share of their inputs."""
        return 0, 0

    def loops_over_long_rows(self, model: Any, execution: Execution) -> bool:
        """Tell whether each block has loops over tiles of a long row."""
        return False

    @property
    def weights(self) -> Mapping[str, Any]:
        """The first values that the model comes with."""
